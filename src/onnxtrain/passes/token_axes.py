"""Keeping values as `[rows, length, n]`, where unpadding can see that tokens are treated alone.

Routers run on `[rows * length, n]`, and short convolutions on `[rows, n, length]`. A rewrite looks
back from the node that undoes such a detour, and does the same work without it.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.editing import Rewrite, detach
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import Trait, axis_of, has
from onnxtrain.graph.walk import operator_of, reads

_MOST_NODES = 32


def without_detour(node: ir.Node) -> Rewrite | None:
    dims = dims_of(node.outputs[0]) or () if node.op_type in ("Transpose", "Reshape") else ()
    if len(dims) != 3:
        return None
    if _swaps_last_axes(node):
        return _redone(_swaps_last_axes, rank=3)

    def merges_tokens(other: ir.Node) -> bool:
        before, after = dims_of(reads(other)[0]) or (), dims_of(other.outputs[0]) or ()
        is_like = before[:2] == dims[:2] and len(before) == 3 and before[2:] == after[1:]
        return other.op_type == "Reshape" and is_like

    is_split = node.op_type == "Reshape" and (dims_of(reads(node)[0]) or ())[1:] == dims[2:]
    return _redone(merges_tokens, rank=2) if is_split else None


def _swaps_last_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == (0, 2, 1)


def _redone(begins: Callable[[ir.Node], bool], rank: int) -> Rewrite:
    """On the detour, which `begins` at some nodes, values have that rank and features on axis 1."""

    def build(last: Node) -> list[Tensor]:
        builder = last.builder
        made: dict[ir.Node, list[Tensor]] = {}

        def direct(value: ir.Value) -> Tensor:
            dims, node = dims_of(value), value.producer()
            if dims is not None and len(dims) < 2 and (rank == 2 or set(dims) <= {1}):
                return Tensor(builder, value)  # It broadcasts alike in either layout.
            if node is None or len(dims or ()) != rank or len(made) > _MOST_NODES:
                raise UnsupportedError
            if node not in made:
                made[node] = []
                made[node] = redo(Node(builder, node))
            return made[node][node.outputs.index(value)]

        def redo(node: Node) -> list[Tensor]:
            source, attributes = node.source, node.attributes
            if reads(source) and begins(source):
                return [node.input(0)]
            if source.op_type == "ConstantOfShape":
                measure = node.input(0).value.producer()
                if measure is None or measure.op_type != "Shape" or measure.attributes:
                    raise UnsupportedError
                fill = attributes["value"].numpy().item() if attributes else 0
                return [direct(reads(measure)[0]).filled(fill, node.output.dtype)]
            if has(source, Trait.ALONG_AXIS) and (axis_of(source) or 0) % rank == 1:
                if source.op_type == "ReduceSum":
                    return [direct(node.input(0).value).sum(-1)]
                attributes["axis"] = -1
            elif not has(source, Trait.ELEMENTWISE):
                raise UnsupportedError
            inputs = list(map(node.optional, range(len(source.inputs))))
            operands = 1 if source.op_type == "Split" else len(inputs)  # Its sizes stay.
            inputs[:operands] = [x and direct(x.value) for x in inputs[:operands]]
            return builder.emit(operator_of(source), inputs, len(source.outputs), **attributes)

        try:
            return [direct(last.input(0).value)]
        except UnsupportedError:
            detach(builder.nodes)
            raise

    return build
