"""One call of a named operator, run by its kernel or by its expansion."""

import ctypes
import os
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper

from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.walk import INTERNAL, MICROSOFT
from onnxtrain.ops import library
from onnxtrain.runtime.lowering import lowered

OTHER_BUILDS = "KERNELS_UNDER_TEST"
"""A variable that names a folder of libraries, to test instead of the package's."""

OPSET = 21
TOLERANCE = 1e-5
THREADS = (2, 3, 7)


def _libraries():
    if folder := os.environ.get(OTHER_BUILDS):
        paths = sorted(Path(folder).glob("*.so"))
        return [library.Kernels(path.stem, path, ctypes.CDLL(str(path))) for path in paths]
    return [library._open(library.FOLDER, name) for name in library.runnable()]


LIBRARIES = _libraries()
assert LIBRARIES


@dataclass(frozen=True)
class Call:
    operator: str
    inputs: dict
    """In the operator's order, with None for those that are left out."""
    attributes: dict = field(default_factory=dict)
    outputs: tuple = ("out",)
    """An empty name leaves one out."""

    def having(self, **changes):
        """With other inputs, attributes or outputs. None removes an input or an attribute."""
        outputs = changes.pop("outputs", self.outputs)
        inputs = {name: changes.pop(name, x) for name, x in self.inputs.items()}
        attributes = {name: x for name, x in (self.attributes | changes).items() if x is not None}
        return replace(self, inputs=inputs, attributes=attributes, outputs=outputs)

    @property
    def feeds(self):
        # A copy ends where its allocation does, so the sanitizer sees a read past it.
        return {name: np.array(x, order="C") for name, x in self.inputs.items() if x is not None}

    def __str__(self):
        shapes = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.feeds.items()}
        return f"{self.operator} {shapes} {self.attributes} -> {self.outputs}"


def by_kernel(call, native, threads=(1,), pool=1):
    """The outputs for each `threads` attribute in turn, in a session with `pool` threads.

    No shapes are declared, so the kernel's own checks are the only ones.
    """
    feeds, graph = call.feeds, helper.make_graph([], "call", [], [])
    for name, x in feeds.items():
        dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(helper.make_tensor_value_info(name, dtype, None))
    reads = [name if name in feeds else "" for name in call.inputs]
    for count in threads:
        makes = [name and f"{name} on {count}" for name in call.outputs]
        given = {"threads": count} | call.attributes
        graph.node.append(helper.make_node(call.operator, reads, makes, domain=INTERNAL, **given))
        graph.output.extend(helper.make_empty_tensor_value_info(name) for name in makes if name)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(INTERNAL, 1)]
    return _run(helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds, pool, native)


def by_expansion(call):
    builder, feeds = Builder(OPSET), call.feeds
    values = {name: ir.val(name, ir.tensor(x).dtype, x.shape) for name, x in feeds.items()}
    inputs = [Tensor(builder, values[name]) if name in values else None for name in call.inputs]
    made = builder.emit(f"{INTERNAL}.{call.operator}", inputs, len(call.outputs), **call.attributes)
    nodes, outputs = lowered(builder.nodes, OPSET), [tensor.value for tensor in made]
    model = to_proto(nodes, list(values.values()), outputs, {"": OPSET, MICROSOFT: 1})
    results = _run(model, feeds)
    assert [x.shape for x in results] == [tensor.dims for tensor in made], call
    return results


def _run(model, feeds, pool=1, native=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = pool, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Within an arena, the sanitizer cannot tell where a tensor ends.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if native:
        native.register(options, {node.op_type for node in model.graph.node})
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
    )
    return session.run(None, feeds)


def on_each_set(call):
    """Each instruction set's outputs, which the number of threads must not change by a bit."""
    # Sessions are most of these tests' time, so the calls take turns at the sizes of the pool.
    pool = THREADS[zlib.crc32(str(call).encode()) % len(THREADS)]
    for native in LIBRARIES:
        alone, shared = by_kernel(call, native), by_kernel(call, native, THREADS, pool)
        same = [y.tobytes() for y in shared] == [y.tobytes() for y in alone] * len(THREADS)
        assert same, f"{native.name} depends on threads: {call}"
        yield alone


def assert_close(actual, expected, size=None, tolerance=TOLERANCE):
    """An error is relative to the `size` of the terms behind it, or else to the largest element."""
    assert actual.shape == expected.shape
    allowed = tolerance * (np.abs(expected).max(initial=0) if size is None else size)
    error = np.abs(actual.astype(np.float64) - expected)
    wrong = np.argwhere(~(error <= allowed))
    assert not len(wrong), f"{len(wrong)} of {error.size} are off, the first at {wrong[0]}"


def assert_like_expansion(call, size=None):
    expected = by_expansion(call)
    for outputs in on_each_set(call):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_close(actual, wanted, size)
