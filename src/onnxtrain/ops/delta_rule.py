"""`DeltaRule`: linear attention whose state `S`, for each value head, follows

    S = exp(decay) * S;  u = beta * (v - k @ S);  S = S + outer(k, u);  y = q @ S

The inputs are `q`, `k`, `v`, `decay` and `beta`, each `[rows, length, n]`, then perhaps the first
state, or else token maps. The outputs are `y`, and perhaps the last state.

Both passes take a chunk of tokens at a time, and hold a state only for each chunk. Within one,
each `u` depends linearly on those before it, so all follow from one triangular system. Those are
solved for all chunks at once, which leaves three matmuls to the loop.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.body import Body
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.machine import cores
from onnxtrain.ops.registry import FLOAT, Shapes, define
from onnxtrain.ops.token_maps import TokenMaps

STATE, MAPS, DY, DSTATE = 5, 6, 8, 9
_CHUNK = 32


def expansion(node: Node) -> list[Tensor]:
    chunks = _Chunks(node)
    within, last, across = chunks.run(_looped)
    y = (within + across).transpose(1, 0, 4, 2, 3, 5)
    y = y.reshape(chunks.rows, chunks.count * _CHUNK, node.input(2).size(2))
    key_heads, group, *widths = chunks.sizes
    last = last.reshape(chunks.rows, key_heads * group, *widths)
    y = chunks.maps.collect(y.slice(1, 0, chunks.length))
    return [x.cast(node.input(0).dtype) for x in (y, last)]


def seeded(gradient: Node) -> list[tuple[ir.Value, Tensor]]:
    """Results to differentiate, each with its gradient, which is laid out without running them.

    They come from a `Scan`, whose gradient is stacked. A `Loop`'s would be summed at each step.
    """
    chunks, dstate = _Chunks(gradient), gradient.optional(DSTATE)
    within, last, across = chunks.run(_scanned)
    dy = chunks.maps.collect_gradient(gradient.input(DY))
    dy = chunks.of(dy, chunks.sizes[1], chunks.sizes[3])
    final = [(last.value, dstate.cast(FLOAT).reshape(chunks.state_shape))] if dstate else []
    return [(within.value, dy), (across.value, dy), *final]


class _Chunks:
    """Operands as `[chunks, rows, key heads, heads of a group, tokens, width]`."""

    def __init__(self, node: Node) -> None:
        self._node, self.maps, self.sizes = node, TokenMaps.of(node, MAPS), _head_sizes(node)
        self._operands = [self.maps.spread(node.input(index)) for index in range(STATE)]
        self.rows, self.length = self._operands[0].size(0), self._operands[0].size(1)
        self.count = (node.builder.sizes(self.length) + (_CHUNK - 1)) // _CHUNK
        self.state_shape = node.builder.sizes(self.rows, *self.sizes)
        self._leading = fresh_symbol(), fresh_symbol()

    def of(self, x: Tensor, heads: int, width: int) -> Tensor:
        sizes, tail = x.builder.sizes, (self.sizes[0], heads)
        # Tokens of zeros leave the state as it is.
        whole = x.cast(FLOAT).op("Pad", sizes(0, self.count * _CHUNK - self.length), None, sizes(1))
        chunks = whole.reshape(self.rows, self.count, _CHUNK, *tail, width)
        chunks = chunks.transpose(1, 0, 3, 4, 2, 5)
        chunks.value.shape = ir.Shape([*self._leading, *tail, _CHUNK, width])
        return chunks

    def run(self, loop: Callable[[Tensor, Sequence[Tensor]], list[Tensor]]) -> list[Tensor]:
        """Each chunk's `y` from a state of zeros, the last state, and what the states add."""
        (_, group, key_width, value_width), given = self.sizes, self._node.optional(STATE)
        layouts = [(1, key_width)] * 2 + [(group, value_width)] + [(group, 1)] * 2
        pairs = zip(self._operands, layouts, strict=True)
        within, steps = _solved(*(self.of(x, *layout) for x, layout in pairs))
        zeros = self._node.builder.full(self.state_shape, 0, FLOAT)
        first = given.cast(FLOAT).reshape(self.state_shape) if given else zeros
        first.value.shape = ir.Shape([self._leading[1], *self.sizes])
        return [within, *loop(first, steps)]


def _solved(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Each chunk's `y` from a state of zeros, and the operands of `_step`."""
    lower, strictly = (q.builder.constant(np.tri(_CHUNK, k=k), FLOAT) for k in (0, -1))
    # From each token to each later one. A difference of running sums would lose digits.
    fading = (lower @ (decay * strictly)).op("Exp") * lower
    since_start = (lower @ decay).op("Exp")
    until_end = fading.slice(4, -1).transpose(0, 1, 2, 3, 5, 4)
    inverse = _unit_inverse(beta * fading * strictly * matmul(k, k, flip_b=True))
    fresh, erasing = inverse @ (beta * v), inverse @ (beta * since_start * k)
    scores = fading * matmul(q, k, flip_b=True)
    reading = since_start * q - scores @ erasing
    return scores @ fresh, [fresh, erasing, until_end * k, since_start.slice(4, -1), reading]


def _step(
    state: Tensor, fresh: Tensor, erasing: Tensor, k: Tensor, kept: Tensor, reading: Tensor
) -> list[Tensor]:
    """The state after a chunk, and what the state before it adds to `y`."""
    return [kept * state + matmul(k, fresh - erasing @ state, flip_a=True), reading @ state]


def _scanned(first: Tensor, steps: Sequence[Tensor]) -> list[Tensor]:
    body = Body(first.builder.opset)
    parts = [
        body.input(f"{x.value.name}/part", FLOAT, *(x.dims or ())[-5:]) for x in (first, *steps)
    ]
    graph = body.finish(parts, _step(*parts))
    return first.builder.emit("Scan", [first, *steps], 2, body=graph, num_scan_inputs=len(steps))


def _looped(first: Tensor, steps: Sequence[Tensor]) -> list[Tensor]:
    builder, body = first.builder, Body(first.builder.opset)
    (turn, going), state = body.loop_inputs(), body.parameter(first.value.type, first.value.shape)
    results = _step(state, *(body.read(x).op("Gather", turn) for x in steps))
    graph = body.finish([turn, going, state], [going, *results])
    count = builder.sizes(steps[0].size(0)).reshape()
    return builder.emit("Loop", [count, builder.constant(True), first], 2, body=graph)


def _unit_inverse(strictly_lower: Tensor) -> Tensor:
    """Of the identity plus this. Blocks on the diagonal double in size, which is stable."""
    builder, places = strictly_lower.builder, np.arange(_CHUNK)
    inverse = builder.constant(np.eye(_CHUNK), FLOAT)
    for level in range(_CHUNK.bit_length() - 1):
        joins = builder.constant((places[:, None] ^ places) >> level == 1, FLOAT)
        inverse = inverse - inverse @ (strictly_lower * joins) @ inverse
    return inverse


def _head_sizes(node: Node) -> tuple[int, int, int, int]:
    """The key heads, the value heads for each of those, and the widths of both."""
    key_heads, heads = node.attribute("key_heads"), node.attribute("value_heads")
    keys, values = (int((node.input(index).dims or ())[2]) for index in (1, 2))
    return key_heads, heads // key_heads, keys // key_heads, values // heads


def state_shape(node: Node) -> Shapes:
    (key_heads, group, *widths), v = _head_sizes(node), node.input(2)
    return [(v.dtype, ((v.dims or ())[0], key_heads * group, *widths))]


def scratch(node: Node) -> tuple[int, float]:
    """Each thread's states, for one head."""
    key_heads, group, key_width, _ = _head_sizes(node)
    return 2, cores() * key_width / _CHUNK / (key_heads * group)


DELTA_RULE = define(
    "DeltaRule",
    expansion,
    lambda node: [(node.input(2).dtype, node.input(2).dims), *state_shape(node)],
)
