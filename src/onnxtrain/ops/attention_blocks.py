"""Attention and its gradients, a block of scores at a time, so that memory is linear in length.

A block is some whole rows, or some queries of one row. Nothing loops when one block is enough.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.body import Body, control, empty_sequence
from onnxtrain.graph.dims import Dims
from onnxtrain.graph.expression import Size, Tensor, matmul
from onnxtrain.ops.forms import for_gpu

BLOCK_SCORES = 1 << 20
"""Few enough to stay in the cache."""

GPU_BLOCK_SCORES = 1 << 25
"""So many that only very long rows loop."""

FEWEST_QUERIES = 64
"""Every block passes over the keys and their gradients, which a thinner one would not repay."""

CAUSAL_QUERIES = 128
"""A causal block has no more, since it then skips the keys that come after it."""

KERNEL_SCORES = 1 << 22
"""The most that a forward kernel which holds all its scores is given."""

_ROWS, _QUERIES, _KEYS = 0, 2, 3
_BY_QUERY = ("q", "dy", "expected", "first", "last", "mask", "bias")
_HIDDEN = float(np.finfo(np.float32).min) / 2
_SIZES = "attention_sizes"

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Operands:
    """Each tensor is `[rows, heads, tokens, ...]`. Those after `v` may broadcast."""

    q: Tensor
    k: Tensor
    v: Tensor
    last: Tensor | None = None
    """The index of the last key that each query sees."""
    first: Tensor | None = None
    """The index of the first. It needs `last`."""
    mask: Tensor | None = None
    """A score gets `masked` added unless this is positive."""
    bias: Tensor | None = None
    sink: Tensor | None = None
    """A logit that only adds to the softmax's denominator."""
    dy: Tensor | None = None
    expected: Tensor | None = None
    """`sum(dy * y)` for each query: the mean of its probabilities' gradients, weighted by them."""
    scale: float = 1.0
    softcap: float = 0.0
    masked: float = -math.inf
    empties: bool = False
    """Whether a query whose scores are all minus infinity gives zeros."""

    def map(self, change: Callable[[Tensor], Tensor], *names: str) -> "Operands":
        """Change the named tensors, or else all."""
        changed: dict[str, Any] = {
            name: change(each)
            for name, each in vars(self).items()
            if isinstance(each, Tensor) and name in (names or vars(self))
        }
        return replace(self, **changed)


def output(operands: Operands) -> Tensor:
    return _in_blocks(operands, ["y"])["y"]


def gradients(operands: Operands, names: Collection[str]) -> Results:
    """The gradients of the named operands. Those of `bias` and `sink` are still to be summed."""
    return _in_blocks(operands, names)


def at_run_time(condition: Tensor, data: Tensor) -> Tensor:
    """The same condition, made to depend on `data`.

    The runtime's optimizer inlines an `If` that it can decide, and loses values that nested
    bodies read. A GPU's graphs never meet the optimizer.
    """
    # CUDA refuses to sum an empty axis away.
    return condition if for_gpu() else condition & data.slice(0, 0, 0).op("ReduceSum").equals(0)


def mark(result: Tensor, operands: Operands) -> None:
    """Note the sizes on the node that makes `result`, for `sizes_of`."""
    node = result.value.producer()
    assert node is not None
    node.meta[_SIZES] = operands.q.dims, operands.k.dims, _block_scores()


def sizes_of(node: ir.Node) -> tuple[Dims | None, Dims | None, int] | None:
    """For a node that works in blocks: the dimensions of queries and keys, and a block's size."""
    sizes: tuple[Dims | None, Dims | None, int] | None = node.meta.get(_SIZES)
    return sizes


def working_bytes(
    rows: float,
    length: int,
    heads: int,
    key_heads: int,
    width: int,
    block_scores: int = BLOCK_SCORES,
) -> float:
    """The most that either pass of self-attention holds beyond its inputs and outputs.

    The gradient of a bias is not counted.
    """
    scores = rows * heads * length * length
    block = min(scores, max(block_scores, heads * FEWEST_QUERIES * length))
    tokens = rows * length * width * (5 * heads + 10 * key_heads)
    return 4 * (max(10 * block, 2 * min(scores, KERNEL_SCORES)) + tokens)


def _block_scores() -> int:
    return GPU_BLOCK_SCORES if for_gpu() else BLOCK_SCORES


def _in_blocks(operands: Operands, names: Collection[str]) -> Results:
    dtype = operands.q.dtype
    wide = ir.DataType.FLOAT if dtype.itemsize < 4 else dtype
    a = operands.map(lambda x: x.cast(wide), "q", "k", "v", "bias", "sink", "dy", "expected")

    def queries(a: Operands) -> Tensor:
        length = a.q.builder.sizes(a.q.size(2))
        return length.op("Min", CAUSAL_QUERIES) if a.last and not for_gpu() else length

    def most_queries(a: Operands) -> Tensor:
        return _fitting(a.q, a.k.size(2)).op("Min", queries(a)).op("Max", FEWEST_QUERIES)

    def most_rows(a: Operands) -> Tensor:
        return _fitting(a.q, queries(a) * a.k.size(2)).op("Max", 1)

    def rows(a: Operands) -> Results:
        return _along(
            _QUERIES,
            a,
            most_queries,
            whole=lambda whole: _block(whole, names),
            part=lambda part: _block_of_visible_keys(part, names),
        )

    results = _along(_ROWS, a, most_rows, whole=rows, part=rows)
    mark(next(iter(results.values())), a)
    return {name: result.cast(dtype) for name, result in results.items()}


def _fitting(q: Tensor, scores_per_head: Size) -> Tensor:
    return _block_scores() / (q.builder.sizes(scores_per_head) * q.size(1)).op("Max", 1)


def _along(
    axis: int,
    a: Operands,
    most: Callable[[Operands], Tensor],
    whole: Callable[[Operands], Results],
    part: Callable[[Operands], Results],
) -> Results:
    """`whole` if the axis is at most that long, or else `part` over even slices of it."""
    builder = a.q.builder
    once, many, body = (Body(builder.opset) for _ in range(3))
    results = whole(a.map(once.read))

    def slices(a: Operands) -> tuple[Tensor, Tensor]:
        """Their count and size. Each body finds its own, since an outer size counts as data."""
        total = a.q.builder.sizes(a.q.size(axis))
        count = ((total + most(a) - 1) // most(a)).op("Max", 1)
        return count, (total + count - 1) // count

    count, size = slices(a.map(many.read))[0], slices(a.map(body.read))[1]
    step, going = body.loop_inputs()
    start = size * step
    sliced = _BY_QUERY if axis == _QUERIES else (*_BY_QUERY, "k", "v")
    partials = part(a.map(body.read).map(lambda x: _slice(x, axis, start, start + size), *sliced))
    initials, befores, afters = [], [], []
    summed = {"k": a.k, "v": a.v} if axis == _QUERIES else {}
    for name, partial in partials.items():
        type_ = ir.TensorType(partial.dtype)
        if name in summed:
            initials.append(many.read(summed[name]).zeros_like())
            befores.append(body.parameter(type_))
            afters.append(befores[-1] + partial)
        else:  # A loop's own stacking would need the last slice to be as long as the others.
            initials.append(empty_sequence(many, partial.dtype))
            befores.append(body.parameter(ir.SequenceType(type_)))
            afters.append(befores[-1].op("SequenceInsert", partial))
    graph = body.finish([step, going, *befores], [going, *afters])
    inputs = [count.reshape(), many.constant(True), *initials]
    ends = zip(partials, control(many, "Loop", inputs, body=graph), strict=True)
    joined = [x if name in summed else x.op("ConcatFromSequence", axis=axis) for name, x in ends]

    branches = {
        "then_branch": once.finish([], list(results.values())),
        "else_branch": many.finish([], joined),
    }
    fits = builder.sizes(a.q.size(axis)) <= most(a)
    chosen = control(builder, "If", [at_run_time(fits, a.dy or a.v)], **branches)
    return dict(zip(results, chosen, strict=True))


def _slice(x: Tensor, axis: int, start: Tensor, end: Tensor) -> Tensor:
    """An axis of one element broadcasts, so it is in every slice."""
    size = x.size(axis)
    if isinstance(size, int):
        return x if size == 1 else x.slice(axis, start, end)
    return x.slice(axis, start.op("Min", size - 1), end)


def _block_of_visible_keys(a: Operands, names: Collection[str]) -> Results:
    if a.last is None or for_gpu():
        return _block(a, names)
    builder, keys = a.q.builder, a.k.size(2)
    end = (a.last.op("ReduceMax").reshape(1) + 1).op("Max", 1).op("Min", keys)
    start = builder.sizes(0)
    if a.first:
        start = a.first.op("ReduceMin").reshape(1).op("Min", end - 1).op("Max", 0)
    seen = (
        a.map(lambda x: x.slice(2, start, end), "k", "v")
        .map(lambda x: _slice(x, _KEYS, start, end), "mask", "bias")
        .map(lambda x: x - start, "first", "last")
    )
    results = _block(seen, names)
    for name, axis in (("k", 2), ("v", 2), ("bias", _KEYS)):
        if name in results:
            margins = builder.sizes(start, keys - end)
            results[name] = results[name].op("Pad", margins, None, builder.sizes(axis))
    return results


def _block(a: Operands, names: Collection[str]) -> Results:
    # The queries that share a key head are rows of one matmul, so keys are never repeated.
    rows, heads, length, shared = a.q.size(0), a.q.size(1), a.q.size(2), a.k.size(1)
    together = a.q.builder.sizes(heads) // shared * length

    def folded(x: Tensor) -> Tensor:
        return x.reshape(rows, shared, together, x.size(3))

    def unfolded(x: Tensor) -> Tensor:
        return x.reshape(rows, heads, length, x.size(3))

    q = folded(a.q)
    scores = matmul(q, a.k, flip_b=True, scale=a.scale / (a.softcap or 1))
    if a.softcap:
        capped = scores.op("Tanh")
        scores = capped * a.softcap
    scores = unfolded(scores)
    kept: Tensor | float = 1
    if offsets := offsets_of(a):
        if a.empties:
            sees = offsets.reduce("ReduceMax", -1) > -math.inf
            offsets, kept = sees.where(offsets, 0), sees.cast(q.dtype)
        scores += offsets
    p = scores.op("Softmax", axis=-1)
    if a.sink:  # What the sink leaves to the keys scales a whole query, so `p` can do without it.
        odds = (a.sink - scores.reduce("ReduceMax", 3)).op("Exp") * p.reduce("ReduceMax", 3)
        kept /= 1 + odds
    p = folded(p)
    if a.dy is None or a.expected is None:
        return {"y": unfolded(p @ a.v) * kept}

    dy = folded(a.dy * kept)
    d_scores = p * (matmul(dy, a.v, flip_b=True) - folded(a.expected * kept))
    d_uncapped = d_scores * (1 - capped * capped) if a.softcap else d_scores
    results = {
        "v": matmul(p, dy, flip_a=True),
        "q": unfolded(matmul(d_uncapped, a.k, scale=a.scale)),
        "k": matmul(d_uncapped, q, flip_a=True, scale=a.scale),
        "bias": unfolded(d_scores),
        "sink": a.expected * (kept - 1),
    }
    return {name: result for name, result in results.items() if name in names}


def offsets_of(a: Operands) -> Tensor | None:
    """All that is added to the scores, summed while it is smaller than they are."""
    terms = []
    if a.last:
        key_at = a.q.builder.arange(a.k.size(2))
        hidden = (key_at > a.last) | (key_at < a.first) if a.first else key_at > a.last
        exact = hidden.where(a.q.like(-math.inf), 0)
        terms.append(exact if a.empties else hidden.cast(a.q.dtype) * _HIDDEN)
    if a.mask:
        seen = a.mask if a.mask.dtype == ir.DataType.BOOL else a.mask > 0
        terms.append(seen.where(a.q.like(0), a.masked))
    if a.bias:
        terms.append(a.bias)
    return sum(terms[1:], terms[0]) if terms else None
