"""What a device can compute, found by trying it."""

import functools

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.traits import Trait, operators_with
from onnxtrain.runtime.devices import CPU, Device
from onnxtrain.runtime.session import Session

_OPSETS = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
_LINKS = 24
"""Enough for a plug-in to send its work in several batches, and to use its buffers again."""


@functools.cache
def require_right_results(device: Device) -> None:
    """A faulty plug-in or driver gives wrong numbers and no error."""
    expected = x = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0].astype(np.float32)
    links = (f"p{n} = MatMul(x{n}, x0) x{n + 1} = Sub(x0, p{n})" for n in range(_LINKS))
    graph = f"(float[8, 8] x0) => (float[8, 8] x{_LINKS}) {{{' '.join(links)}}}"
    for _ in range(_LINKS):
        expected = x - expected @ x
    (found,) = _session(graph, device).run({"x0": x}, counted_as=None).values()
    if not np.allclose(found, expected, rtol=1e-3, atol=1e-4):
        raise OnnxTrainError(
            f"{device} gives wrong results on a small test. Try another version of its plug-in or "
            "of the GPU's driver, or use another device."
        )


@functools.cache
def matmuls_on(device: Device, dtype: ir.DataType) -> frozenset[str]:
    """The matmuls for which the device has kernels of this type."""
    matmuls = operators_with(Trait.BILINEAR)
    if device == CPU:  # In half precision it would cast around its float32 kernels.
        return frozenset(matmuls if dtype == ir.DataType.FLOAT else ())
    return frozenset(each for each in matmuls if _has_matmul(device, each, dtype))


def _has_matmul(device: Device, operator: str, dtype: ir.DataType) -> bool:
    shape = (1, 1, 4, 4) if operator in operators_with(Trait.CONVOLUTION) else (4, 4)
    nodes = f"a = Cast<to = {int(dtype)}>(x) b = {operator}(a, a) y = Cast<to = 1>(b)"
    try:
        session = _session(f"(float{list(shape)} x) => (float[] y) {{{nodes}}}", device)
        session.run({"x": np.ones(shape, np.float32)})  # A GPU may lack what its provider has.
    except OnnxTrainError:
        return False
    return "b" not in session.left_to_cpu()


def _session(graph: str, device: Device) -> Session:
    return Session(onnx.parser.parse_model(f"{_OPSETS} probe {graph}"), device)
