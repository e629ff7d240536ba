"""Fused attention. The forward pass runs the kernel and keeps no probabilities."""

import math
from typing import cast

import numpy as np

from onnxtrain.autodiff.registry import UnsupportedError, formula
from onnxtrain.graph.expression import INT64, Node, Size, Tensor, concat, matmul
from onnxtrain.graph.walk import MICROSOFT


@formula(f"{MICROSOFT}.GroupQueryAttention", keep_kernel=True, settings=[7, 8, 12, 13])
def group_query_attention(node: Node) -> list[Tensor | None]:
    if any(map(node.optional, range(12, len(node.source.inputs)))):
        raise UnsupportedError(
            "has no gradient rule for a quantized cache, fused q and k norms or query_seqlens"
        )
    builder = node.builder
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    q, k, v = _separate_heads(node, heads, shared)
    batch, length, width = q.size(0), q.size(2), q.size(3)

    # A first prompt is right-padded. Any later call holds only real tokens, after the cached ones.
    total = node.input(5).cast(INT64).reshape(batch, 1) + 1
    first_prompt = node.input(6).cast(INT64).reshape(1).equals(length)
    cached = first_prompt.where(0, total - length)
    steps = builder.arange(length)
    query_at = cached + steps
    if node.attribute("do_rotary"):
        positions = query_at
        if given := node.optional(9):
            start = given.reshape(-1).slice(0, 0, 1)
            positions = first_prompt.where(start + steps, given.slice(1, 0, length))
        positions = positions.expand(batch, length)
        q, k = _rotate(node, q, positions, heads), _rotate(node, k, positions, shared)

    key_at, real = query_at, query_at < total
    present: list[Tensor | None] = [k, v]
    if past := node.optional(3):
        slots = builder.arange(past.size(2)).expand(batch, past.size(2))
        key_at, real = concat([slots, key_at], 1), concat([slots < cached, real], 1)
        k, v = concat([past, k], 2), concat([node.input(4), v], 2)
        present = [_present(node, x, past.size(2), cached, length) for x in (k, v)]

    # The queries that share a key head get an axis of their own, so keys are never repeated.
    grouped = (batch, shared, heads // shared, length)
    keys = k.size(2)
    scores = _scores(node, q.reshape(*grouped, width), k.unsqueeze(2))
    scores = scores.reshape(batch, heads, length, keys)
    if softcap := node.attribute("softcap"):
        scores = (scores / softcap).op("Tanh") * softcap
    if bias := node.optional(10):
        each = (batch, heads, length, keys)
        columns = key_at.op("Min", builder.sizes(bias.size(3)) - 1).unsqueeze(1, 2).expand(*each)
        scores += bias.expand(batch, heads, length, 1).op("GatherElements", columns, axis=3)

    if softcap or _has_sink(node):
        # These take another kernel, in which padding sees what the last real token sees.
        query_at = query_at.op("Min", total - 1)
    distance = query_at.unsqueeze(1, 3) - key_at.unsqueeze(1, 2)
    visible = real.unsqueeze(1, 2)
    if node.attribute("causal", 1):
        visible &= distance >= 0
    windowed = node.attribute("local_window_size", -1) > 0
    if windowed:
        visible &= distance < node.attribute("local_window_size")
    hidden = float(np.finfo(q.dtype.numpy()).min) / 2
    probabilities = _softmax_with_sink(node, scores + visible.where(q.like(0), hidden))
    if windowed:  # Padding whose window holds no real key attends to nothing.
        probabilities *= visible.cast(q.dtype).reduce("ReduceMax", 3)
    mixed = probabilities.reshape(*grouped, keys) @ v.unsqueeze(2)
    return [_join_heads(mixed.reshape(batch, heads, length, width)), *present]


@formula(f"{MICROSOFT}.MultiHeadAttention", keep_kernel=True)
def multi_head_attention(node: Node) -> list[Tensor | None]:
    heads = node.attribute("num_heads")
    q, k, v = node.input(0), node.optional(1), node.optional(2)
    if k is None or v is None or node.optional(8) or node.optional(9):
        raise UnsupportedError("has no gradient rule for packed inputs or a shared cache buffer")
    if k.rank is None:
        raise UnsupportedError("has no gradient rule for keys whose rank only a run would show")
    if bias := node.optional(3):
        width = q.size(2)
        q += bias.slice(0, 0, width)
        if k.rank == 3:
            k, v = k + bias.slice(0, width, 2 * width), v + bias.slice(0, 2 * width)
    q = _split_heads(q, heads)
    if k.rank == 3:
        k, v = _split_heads(k, heads), _split_heads(v, heads)
    if past := node.optional(6):
        k, v = concat([past, k], 2), concat([node.input(7), v], 2)
    return [_attend(node, q, k, v, node.optional(4), past.size(2) if past else 0), k, v]


@formula(f"{MICROSOFT}.Attention", keep_kernel=True)
def attention(node: Node) -> list[Tensor]:
    if node.attribute("do_rotary") or node.attribute("past_present_share_buffer"):
        raise UnsupportedError("has no gradient rule for do_rotary or a shared cache buffer")
    x, weight, heads = node.input(0), node.input(1), node.attribute("num_heads")
    widths = node.attribute("qkv_hidden_sizes") or [weight.size(1) // 3] * 3
    projected = x @ weight + (node.optional(2) or 0)
    q, k, v = (_split_heads(part, heads) for part in projected.split(widths, 2))
    if past := node.optional(4):
        cached = [past.op("Gather", node.builder.constant(index, INT64)) for index in (0, 1)]
        k, v = concat([cached[0], k], 2), concat([cached[1], v], 2)
    y = _attend(node, q, k, v, node.optional(3), past.size(3) if past else 0)
    return [y, concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if node.outputs[1:] else [y]


def _attend(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, cached: Size
) -> Tensor:
    """What `MultiHeadAttention` and `Attention` share, which includes their input 5: a bias."""
    builder = node.builder
    scores = _scores(node, q, k)
    key_at = builder.arange(k.size(2))
    if mask:
        scores += _unmasked(mask, key_at, q.size(0)).where(
            q.like(0), node.attribute("mask_filter_value", -1e4)
        )
    scores += node.optional(5) or 0
    if node.attribute("unidirectional"):
        query_at = builder.arange(q.size(2)) + cached
        future = float(np.finfo(q.dtype.numpy()).min) / 2
        scores += (key_at <= query_at.unsqueeze(1)).where(q.like(0), future)
    return _join_heads(scores.op("Softmax", axis=-1) @ v)


def _separate_heads(node: Node, heads: int, shared: int) -> list[Tensor]:
    if node.optional(1):
        counts = (heads, shared, shared)
        return [_split_heads(node.input(index), count) for index, count in enumerate(counts)]
    return _split_heads(node.input(0), heads + 2 * shared).split([heads, shared, shared], 1)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.size(0), x.size(1), heads, x.size(2) // heads).transpose(0, 2, 1, 3)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(x.size(0), x.size(2), x.size(1) * x.size(3))


def _rotate(node: Node, x: Tensor, positions: Tensor, heads: int) -> Tensor:
    cosine, sine = node.input(7), node.input(8)
    half = cosine.size(1)
    if not isinstance(half, int):
        raise UnsupportedError("has no gradient rule for rotary tables of unknown width")
    return x.op(
        f"{MICROSOFT}.RotaryEmbedding",
        positions,
        cosine,
        sine,
        interleaved=node.attribute("rotary_interleaved", 0),
        rotary_embedding_dim=2 * half,
        num_heads=heads,
    )


def _scores(node: Node, q: Tensor, k: Tensor) -> Tensor:
    scale, width = node.attribute("scale"), q.size(-1)
    if not scale and isinstance(width, Tensor):
        return matmul(q / width.cast(q.dtype).op("Sqrt"), k, flip_b=True)
    return matmul(q, k, flip_b=True, scale=scale or 1 / math.sqrt(cast(int, width)))


def _has_sink(node: Node) -> bool:
    return node.optional(11) is not None or node.attribute("smooth_softmax") == 1


def _softmax_with_sink(node: Node, scores: Tensor) -> Tensor:
    if not _has_sink(node):
        return scores.op("Softmax", axis=-1)
    sink = node.optional(11)
    logit = sink.reshape(-1, 1, 1) if sink else scores.like(0)
    extended = concat([scores, logit.expand(scores.span(0, 3), 1)], 3).op("Softmax", axis=-1)
    return extended.split([scores.size(3), 1], 3)[0]


def _present(node: Node, joined: Tensor, slots: Size, cached: Tensor, length: Size) -> Tensor:
    """The cache after the call: each row's new entries follow its cached ones."""
    at = node.builder.arange(node.input(6).cast(INT64).reshape(1).op("Max", slots))
    source = (at < cached).where(at, at - cached + slots)
    filled = (at < cached + length).unsqueeze(1, 3)
    indices = filled.where(source.unsqueeze(1, 3), 0).expand(1, joined.size(1), 1, joined.size(3))
    return filled.where(joined.op("GatherElements", indices, axis=2), 0)


def _unmasked(mask: Tensor, key_at: Tensor, batch: Size) -> Tensor:
    """Which keys count, for a mask of ends (and then starts), of keys, or of queries by keys."""
    if mask.rank == 1:
        bounds = mask.cast(INT64)
        ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, -batch)
        starts = bounds.shape.equals(2 * batch).where(starts, 0)
        return ((key_at >= starts.unsqueeze(1)) & (key_at < ends.unsqueeze(1))).unsqueeze(1, 2)
    if mask.rank not in (2, 3):
        raise UnsupportedError("has no gradient rule for a mask whose rank only a run would show")
    return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
