"""`ExpertLinear`: each token times the matrices of the experts that were chosen for it.

The inputs are `x`, a `matrix` with its `scales` and `zeros` as in `Linear` but with a first axis
for the experts, a `bias` for each expert, and `chosen`, of `[..., k]`. `x` is `[..., n]`, and the
result `[..., k, m]`. With `sums`, `x` is `[..., k, n]` and a token's results add up, to `[..., m]`.
So each form is the other's gradient.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxtrain.graph.body import Body, control
from onnxtrain.graph.expression import INT64, Node, Tensor, matmul
from onnxtrain.ops.quantized import Quantized
from onnxtrain.ops.registry import Shapes, define

MATRIX, SCALES, ZEROS, BIAS, CHOSEN = range(1, 6)


class Choices:
    """Each token's choices in one list, in the order of their experts."""

    def __init__(self, chosen: Tensor) -> None:
        self._builder, self._each, flat = chosen.builder, chosen.size(-1), chosen.flat()
        self.order = self._builder.emit("TopK", [flat, flat.shape], 2, largest=0)[1]
        self.experts, _, _, self._counts = self._builder.emit("Unique", [flat], 4)
        """Those that have any token."""

    def rows_of(self, x: Tensor, *, for_each_choice: bool) -> Tensor:
        return x.rows().op("Gather", self.order if for_each_choice else self.order // self._each)

    def map(self, step: Callable[..., Tensor], empty: Tensor, *operands: Tensor) -> Tensor:
        """`step(expert, *its rows of the operands)` for each expert, joined after `empty`."""
        builder, body = self._builder, Body(self._builder.opset)
        ends = self._counts.op("CumSum", builder.constant(0, INT64))
        turn, going = body.loop_inputs()
        expert, end, count = (
            body.read(each).op("Gather", turn.unsqueeze(0))
            for each in (self.experts, ends, self._counts)
        )
        result = step(expert, *(body.read(x).slice(0, end - count, end) for x in operands))
        so_far = body.parameter(ir.SequenceType(ir.TensorType(empty.dtype)))
        graph = body.finish([turn, going, so_far], [going, so_far.op("SequenceInsert", result)])
        inputs = [self.experts.op("Size"), builder.constant(True), empty.op("SequenceConstruct")]
        return control(builder, "Loop", inputs, body=graph)[0].op("ConcatFromSequence", axis=0)


def _sides(node: Node) -> tuple[int, int, int]:
    """The stored matrix's rows for each expert, and the widths of `x` and of the result."""
    _, height, width = map(int, node.input(MATRIX).dims or ())
    width = node.attribute("K", width)
    return (height, width, height) if node.attribute("transB") else (height, height, width)


def _expansion(node: Node) -> list[Tensor]:
    builder, x, chosen = node.builder, node.input(0), node.input(CHOSEN)
    (height, _, width), sums = _sides(node), bool(node.attribute("sums"))
    choices = Choices(chosen)

    def multiply(expert: Tensor, rows: Tensor) -> Tensor:
        if node.optional(SCALES):
            picked = rows.builder.arange(height) + expert * height
            matrix = Quantized.of(Node(rows.builder, node.source)).dequantize(picked)
        else:
            matrix = Tensor(rows.builder, node.input(MATRIX).value).op("Gather", expert.reshape())
        return matmul(rows, matrix, flip_b=bool(node.attribute("transB")))

    empty = builder.full(builder.sizes(0, width), 0, x.dtype)
    results = choices.map(multiply, empty, choices.rows_of(x, for_each_choice=sums))
    order = choices.order
    places = order.op("ScatterElements", order, builder.arange(order.shape))
    y = results.op("Gather", places).reshape(chosen.shape, width)
    if bias := node.optional(BIAS):
        y += bias.op("Gather", chosen)
    return [y.sum(-2, keepdims=False) if sums else y]


def _shapes(node: Node) -> Shapes:
    dims = node.input(CHOSEN).dims
    rows = dims and (dims[:-1] if node.attribute("sums") else dims)
    return [(node.input(0).dtype, None if rows is None else (*rows, _sides(node)[2]))]


def _scratch(node: Node) -> tuple[int, float]:
    """The operands of an expert that every token has chosen."""
    _, depth, width = _sides(node)
    each = (node.input(CHOSEN).dims or (1,))[-1]
    return CHOSEN, (1.4 * depth + width) * 4 / 8 / (each if isinstance(each, int) else 1)


EXPERT_LINEAR = define("ExpertLinear", _expansion, _shapes, scratch=_scratch)
