"""Finding self-attention that an export has written out as matmuls around a softmax."""

from collections.abc import Container

import onnx_ir as ir

from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.libraries import RULED
from onnxtrain.graph.walk import operator_of, reads
from onnxtrain.ops.dense_attention import DENSE_ATTENTION
from onnxtrain.ops.registry import is_plain

_HEADS_FIRST, _KEYS_LAST = (0, 2, 1, 3), (0, 2, 3, 1)


def written_out_attention(live: Container[str | None], last: Node) -> Rewrite | None:
    """From the transpose that puts heads behind tokens again. `live` names what has a gradient."""
    if tuple(last.attribute("perm", ())) != _HEADS_FIRST or not is_plain(last.output):
        return None
    mixing = _only_maker(last.input(0).value, "MatMul")
    softmax = mixing and _only_maker(reads(mixing)[0], "Softmax")
    if not mixing or not softmax or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    scores, bias = reads(softmax)[0], None
    if masking := _only_maker(scores, "Add"):
        scores, bias = reads(masking)
        if bias.name in live or len(dims_of(bias) or ()) != 4:
            return None
    scores, scale = _unscaled(scores)
    if not (comparing := _only_maker(scores, "MatMul")):
        return None
    (left, of_left), (right, of_right) = map(_unscaled, reads(comparing))
    q, v = (_untransposed(value, _HEADS_FIRST) for value in (left, reads(mixing)[1]))
    k = _untransposed(right, _KEYS_LAST)
    if q is None or k is None or v is None or not dims_of(q) == dims_of(k) == dims_of(v):
        return None

    def build(view: Node) -> list[Tensor]:
        inputs = [None if x is None else Tensor(view.builder, x) for x in (q, k, v, bias)]
        return view.builder.emit(DENSE_ATTENTION, inputs, scale=scale * of_left * of_right)

    return build if dims_of(q) else None


def _only_maker(value: ir.Value, *operators: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these and nothing else needs its result."""
    node = value.producer()
    if node is None or operator_of(node) not in operators or operator_of(node) in RULED:
        return None
    return node if len(value.uses()) == 1 and not value.is_graph_output() else None


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """The value as another times a number."""
    node = _only_maker(value, "Mul", "Div")
    number = known(node.inputs[1]) if node else None
    if node is None or number is None or number.size != 1 or number.ndim > 1 or not number.item():
        return value, 1.0
    return reads(node)[0], number.item() if node.op_type == "Mul" else 1 / number.item()


def _untransposed(value: ir.Value, perm: tuple[int, ...]) -> ir.Value | None:
    """What the value is this permutation of, through any number of transposes."""
    found = tuple(range(4))
    while found != perm and (node := _only_maker(value, "Transpose")):
        own = node.attributes.get_ints("perm", ())
        if len(own) != 4:
            return None
        value, found = reads(node)[0], tuple(own[axis] for axis in found)
    return value if found == perm else None
