"""`CausalAttention` over unpadded tokens, `[1, tokens, heads * width]`. And its gradient.

The inputs are `q`, `k`, `v`, the two token maps, `cosines`, `sines` and `sinks`, and for the
gradient `dy`. Without `k` and `v`, `q` holds all three.
"""

from dataclasses import replace

from onnxtrain.graph.expression import Node, Tensor, concat
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.machine import cores
from onnxtrain.ops import attention_blocks as blocks
from onnxtrain.ops.attention_blocks import Operands
from onnxtrain.ops.registry import Shapes, define, like
from onnxtrain.ops.token_maps import TokenMaps

_SLOTS, _COSINES, _SINES, _SINKS, DY = 3, 5, 6, 7, 8
_SLOT_BYTES = 16


def _counts(node: Node) -> list[int]:
    """The heads of q, k and v."""
    return [node.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]


def _head_width(node: Node) -> int:
    counts = _counts(node)
    return int((node.input(0).dims or ())[2]) // (counts[0] if node.optional(1) else sum(counts))


def _by_head(node: Node, rows: Tensor) -> Tensor:
    width = _head_width(node)
    return rows.reshape(rows.span(0, 2), rows.size(2) // width, width).transpose(0, 2, 1, 3)


def _by_token(x: Tensor, heads: int, width: int) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(x.span(0, 1), x.span(2, 3), heads * width)


def _rotate(node: Node, x: Tensor, heads: int, direction: int) -> Tensor:
    if not (cosines := node.optional(_COSINES)):
        return x
    slots = node.input(_SLOTS)
    return x.op(
        f"{MICROSOFT}.RotaryEmbedding",
        node.builder.arange(slots.size(1)).expand(slots.span(0, 2)),
        cosines,
        node.input(_SINES) * direction,
        interleaved=node.attribute("interleaved", 0),
        rotary_embedding_dim=2 * int((cosines.dims or ())[1]),
        num_heads=heads,
    )


def _operands(node: Node) -> Operands:
    slots, counts = node.input(_SLOTS), _counts(node)
    given = [_by_head(node, x.op("GatherND", slots)) for x in node.inputs[:3]]
    q, k, v = given if node.optional(1) else given[0].split(counts, 1)
    q, k = _rotate(node, q, counts[0], 1), _rotate(node, k, counts[1], 1)
    last, window = node.builder.arange(slots.size(1)).unsqueeze(0, 1, 3), node.attribute("window")
    first = last - (window - 1) if window else None
    sinks = (given_sinks := node.optional(_SINKS)) and given_sinks.reshape(1, -1, 1, 1)
    return Operands(q, k, v, last, first, sink=sinks, scale=node.attribute("scale"))


def _expansion(node: Node) -> list[Tensor]:
    y = _by_token(blocks.output(_operands(node)), _counts(node)[0], _head_width(node))
    return [TokenMaps.of(node, _SLOTS).collect(y)]


def _gradient_expansion(node: Node) -> list[Tensor]:
    a, width, maps = _operands(node), _head_width(node), TokenMaps.of(node, _SLOTS)
    dy = _by_head(node, maps.collect_gradient(node.input(DY)))
    found = blocks.gradients(replace(a, dy=dy, expected=(dy * blocks.output(a)).sum(3)), "qkv")
    results = []
    for name, heads in zip("qkv", _counts(node), strict=True):
        rows = found[name].reshape(getattr(a, name).shape)
        rows = _by_token(rows if name == "v" else _rotate(node, rows, heads, -1), heads, width)
        results.append(maps.spread_gradient(rows))
    return results if node.optional(1) else [concat(results, 2)]


def _shapes(node: Node) -> Shapes:
    q = node.input(0)
    return [(q.dtype, (*(q.dims or ())[:2], _counts(node)[0] * _head_width(node)))]


def _scratch(node: Node) -> tuple[int, float]:
    """Each thread's keys, values and scores, and each head's partial gradients."""
    width = _head_width(node)
    partials = 2 * _counts(node)[0] * width if node.optional(DY) else 0
    return _SLOTS, 4 * (cores() * (4 * width + 64) + partials) / _SLOT_BYTES


ATTENTION = define("CausalAttention", _expansion, _shapes, scratch=_scratch)
ATTENTION_GRADIENT = define(
    "CausalAttentionGradient", _gradient_expansion, like(0, 1, 2), scratch=_scratch
)
