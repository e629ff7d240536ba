"""Replacing operators by their formulas, just before the runtime sees them."""

import contextlib
from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError, rule_for
from onnxtrain.autodiff.rules.attention import bounded_forward
from onnxtrain.graph.editing import Rewrite, rewrite, stand_ins
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import DETACH, INTERNAL, MICROSOFT, bodies, operator_of
from onnxtrain.ops.registry import OPERATORS

FUSED_MATMUL = f"{MICROSOFT}.FusedMatMul"


def lowered(
    nodes: Iterable[ir.Node],
    opset: int,
    also: Collection[str] = (),
    stays: Callable[[ir.Node], bool] = lambda node: False,
) -> list[ir.Node]:
    """Nodes that make the same names without our own operators, or those named in `also`.

    A node `stays` if it will get a native kernel. Attention whose stock kernel holds all its scores
    runs in blocks when those are many. The given nodes are left as they are.
    """

    def formula_of(node: ir.Node) -> Rewrite | None:
        if operator_of(node) == DETACH:
            return lambda view: [view.input(0)]
        if named := OPERATORS.get(operator_of(node)):
            return named.expansion
        rule = rule_for(node) if node.domain == INTERNAL or node.op_type in also else None
        return rule.formula if rule else bounded_forward(node)

    parts = ([node] if stays(node) else replaced([node], opset, formula_of) for node in nodes)
    return [new for part in parts for new in part]


def unfused(nodes: Iterable[ir.Node], opset: int) -> list[ir.Node]:
    """For a device that can multiply matrices, but not transpose them as it does."""
    return replaced(nodes, opset, lambda n: _plain if operator_of(n) == FUSED_MATMUL else None)


def _plain(node: Node) -> list[Tensor]:
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise UnsupportedError
    a, b = (
        _flipped(x) if node.attribute(flag) else x
        for x, flag in zip(node.inputs, ("transA", "transB"), strict=True)
    )
    return [(a @ b) * node.attribute("alpha", 1.0)]


def _flipped(x: Tensor) -> Tensor:
    if x.rank is None:
        raise UnsupportedError
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2) if x.rank > 1 else x


def replaced(
    nodes: Iterable[ir.Node], opset: int, formula_of: Callable[[ir.Node], Rewrite | None]
) -> list[ir.Node]:
    """In bodies too. A node stays if its formula does not support it."""

    def lower(node: ir.Node) -> list[ir.Node]:
        if formula := formula_of(node):
            with contextlib.suppress(UnsupportedError):
                return stand_ins(node, formula, opset)
        if not any(formula_of(inner) for body in bodies(node) for inner in body.all_nodes()):
            return [node]
        attributes = dict(node.attributes)
        for name, attribute in attributes.items():
            if attribute.type == ir.AttributeType.GRAPH:
                body = attribute.as_graph().clone(allow_outer_scope_values=True)
                for inner in list(body.all_nodes()):
                    if formula := formula_of(inner):
                        with contextlib.suppress(UnsupportedError):
                            rewrite(inner, formula, opset)
                attributes[name] = ir.AttrGraph(name, body)
        outputs = [ir.Value(name=value.name) for value in node.outputs]
        copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs)
        copy.name = node.name
        return [copy]

    return [new for node in nodes for new in lower(node)]
