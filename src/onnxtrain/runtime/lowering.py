"""Replacing operators by their formulas, just before the runtime sees them."""

import contextlib
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError, rule_for
from onnxtrain.autodiff.rules.attention import bounded_forward
from onnxtrain.graph.editing import Rewrite, rewrite, stand_ins
from onnxtrain.graph.walk import DETACH, INTERNAL, bodies, operator_of


def lowered(nodes: Iterable[ir.Node], opset: int, also: Collection[str] = ()) -> list[ir.Node]:
    """Nodes that make the same names without our own operators, or those named in `also`.

    Attention whose kernel holds all its scores runs in blocks when those are many.
    The given nodes are left as they are.
    """

    def formula_of(node: ir.Node) -> Rewrite | None:
        if operator_of(node) == DETACH:
            return lambda view: [view.input(0)]
        rule = rule_for(node) if node.domain == INTERNAL or node.op_type in also else None
        return rule.formula if rule else bounded_forward(node)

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
