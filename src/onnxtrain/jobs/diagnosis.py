"""What is installed, what can compute, and whether a gradient comes out right there."""

import platform
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain import machine, versions
from onnxtrain.errors import OnnxTrainError
from onnxtrain.ops import library
from onnxtrain.runtime import devices
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.device_support import matmuls_on
from onnxtrain.runtime.module import Module

_MODEL = """<ir_version: 10, opset_import: ["": 21]>
    probe (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {0.1, -0.2, 0.3, 0.4}>
    {product = MatMul(x, w) y = Tanh(product)}"""
_HALVES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}


def doctor() -> dict[str, Any]:
    """Check the installed packages, and try a gradient on each device."""
    packages = list(map(versions.found, versions.RANGES))
    # The others matter only to the parts that import them, and those say so.
    problems = [each.problem for each in packages if each.package[:4] == "onnx" and each.problem]
    runtimes = versions.runtimes()
    if mending := versions.clash():
        problems.append(mending)
    elif len(runtimes) > 2 or (len(runtimes) == 2 and "-training" in runtimes[0]):
        problems.append(
            f"{' and '.join(runtimes)} overwrite each other's files. Uninstall them all, and "
            "install one again."
        )
    tried = {}
    for name in devices.available():
        try:
            tried[name] = _try(name)
        except OnnxTrainError as error:
            tried[name] = "fails"
            problems.append(f"{name}: {error}")
    return {
        "python": platform.python_version(),
        "system": platform.platform(),
        "cores": machine.cores(),
        "kernels": found.name if (found := library.kernels()) else None,
        "no_kernels_because": library.absence(),
        "free_memory": machine.free_bytes(),
        "packages": {p.package: {"version": p.version, "supported": p.wanted} for p in packages},
        "devices": tried,
        "problems": problems,
    }


def _try(name: str) -> str:
    x, dy = np.array([[[1, 2], [3, -1]], [[1, -2], [0.5, 3]]], np.float32)
    module = Module(onnx.parser.parse_model(_MODEL), trainable="w", device=name)
    module.backward(module.forward({"x": x})[1], {"y": dy})
    expected = x.T @ (dy / np.cosh(x @ module.parameters["w"]) ** 2)
    if not np.allclose(module.gradients["w"], expected, rtol=1e-3):
        raise OnnxTrainError("a gradient came out wrong. Check the driver, or use another device.")
    device = devices.device_named(name)
    halves = [label for label, dtype in _HALVES.items() if matmuls_on(device, dtype)]
    integers = [] if Compute((device,)).int8_obstacle else ["int8"]
    return f"works, in {', '.join(['fp32', *halves, *integers])}"
