"""Mixed precision, as a rewrite of a stage's finished passes.

Only matmuls compute in half precision, and only what they make or read is saved in it.
So weights, softmax, norms, the residual stream, masks and the loss never leave float32.
The nodes that are given are not changed: as in `to_proto`, new ones join them by name.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.expression import new_name
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import (
    free_values,
    made_by,
    needed_by_name,
    nodes_for,
    operator_of,
    reads,
)

_FLOAT = ir.DataType.FLOAT
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def worth_narrowing(
    forward: Sequence[ir.Node], backward: Sequence[ir.Node], saved: Collection[ir.Value]
) -> list[ir.Value]:
    """Those of the saved values that can be kept in half precision."""
    made: set[ir.Value] = set()
    for node in forward:
        if _follows_matmul(node, made):
            made.update(node.outputs)
    read: set[ir.Value] = set()
    exact: set[ir.Value] = set()
    for node in reversed(forward):
        if has(node, Trait.MATMUL):
            read.update(reads(node)[:2])
        elif has(node, Trait.MOVES):
            for group in (read, exact):
                group.update([] if group.isdisjoint(node.outputs) else _operands(node))
        elif not has(node, Trait.TOLERANT):
            exact.update(reads(node))
    # What must be exact may be computed again, from saved values that then must be too.
    delicate = [v for node in backward for v in reads(node) if v in exact or _is_delicate(node)]
    delicate = [value for value in delicate if value.dtype == _FLOAT]
    exact.update(free_values(nodes_for(delicate, saved), delicate))
    chosen = (made | read).intersection(made_by(forward)) - exact
    return [value for value in saved if value in chosen and value.dtype == _FLOAT]


def _is_delicate(node: ir.Node) -> bool:
    """Whether it compares with a bound, or subtracts from one. Rounding keeps only a sign."""
    bounds = [each for each in map(known, reads(node)) if each is not None]
    if node.op_type == "Sub":
        return bool(bounds)
    return node.op_type in _COMPARISONS and (not bounds or bool(bounds[0].any()))


def _narrow_like(value: ir.Value, half: ir.DataType) -> ir.Value:
    return ir.val(new_name("half"), half, value.shape)


def with_half_matmuls(
    nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], half: ir.DataType, able: Collection[str]
) -> list[ir.Node]:
    """`able` are the matmuls that the device can compute in half precision."""
    halves: dict[str, ir.Value] = {}
    result = []
    for node in nodes:
        inputs = reads(node)
        if operator_of(node) in able and all(value.dtype == _FLOAT for value in inputs):
            for value in inputs:
                if value.name not in halves:
                    halves[name_of(value)] = _narrow_like(value, half)
                    result.append(_cast(value, halves[name_of(value)]))
            narrow = [halves[name_of(value)] for value in inputs]
            halves[name_of(node.outputs[0])] = matmul = _narrow_like(node.outputs[0], half)
            result.append(
                ir.Node(node.domain, node.op_type, narrow, node.attributes, outputs=[matmul])
            )
            result.append(_cast(matmul, node.outputs[0]))
            continue
        if node.op_type == "Cast":
            source, target = inputs[0], node.outputs[0]
            if (source.dtype, target.dtype) == (half, _FLOAT):
                halves[name_of(target)] = source
            elif (source.dtype, target.dtype) == (_FLOAT, half):
                halves.setdefault(name_of(source), target)
        result.append(node)
    return needed_by_name(result, outputs)


def _follows_matmul(node: ir.Node, made: Collection[ir.Value]) -> bool:
    if has(node, Trait.MATMUL):
        return True
    if node.op_type in ("Add", "Mul"):  # With a bias, a factor or an adapter, but not a mask.
        others = [value for value in reads(node) if value not in made]
        ranks = [dims_of(value) for value in others]
        return len(others) < 2 and all(dims is not None and len(dims) < 2 for dims in ranks)
    follows = has(node, Trait.MOVES | Trait.ACTIVATION)
    return follows and all(value in made for value in _operands(node))


def _operands(node: ir.Node) -> list[ir.Value]:
    return reads(node)[: None if node.op_type == "Concat" else 1]


def _cast(source: ir.Value, like: ir.Value) -> ir.Node:
    assert like.dtype is not None
    target = ir.val(name_of(like), like.dtype, like.shape)
    return ir.node("Cast", [source], {"to": int(like.dtype)}, outputs=[target])
