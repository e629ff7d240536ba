"""Refusing a graph that is beyond any real model, or this runtime, before anything walks it."""

import functools

import onnx
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.libraries import session_options
from onnxtrain.graph.walk import bodies
from onnxtrain.versions import upgrade_advice

DEEPEST_NESTING = 24
"""Of branches, loops and calls of functions, each inside the other."""
MOST_NODES = 1_000_000
"""With every function inlined."""
_ALWAYS_READ = 23
TOO_DEEP = f"nests branches, loops or functions more than {DEEPEST_NESTING} deep. Flatten it."


def require_within_limits(model: ir.Model) -> None:
    origin = model.meta.get("origin") or "The model"
    if (opset := model.opset_imports.get("", 0)) > _ALWAYS_READ and not _reads(opset):
        newest = next(filter(_reads, range(min(opset, 99), _ALWAYS_READ, -1)), _ALWAYS_READ)
        raise OnnxTrainError(
            f"{origin} is of opset {opset}, and this runtime reads up to {newest}. "
            + upgrade_advice()
        )

    @functools.cache
    def count(graph: ir.Graph | ir.Function, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise OnnxTrainError(f"{origin} {TOO_DEEP}")
        total = 0
        for node in graph:
            called = model.functions.get(node.op_identifier())
            inner = [*bodies(node), *([] if called is None else [called])]
            total += 1 + sum(count(each, depth + 1) for each in inner if each is not None)
        return total

    if count(model.graph, 0) > MOST_NODES:
        raise OnnxTrainError(f"{origin} has more than {MOST_NODES:,} nodes. Split it.")


@functools.cache
def _reads(opset: int) -> bool:
    probe = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> probe (bool x) => (bool y) {{y = Not(x)}}'
    )
    try:
        onnxruntime.InferenceSession(
            probe.SerializeToString(), session_options(), ["CPUExecutionProvider"]
        )
    except Exception:  # The runtime's errors share no narrower base.
        return False
    return True
