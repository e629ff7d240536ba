"""Refusing a graph that is far beyond any real model, before anything walks it."""

import functools

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.walk import bodies

DEEPEST_NESTING = 24
"""Of branches, loops and calls of functions, each inside the other."""
MOST_NODES = 1_000_000
"""With every function inlined."""
TOO_DEEP = f"nests branches, loops or functions more than {DEEPEST_NESTING} deep. Flatten it."


def require_within_limits(model: ir.Model) -> None:
    origin = model.meta.get("origin") or "The model"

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
