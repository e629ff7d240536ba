"""Operators that read an image between its pixels, as weighted sums of gathered pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxtrain.autodiff.registry import UnsupportedError, formula
from onnxtrain.autodiff.windows import Windows, by_channel, count, summable
from onnxtrain.graph.expression import INT64, Node, Size, Tensor, concat
from onnxtrain.graph.traits import Trait
from onnxtrain.graph.walk import MICROSOFT

_CUBIC = -0.75


class Taps(NamedTuple):
    """For each point, along a last axis: the pixels that it reads, and their weights."""

    indices: Tensor
    weights: Tensor


@formula("GridSample", f"{MICROSOFT}.GridSample", keep_kernel=True)
def grid_sample(node: Node) -> list[Tensor]:
    x, grid = node.inputs
    rank = x.rank or grid.rank
    if rank is None:
        raise UnsupportedError("needs an input whose rank is known")
    aligned = node.attribute("align_corners", 0)
    mode = node.attribute("mode", "linear").removeprefix("bi")
    points = grid.reshape(x.size(0), count(grid.span(1, -1)), rank - 2)
    axes = []
    for axis in range(2, rank):
        length = node.builder.sizes(x.size(axis))
        # The grid lists the last axis first.
        unit, size = points.slice(2, rank - 1 - axis, rank - axis) + 1, length.cast(grid.dtype)
        position = unit / 2 * (size - 1) if aligned else (unit * size - 1) / 2
        taps = {"nearest": _nearest, "linear": _linear, "cubic": _cubic}[mode](position)
        axes.append(_inside(taps, length, node.attribute("padding_mode", "zeros"), aligned))
    images = node.builder.arange(x.size(0)).unsqueeze(1, 2)
    y = _terms(x, images, axes).sum(-2, keepdims=False)
    return [y.transpose(0, 2, 1).reshape(x.span(0, 2), grid.span(1, -1))]


@formula("RoiAlign", keep_kernel=True, settings=[1])
def roi_align(node: Node) -> list[Tensor]:
    x, boxes, images = node.inputs
    builder = node.builder
    centred = node.attribute("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    boxes = boxes * node.attribute("spatial_scale", 1.0) - (0.5 if centred else 0)
    axes, used, samples = [], [], []
    for axis, name in enumerate(("output_height", "output_width")):
        # Positions are [box, bin row, bin column, sample row, sample column, tap].
        start, end = (_edge(boxes, index - axis).unsqueeze(2, 3, 4, 5) for index in (1, 3))
        bins, length = node.attribute(name, 1), builder.sizes(x.size(2 + axis))
        step = (end - start if centred else (end - start).op("Max", 1)) / bins
        ratio = node.attribute("sampling_ratio", 0)
        each = step.like(ratio) if ratio > 0 else step.op("Ceil")
        most = ratio if ratio > 0 else _largest(each)
        sample = _along(builder.arange(most), 3 + axis, 6).cast(x.dtype)
        offset = (sample + 0.5) / each.op("Max", 1)
        position = start + (_along(builder.arange(bins), 1 + axis, 6).cast(x.dtype) + offset) * step
        size = length.cast(x.dtype)
        near = (position >= -1) & (position <= size) & (sample < each)
        taps = _inside(_linear(position.op("Max", 0).op("Min", size - 1)), length, "border")
        axes.append(Taps(taps.indices, taps.weights * near.cast(x.dtype)))
        used.append(sample < each)
        samples.append(each.op("Max", 1))
    terms = _terms(x, images.unsqueeze(1, 2, 3, 4, 5), axes)
    if node.attribute("mode", "avg") == "avg":
        y = (terms.sum(3, 4, 5) / (samples[0] * samples[1]).unsqueeze(-1)).sum(
            3, 4, 5, keepdims=False
        )
    else:
        # The kernel takes the largest weighted pixel, rather than the largest interpolated value.
        terms = (used[0] & used[1]).unsqueeze(-1).where(terms, -3e38)
        y = terms.reduce("ReduceMax", 3, 4, 5, keepdims=False)
    return [y.transpose(0, 3, 1, 2)]


@formula("MaxRoiPool", keep_kernel=True, settings=[1])
def max_roi_pool(node: Node) -> list[Tensor]:
    x, boxes = node.inputs
    builder = node.builder
    scaled = boxes * node.attribute("spatial_scale", 1.0)
    corners = scaled.op("Sign") * (scaled.op("Abs") + 0.5).op("Floor")
    axes = []
    for axis, bins in enumerate(node.attribute("pooled_shape")):
        start, end = (_edge(corners, index - axis).unsqueeze(2, 3, 4, 5) for index in (2, 4))
        step, length = (end - start + 1).op("Max", 1) / bins, builder.sizes(x.size(2 + axis))
        which = _along(builder.arange(bins), 1 + axis, 6).cast(x.dtype)
        first = ((which * step).op("Floor") + start).op("Max", 0)
        stop = (((which + 1) * step).op("Ceil") + start).op("Min", length.cast(x.dtype))
        # A bin that is smaller than the largest repeats its last pixel. An empty one gives zero.
        offsets = _along(builder.arange(_largest(stop - first)), 3 + axis, 6).cast(x.dtype)
        pixels = (first + offsets).op("Min", stop - 1).cast(INT64)
        axes.append(_inside(Taps(pixels, (first < stop).cast(x.dtype)), length, "border"))
    images = _edge(boxes, 0).op("Floor").cast(INT64).unsqueeze(2, 3, 4, 5)
    y = _terms(x, images, axes).reduce("ReduceMax", 3, 4, 5, keepdims=False)
    return [y.transpose(0, 3, 1, 2)]


@formula("DeformConv", keep_kernel=True, traits=Trait.MATMUL | Trait.CONVOLUTION)
def deform_conv(node: Node) -> list[Tensor]:
    x, w, offsets = node.inputs[:3]
    if x.rank not in (4, None):
        raise UnsupportedError("has a gradient rule in two dimensions only")
    builder, bias, mask = node.builder, node.optional(3), node.optional(4)
    windows = Windows.of(node, [w.size(2), w.size(3)])
    group, parts = node.attribute("group", 1), node.attribute("offset_group", 1)
    batch, channels, extent = x.size(0), builder.sizes(x.size(1)), windows.extent(offsets)
    # Each part of the channels moves on its own, so it counts as an image of its own.
    x = x.reshape(batch * parts, channels // parts, windows.extent(x))
    moves = offsets.reshape(batch * parts, *windows.kernel, 2, extent).transpose(0, 1, 2, 4, 5, 3)
    axes = []
    for axis, size in enumerate(windows.kernel):
        starts = builder.arange(offsets.size(2 + axis)) * windows.strides[axis] - windows.pads[axis]
        within = builder.arange(size) * windows.dilations[axis]
        regular = (_along(within, 1 + axis, 6) + _along(starts, 3 + axis, 6)).cast(x.dtype)
        taps = _linear(regular + moves.slice(5, axis, axis + 1))
        axes.append(_inside(taps, builder.sizes(x.size(2 + axis)), "zeros"))
    images = _along(builder.arange(batch * parts), 0, 6)
    patches = _terms(x, images, axes).sum(-2, keepdims=False).transpose(0, 5, 1, 2, 3, 4)
    if mask:
        patches *= mask.reshape(batch * parts, 1, *windows.kernel, extent)
    depth = count(w.span(1, None))
    filters = w.reshape(group, builder.sizes(w.size(0)) // group, depth)
    y = filters @ patches.reshape(batch, group, depth, count(extent))
    return [y.reshape(batch, w.size(0), extent) + (bias.unsqueeze(1, 2) if bias else 0)]


def _nearest(position: Tensor) -> Taps:
    # The weight is written in terms of the position, whose gradient is then zero, not missing.
    return Taps(position.op("Round").cast(INT64), position * 0 + 1)


def _linear(position: Tensor) -> Taps:
    floor = position.op("Floor")
    t = position - floor
    return Taps(floor.cast(INT64) + position.builder.sizes(0, 1), concat([1 - t, t], -1))


def _cubic(position: Tensor) -> Taps:
    def inner(d: Tensor) -> Tensor:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def outer(d: Tensor) -> Tensor:
        return _CUBIC * (((d - 5) * d + 8) * d - 4)

    floor = position.op("Floor")
    t = position - floor
    weights = concat([outer(1 + t), inner(t), inner(1 - t), outer(2 - t)], -1)
    return Taps(floor.cast(INT64) + position.builder.sizes(-1, 0, 1, 2), weights)


def _inside(taps: Taps, length: Tensor, padding: str, aligned: int = 0) -> Taps:
    """The same taps, with those that fall outside the image moved into it."""
    indices, weights = taps
    if padding == "reflection":
        period = (2 * (length - aligned)).op("Max", 1)
        indices = indices.op("Mod", period)
        return Taps(indices.op("Min", period - indices - (1 - aligned)), weights)
    clamped = indices.op("Max", 0).op("Min", length - 1)
    if padding == "zeros":
        weights *= clamped.equals(indices).cast(weights.dtype)
    return Taps(clamped, weights)


def _terms(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """`[*points, taps, channels]`: weighted pixels, for every combination of the axes' taps."""
    indices, weights = images, None
    for axis, taps in enumerate(axes, 2):
        indices = _merged((indices * x.size(axis)).unsqueeze(-1) + taps.indices.unsqueeze(-2))
        weights = (
            _merged(weights.unsqueeze(-1) * taps.weights.unsqueeze(-2)) if weights else taps.weights
        )
    assert weights
    pixels = by_channel(summable(x)).transpose(0, 2, 1).rows(2)
    return pixels.op("Gather", indices).cast(x.dtype) * weights.unsqueeze(-1)


def _merged(x: Tensor) -> Tensor:
    return x.reshape(x.span(0, -2), x.size(-2) * x.size(-1))


def _along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return vector.unsqueeze(*(other for other in range(rank) if other != axis))


def _edge(boxes: Tensor, index: int) -> Tensor:
    return boxes.slice(1, index, index + 1)


def _largest(counts: Tensor) -> Size:
    """The largest of some whole numbers held as floats, and at least 1."""
    return counts.op("ReduceMax", keepdims=0).op("Max", 1).cast(INT64)
