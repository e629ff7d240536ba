"""`ExpertLinear`: each token times the matrices of the experts that were chosen for it.

The inputs are `x`, a `matrix` with its `scales` and `zeros` as in `Linear` but with a first axis
for the experts, a `bias` for each expert, and `chosen`, of `[..., k]`. `x` is `[..., n]`, and the
result `[..., k, m]`. With `sums`, `x` is `[..., k, n]` and a token's results add up, to `[..., m]`.
So each form is the other's gradient.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxtrain.graph.body import Body, control
from onnxtrain.graph.expression import INT64, Node, Tensor, concat, matmul
from onnxtrain.ops.forms import for_gpu
from onnxtrain.ops.quantized import Quantized
from onnxtrain.ops.registry import Shapes, define

MATRIX, SCALES, ZEROS, BIAS, CHOSEN = range(1, 6)
_GPU_WEIGHTS = 1 << 25
"""A GPU multiplies by about this many weights at a time."""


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
    chosen = node.input(CHOSEN)
    y = (_in_even_blocks if for_gpu() else _by_expert)(node).reshape(chosen.shape, _sides(node)[2])
    if bias := node.optional(BIAS):
        y += bias.op("Gather", chosen)
    return [y.sum(-2, keepdims=False) if node.attribute("sums") else y]


def _times(node: Node, rows: Tensor, experts: Tensor) -> Tensor:
    """A stack of rows for each of these experts, times its matrix."""
    view, height = Node(rows.builder, node.source), _sides(node)[0]
    if view.optional(SCALES):
        picked = (experts.unsqueeze(1) * height + rows.builder.arange(height)).flat()
        matrices = Quantized.of(view).dequantize(picked).reshape(experts.shape, height, -1)
    else:
        matrices = view.input(MATRIX).op("Gather", experts)
    return matmul(rows, matrices, flip_b=bool(node.attribute("transB")))


def _by_expert(node: Node) -> Tensor:
    builder, x, choices = node.builder, node.input(0), Choices(node.input(CHOSEN))
    results = choices.map(
        lambda expert, rows: _times(node, rows.unsqueeze(0), expert).rows(),
        builder.full(builder.sizes(0, _sides(node)[2]), 0, x.dtype),
        choices.rows_of(x, for_each_choice=bool(node.attribute("sums"))),
    )
    order = choices.order
    return results.op("Gather", order.op("ScatterElements", order, builder.arange(order.shape)))


def _in_even_blocks(node: Node) -> Tensor:
    """No size depends on the choices. A block has an expert's fair share of rows, all for one.

    However the choices fall, twice as many blocks as experts hold them all.
    """
    builder, x, chosen = node.builder, node.input(0), node.input(CHOSEN)
    count, flat = int((node.input(MATRIX).dims or ())[0]), chosen.flat()
    size, first = (flat.shape + (count - 1)) // count, builder.constant(0, INT64)
    hits = flat.unsqueeze(1).equals(builder.arange(count)).cast(INT64)
    blocks = (hits.sum(0, keepdims=False) + (size - 1)) // size
    ends = blocks.op("CumSum", first)
    places = ((hits.op("CumSum", first) - 1 + (ends - blocks) * size) * hits).sum(1, keepdims=False)
    passed = (ends <= builder.arange(2 * count).unsqueeze(1)).cast(INT64)
    experts = passed.sum(1, keepdims=False).op("Min", count - 1)
    tokens = builder.arange(flat.shape) // (1 if node.attribute("sums") else chosen.size(-1))
    sources = builder.full(2 * count * size, 0, INT64).op("ScatterElements", places, tokens)
    rows = x.rows().op("Gather", sources.reshape(2 * count, size))
    most = max(1, _GPU_WEIGHTS // math.prod(_sides(node)[1:]))
    results = [
        _times(node, *(each.slice(0, start, start + most) for each in (rows, experts)))
        for start in range(0, 2 * count, most)
    ]
    return concat(results, 0).rows().op("Gather", places)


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
