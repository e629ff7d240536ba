"""Fused attention. The forward pass runs the kernel and keeps no probabilities.

Each operator is arranged around `Attend`, our own, whose two passes work in blocks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.driver import Reached
from onnxtrain.autodiff.registry import (
    Gradients,
    UnsupportedError,
    formula,
    function_body,
    gradient,
)
from onnxtrain.graph.body import Body, control
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import INT64, Node, Size, Tensor, concat, matmul
from onnxtrain.graph.traits import AFFINE, MATMUL, Trait, declare
from onnxtrain.graph.walk import INTERNAL, MICROSOFT, made_by, operator_of
from onnxtrain.ops import attention_blocks as blocks
from onnxtrain.ops.attention import ATTENTION, ATTENTION_GRADIENT, DY
from onnxtrain.ops.attention_blocks import Operands
from onnxtrain.ops.dense_attention import DENSE_ATTENTION, DENSE_ATTENTION_GRADIENT
from onnxtrain.ops.forms import for_gpu
from onnxtrain.versions import has_older_runtime

_GROUPED, _MULTI_HEAD = f"{MICROSOFT}.GroupQueryAttention", f"{MICROSOFT}.MultiHeadAttention"
_PROJECTING, _STANDARD = f"{MICROSOFT}.Attention", "Attention"

_ATTEND = f"{INTERNAL}.Attend"
_INPUTS = ("q", "k", "v", "last", "first", "mask", "bias", "sink")
"""One more may follow: the output as a kernel gave it, which saves computing it again."""

Arranged = tuple[Operands, Sequence[Tensor]]
"""What an operator attends over, and its outputs after the first."""

_ATTENDS = MATMUL | Trait.ATTENTION
declare(_PROJECTING, roles=AFFINE)
declare(ATTENTION_GRADIENT, traits=Trait.FUSED_GRADIENT)


@formula(_ATTEND, keep_kernel=True, traits=_ATTENDS)
def attend(node: Node) -> list[Tensor]:
    a = _operands(node)
    return [_join_heads(_output(a), a)]


@gradient(_ATTEND)
def attend_gradient(node: Reached, dy: Tensor) -> Gradients:
    a, y = _operands(node), node.optional(len(_INPUTS)) or node.output
    expected = (dy * y).reshape(*_by_head(a)).sum(3).transpose(0, 2, 1, 3)
    dy = dy.reshape(*_by_head(a)).transpose(0, 2, 1, 3)
    if a.first and a.last:
        dy *= (a.first <= a.last).cast(dy.dtype)
    inputs = dict(zip(_INPUTS, node.source.inputs, strict=False))
    wanted = [name for name, value in inputs.items() if value in node.wanted]
    partials = blocks.gradients(replace(a, dy=dy, expected=expected), wanted)
    for name, broadcast in (("bias", a.bias), ("sink", a.sink)):
        if broadcast and name in partials:
            partials[name] = sum_to(partials[name], broadcast)
    return list(map(partials.get, _INPUTS))


@gradient(ATTENTION, settings=[5, 6, 7], traits=_ATTENDS)
def causal_attention(node: Node, dy: Tensor) -> Gradients:
    inputs = [*map(node.optional, range(DY)), dy]
    count = 3 if node.optional(1) else 1
    return node.builder.emit(ATTENTION_GRADIENT, inputs, count, **node.attributes)


@gradient(DENSE_ATTENTION, traits=_ATTENDS)
def dense_attention(node: Node, dy: Tensor) -> Gradients:
    inputs = [*map(node.optional, range(4)), dy]
    return node.builder.emit(DENSE_ATTENTION_GRADIENT, inputs, 3, **node.attributes)


@formula(_GROUPED, keep_kernel=True, settings=[7, 8, 12, 13], traits=_ATTENDS)
@formula(_MULTI_HEAD, _PROJECTING, keep_kernel=True, traits=_ATTENDS)
def fused_attention(node: Node) -> list[Tensor]:
    a, caches = _ARRANGEMENTS[operator_of(node.source)](node)
    y = _join_heads(node.output, a) if _keeps_heads_apart(node) else node.output
    inputs = [*(getattr(a, name) for name in _INPUTS), y]
    settings = {name: getattr(a, name) for name in ("scale", "softcap", "masked", "empties")}
    (y,) = node.builder.emit(_ATTEND, inputs, **settings)
    if _keeps_heads_apart(node):
        y = y.reshape(*_by_head(a)).transpose(0, 2, 1, 3)
    return [y, *caches]


def spelled_out(node: Node) -> Sequence[Tensor | None]:
    """An encoder's attention in plain operators, with all its scores at once."""
    operator = operator_of(node.source)
    if operator not in (_MULTI_HEAD, _PROJECTING):
        return function_body(node)
    a, caches = _ARRANGEMENTS[operator](node)
    scores = matmul(a.q, a.k, flip_b=True, scale=a.scale) + (blocks.offsets_of(a) or 0)
    return [_join_heads(scores.op("Softmax", axis=-1) @ a.v, a), *caches]


def is_plain_standard(node: Node) -> bool:
    """Whether this form of the standard `Attention` can be worked in blocks."""
    windowed = any(node.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    ranked = all(x.rank is not None for x in map(node.optional, (0, 3)) if x)
    returns_scores = any(value.name for value in node.source.outputs[3:])
    return ranked and not (windowed or returns_scores or node.optional(6))


def bounded_forward(node: ir.Node) -> Rewrite | None:
    """What to run in place of a kernel that would hold all its scores at once."""
    if operator_of(node) not in _ARRANGEMENTS:
        return None
    # CUDA has some of these kernels only in half precision. Older ones differ where all is masked.
    if for_gpu() or has_older_runtime():
        return _always_in_blocks
    return None if _kernel_works_in_blocks(node) else _blocks_if_long


def _kernel_works_in_blocks(node: ir.Node) -> bool:
    given = {index for index, value in enumerate(node.inputs) if value is not None}
    outputs, setting = len(list(made_by([node]))), node.attributes.get_int
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    if operator_of(node) == _GROUPED:
        plain = not node.attributes.get_float("softcap") and setting("smooth_softmax") != 1
        return plain and setting("causal", 1) == 1 and 11 not in given and outputs == 3
    plain = given == {0, 1, 2} and outputs == 1 and not setting("unidirectional")
    return plain and operator_of(node) == _MULTI_HEAD


def _always_in_blocks(node: Node) -> list[Tensor]:
    return _in_blocks(node)[1]


def _in_blocks(node: Node) -> tuple[Operands, list[Tensor]]:
    a, caches = _ARRANGEMENTS[operator_of(node.source)](node)
    y = _output(a) if _keeps_heads_apart(node) else _join_heads(_output(a), a)
    if any(value.name for value in node.source.outputs[1 + len(caches) :]):
        raise UnsupportedError("returns its scores")
    return a, [y, *caches]


def _blocks_if_long(node: Node) -> list[Tensor | None]:
    source, operator = node.source, operator_of(node.source)
    long, short = Body(node.builder.opset), Body(node.builder.opset)
    a, results = _in_blocks(Node(long, source))
    count = 1 + max(index for index, value in enumerate(source.outputs) if value.name)
    inputs = [None if value is None else short.read(value) for value in source.inputs]
    kernel = short.emit(operator, inputs, count, **node.attributes)
    used = [
        index
        for index, value in enumerate(source.outputs)
        if index == 0 or value.uses() or value.is_graph_output()
    ]
    branches = {
        "then_branch": long.finish([], [results[index] for index in used]),
        "else_branch": short.finish([], [kernel[index] for index in used]),
    }
    is_long = blocks.at_run_time(_count_scores(node) > blocks.KERNEL_SCORES, node.input(0))
    chosen = control(node.builder, "If", [is_long], **branches)
    blocks.mark(chosen[0], a)
    return list(map(dict(zip(used, chosen, strict=True)).get, range(count)))


def _count_scores(node: Node) -> Tensor:
    """Leaves out a cache, with which the scores grow only linearly."""
    x = node.input(0)
    heads = node.attribute("num_heads") or node.attribute("q_num_heads")
    queries = [x.span(0, 3)] if _keeps_heads_apart(node) else [x.span(0, 2), heads]
    keys = node.input(1) if operator_of(node.source) in (_MULTI_HEAD, _STANDARD) else x
    return node.builder.sizes(*queries, keys.size(-2)).op("ReduceProd")


def _operands(node: Node) -> Operands:
    q, k, v = map(node.input, range(3))
    last, first, mask, bias, sink = map(node.optional, range(3, len(_INPUTS)))
    return Operands(q, k, v, last, first, mask, bias, sink, **node.attributes)


def _output(a: Operands) -> Tensor:
    y = blocks.output(a)
    if a.first and a.last:  # Padding whose window holds no real key attends to nothing.
        y *= (a.first <= a.last).cast(y.dtype)
    return y


def _by_head(a: Operands) -> tuple[Size, ...]:
    return a.q.size(0), a.q.size(2), a.q.size(1), a.v.size(3)


def _join_heads(y: Tensor, a: Operands) -> Tensor:
    rows, length, heads, width = _by_head(a)
    return y.transpose(0, 2, 1, 3).reshape(rows, length, heads * width)


def _keeps_heads_apart(node: Node) -> bool:
    return operator_of(node.source) == _STANDARD and node.input(0).rank == 4


def _grouped(node: Node) -> Arranged:
    if any(map(node.optional, range(12, len(node.source.inputs)))):
        raise UnsupportedError("has no gradient rule for a quantized cache or query_seqlens")
    builder = node.builder
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    q, k, v = _separate_heads(node, heads, shared)
    batch, length = q.size(0), q.size(2)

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

    if past := node.optional(3):
        k, v = concat([past, k], 2), concat([node.input(4), v], 2)
        k, v = (_present(node, x, past.size(2), cached, length) for x in (k, v))
    else:
        query_at, total = query_at - cached, total - cached
    caches = [k, v]
    if bias := node.optional(10):  # A cache may have spare slots, and a bias spare columns.
        k, v = (x.slice(2, 0, bias.size(3)) for x in caches)
        bias = bias.slice(3, 0, k.size(2))

    softcap, sink = node.attribute("softcap", 0.0), _sink(node)
    real_at = query_at.op("Min", total - 1)
    last = real_at if node.attribute("causal", 1) else total - 1
    first = None
    if (window := node.attribute("local_window_size", -1)) > 0:
        # These take another kernel, in which padding sees what the last real token sees.
        first = ((real_at if softcap or sink else query_at) - (window - 1)).unsqueeze(1, 3)
    a = Operands(q, k, v, last.unsqueeze(1, 3), first, bias=bias, sink=sink, softcap=softcap)
    return _scaled(node, a), caches


def _multi_head(node: Node) -> Arranged:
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
    return _masked(node, Operands(q, k, v), node.optional(4), past.size(2) if past else 0), [k, v]


def _projecting(node: Node) -> Arranged:
    if node.attribute("do_rotary") or node.attribute("past_present_share_buffer"):
        raise UnsupportedError("has no gradient rule for do_rotary or a shared cache buffer")
    x, weight, heads = node.input(0), node.input(1), node.attribute("num_heads")
    widths = node.attribute("qkv_hidden_sizes") or [weight.size(1) // 3] * 3
    projected = x @ weight + (node.optional(2) or 0)
    q, k, v = (_split_heads(part, heads) for part in projected.split(widths, 2))
    if past := node.optional(4):
        cached = [past.op("Gather", node.builder.constant(index, INT64)) for index in (0, 1)]
        k, v = concat([cached[0], k], 2), concat([cached[1], v], 2)
    a = _masked(node, Operands(q, k, v), node.optional(3), past.size(3) if past else 0)
    return a, [concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if node.outputs[1:] else []


def _standard(node: Node) -> Arranged:
    if not is_plain_standard(node):
        raise UnsupportedError("is not worked in blocks in this form")
    q, k, v = map(node.input, range(3))
    if q.rank == 3:
        q = _split_heads(q, node.attribute("q_num_heads"))
        k, v = (_split_heads(x, node.attribute("kv_num_heads")) for x in (k, v))
    if past := node.optional(4):
        k, v = concat([past, k], 2), concat([node.input(5), v], 2)
    a = Operands(q, k, v, softcap=node.attribute("softcap", 0.0))
    if node.attribute("is_causal"):
        a = _causal(a, past.size(2) if past else 0)
    if mask := node.optional(3):
        if missing := 4 - (mask.rank or 0):
            mask = mask.unsqueeze(*range(missing))
        if node.builder.opset >= 24:  # The keys beyond a short mask are hidden.
            a = a.map(lambda x: x.slice(2, 0, mask.size(3)), "k", "v")
        a = replace(a, mask=mask) if mask.dtype == ir.DataType.BOOL else replace(a, bias=mask)
        a = replace(a, empties=True)
    return _scaled(node, a), [k, v]


_ARRANGEMENTS: dict[str, Callable[[Node], Arranged]] = {
    _GROUPED: _grouped,
    _MULTI_HEAD: _multi_head,
    _PROJECTING: _projecting,
    _STANDARD: _standard,
}


def _masked(node: Node, a: Operands, mask: Tensor | None, cached: Size) -> Operands:
    """What `MultiHeadAttention` and `Attention` share, which includes their input 5: a bias."""
    if mask:
        mask = _unmasked(mask, node.builder.arange(a.k.size(2)), a.q.size(0))
        a = replace(a, mask=mask, masked=node.attribute("mask_filter_value", -1e4))
    if node.attribute("unidirectional"):
        a = _causal(a, cached)
    return _scaled(node, replace(a, bias=node.optional(5)))


def _causal(a: Operands, cached: Size) -> Operands:
    return replace(a, last=(a.q.builder.arange(a.q.size(2)) + cached).unsqueeze(0, 1, 3))


def _scaled(node: Node, a: Operands) -> Operands:
    width = a.q.size(3)
    if scale := node.attribute("scale"):
        return replace(a, scale=scale)
    if isinstance(width, Tensor):
        return replace(a, q=a.q / width.cast(a.q.dtype).op("Sqrt"))
    return replace(a, scale=1 / math.sqrt(width))


def _sink(node: Node) -> Tensor | None:
    if sink := node.optional(11):
        return sink.reshape(1, -1, 1, 1)
    return node.input(0).like(0) if node.attribute("smooth_softmax") == 1 else None


def _separate_heads(node: Node, heads: int, shared: int) -> list[Tensor]:
    if node.optional(1):
        counts = (heads, shared, shared)
        return [_split_heads(node.input(index), count) for index, count in enumerate(counts)]
    return _split_heads(node.input(0), heads + 2 * shared).split([heads, shared, shared], 1)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.reshape(x.size(0), x.size(1), heads, x.size(2) // heads).transpose(0, 2, 1, 3)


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
    return mask.unsqueeze(*range(1, 5 - mask.rank))
