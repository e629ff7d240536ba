"""Which forward values the backward pass keeps, and which it computes again."""

from collections.abc import Collection, Container, Sequence

import onnx_ir as ir

from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import free_values, made_by, nodes_for, reads


def choose_saved(
    results: Collection[ir.Value],
    nodes: Sequence[ir.Node],
    given: Sequence[ir.Value],
    changing: Container[ir.Value],
) -> list[ir.Value]:
    """The values that the forward `nodes` must hand over for `results` to be computed.

    Values that are not `changing` follow from weights alone, such as a dequantized matrix, and
    are never kept.
    """
    known = {*given, *made_by(nodes)}
    # A backward pass that needs only a value's shape should not hold on to the value.
    measures = [
        node.outputs[0]
        for node in nodes_for(results, known)
        if node.op_type == "Shape" and node.inputs[0] in known and node.inputs[0] in changing
    ]
    needed = set(free_values(nodes_for(results, known.union(measures)), results))
    for node in reversed(nodes):
        # Such a node's input is the same memory, or less.
        if has(node, Trait.VIEW | Trait.REPEATS) and node.outputs[0] in needed:
            needed.remove(node.outputs[0])
            needed.update(reads(node))
    saved = [value for value in given if value in needed and value in changing]
    at_hand = {*saved, *(value for value in known if value not in changing)}
    for node in nodes:
        if has(node, Trait.CHEAP) and at_hand.issuperset(reads(node)):
            at_hand.update(node.outputs)
        expensive = [value for value in node.outputs if value in needed and value not in at_hand]
        saved += expensive
        at_hand.update(expensive)
    return saved + measures
