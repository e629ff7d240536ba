"""Keeping saved values in fewer bits between a stage's two passes.

The nodes that are given are not changed: as in `to_proto`, new ones join them by name.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import made_by, operator_of, reads
from onnxtrain.ops import activation, narrow
from onnxtrain.ops.registry import FLOAT, is_plain

_CURVES = {*activation.CURVES, activation.ACTIVATION, activation.ACTIVATION_GRADIENT}
_NARROWEST = 128
"""A thinner value is not worth two more nodes."""


@dataclass(frozen=True)
class Form:
    """What is kept of one value, the node that makes that, and the node that brings it back."""

    kept: Sequence[ir.Value]
    store: ir.Node
    restore: ir.Node


def in_half(value: ir.Value, half: ir.DataType, opset: int) -> Form:
    builder = Builder(opset)
    kept = Tensor(builder, value).cast(half)
    kept.cast(FLOAT)
    return _form(builder, value)


def in_blocks(
    forward: Sequence[ir.Node], backward: Sequence[ir.Node], saved: Collection[ir.Value], opset: int
) -> dict[ir.Value, Form]:
    """Integers for those saved values that can bear it: int8 before an activation, else int16.

    A block's small elements lose their own precision, so nothing may divide by or compare them.
    """
    exact: set[ir.Value] = set()
    fine: set[ir.Value] = set()
    for node in reversed(backward):
        operator = operator_of(node)
        absorbs = has(node, Trait.BILINEAR | Trait.FUSED_GRADIENT) or operator == "Shape"
        passes_on = has(node, Trait.LINEAR | Trait.NORM) or operator in _CURVES
        if not absorbs and (not passes_on or exact & {*node.outputs}):
            exact.update(reads(node))
        if operator not in _CURVES:
            fine.update(reads(node))
    forms = {}
    for value in made_by(forward):
        x, width = Tensor(Builder(opset), value), (dims_of(value) or (0,))[-1]
        is_wide = isinstance(width, int) and width >= _NARROWEST and width % narrow.BLOCK == 0
        if value in saved and value not in exact and is_plain(x) and is_wide:
            operator = narrow.NARROW[ir.DataType.INT16 if value in fine else ir.DataType.INT8]
            x.builder.emit(narrow.WIDEN, x.builder.emit(operator, [x], 2))
            forms[value] = _form(x.builder, value)
    return forms


def _form(builder: Builder, value: ir.Value) -> Form:
    store, restore = builder.nodes
    restore.outputs[0].name, restore.outputs[0].shape = value.name, value.shape
    return Form(store.outputs, store, restore)


def kept(values: Sequence[ir.Value], forms: Mapping[ir.Value, Form]) -> list[ir.Value]:
    return [part for v in values for part in (forms[v].kept if v in forms else [v])]


def storing(nodes: Sequence[ir.Node], forms: Mapping[ir.Value, Form]) -> list[ir.Node]:
    """With each value narrowed as soon as it is made."""
    by_name = {name_of(value): form.store for value, form in forms.items()}
    return [
        each
        for node in nodes
        for each in [node, *(by_name[v.name] for v in node.outputs if v.name in by_name)]
    ]


def restoring(nodes: Sequence[ir.Node], forms: Mapping[ir.Value, Form]) -> list[ir.Node]:
    """With each value widened as late as it can be."""
    waiting = {value.name: form.restore for value, form in forms.items()}
    result = []
    for node in nodes:
        result += [*(waiting.pop(v.name) for v in reads(node) if v.name in waiting), node]
    return result
