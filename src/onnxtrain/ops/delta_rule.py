"""`DeltaRule`: linear attention whose state `S`, for each value head, follows

    S = exp(decay) * S;  u = beta * (v - k @ S);  S = S + outer(k, u);  y = q @ S

The inputs are `q`, `k`, `v`, `decay` and `beta`, each `[rows, length, n]`, then perhaps the first
state, or else token maps. The outputs are `y`, and perhaps the last state.

Both passes take a chunk of tokens at a time, and hold a state only for each chunk. Within one,
each `u` depends linearly on those before it, so all follow from one triangular system.
"""

import numpy as np

from onnxtrain.graph.body import Body
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.machine import cores
from onnxtrain.ops.registry import FLOAT, Shapes, define
from onnxtrain.ops.token_maps import TokenMaps

STATE, MAPS, DY, DSTATE = 5, 6, 8, 9
_CHUNK = 32


def expansion(node: Node) -> list[Tensor]:
    builder, maps, sizes = node.builder, TokenMaps.of(node, MAPS), _head_sizes(node)
    key_heads, group, key_width, value_width = sizes
    operands = [maps.spread(node.input(index)).cast(FLOAT) for index in range(STATE)]
    rows, length = operands[0].size(0), operands[0].size(1)
    count = (builder.sizes(length) + (_CHUNK - 1)) // _CHUNK

    def in_chunks(x: Tensor, heads: int, width: int) -> Tensor:
        # Tokens of zeros leave the state as it is.
        whole = x.op("Pad", builder.sizes(0, count * _CHUNK - length), None, builder.sizes(1))
        apart = whole.reshape(rows, count, _CHUNK, key_heads, heads, width)
        return apart.transpose(1, 0, 3, 4, 2, 5)

    layouts = [(1, key_width)] * 2 + [(group, value_width)] + [(group, 1)] * 2
    chunks = [in_chunks(x, *layout) for x, layout in zip(operands, layouts, strict=True)]
    shape, given = builder.sizes(rows, *sizes), node.optional(STATE)
    first = given.cast(FLOAT).reshape(shape) if given else builder.full(shape, 0, FLOAT)
    body = Body(builder.opset)
    parts = [
        body.input(f"{x.value.name}/part", FLOAT, *(x.dims or ())[-5:]) for x in (first, *chunks)
    ]
    graph = body.finish(parts, _chunk(*parts))
    last, y = builder.emit("Scan", [first, *chunks], 2, body=graph, num_scan_inputs=len(chunks))
    y = y.transpose(1, 0, 4, 2, 3, 5).reshape(rows, count * _CHUNK, node.input(2).size(2))
    last = last.reshape(rows, key_heads * group, key_width, value_width)
    return [x.cast(node.input(0).dtype) for x in (maps.collect(y.slice(1, 0, length)), last)]


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> list[Tensor]:
    lower, strictly = (q.builder.constant(np.tri(_CHUNK, k=k), FLOAT) for k in (0, -1))
    # From each token to each later one. A difference of running sums would lose digits.
    fading = (lower @ (decay * strictly)).op("Exp") * lower
    since_start = (lower @ decay).op("Exp")
    until_end = fading.slice(3, -1).transpose(0, 1, 2, 4, 3)
    inverse = _unit_inverse(beta * fading * strictly * matmul(k, k, flip_b=True))
    u = inverse @ (beta * (v - since_start * (k @ state)))
    y = since_start * (q @ state) + (fading * matmul(q, k, flip_b=True)) @ u
    return [since_start.slice(3, -1) * state + matmul(k, until_end * u, flip_a=True), y]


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
