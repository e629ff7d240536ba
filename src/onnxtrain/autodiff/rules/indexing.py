"""Operators that pick elements.

Sums use `ScatterElements`: `ScatterND` loses repeated updates when it runs on several threads.
"""

from collections.abc import Callable

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import INT64, Node, Tensor, concat
from onnxtrain.graph.traits import MOVE, Trait


def scatter_add(like: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """The gradient of `Gather(like, indices, axis)`."""
    builder = like.builder
    before, after = like.span(None, axis), like.span(axis + 1 or None, None if axis != -1 else 0)
    before, after = (sizes.reduce("ReduceProd", 0) for sizes in (before, after))
    picked = builder.sizes(before, indices.op("Size").unsqueeze(0), after)
    zeros = builder.full(builder.sizes(before, like.size(axis), after), 0, updates.dtype)
    places = indices.cast(INT64).rows(0).unsqueeze(-1).expand(picked)
    return zeros.scatter(places, updates.reshape(picked), axis=1).reshape(like.shape)


def numbered(x: Tensor) -> Tensor:
    """Each element's place in memory, in the shape of `x`."""
    return x.builder.arange(x.shape.reduce("ReduceProd", 0)).reshape(x.shape)


def moved_back(x: Tensor, dy: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient of any `move` that only copies elements: it is run on their numbers."""
    sources = move(numbered(x))
    zeros = x.builder.full(x.shape.reduce("ReduceProd", 0), 0, dy.dtype).unsqueeze(0)
    return zeros.scatter(sources.rows(0), dy.rows(0), axis=1).reshape(x.shape)


@gradient("Gather", traits=Trait.TOLERANT, roles=("weight",))
def gather(node: Node, dy: Tensor) -> Gradients:
    data, indices = node.inputs
    dense = scatter_add(data, indices, dy, node.attribute("axis", 0))
    if node.attribute("axis", 0) == 0:
        # For a weight, a stage returns these instead of a table that is nearly all zeros.
        dense.value.meta["rows"] = indices.value, dy.value
    return dense


@gradient("GatherElements", traits=Trait.TOLERANT | Trait.ALONG_AXIS)
def gather_elements(node: Node, dy: Tensor) -> Gradients:
    data, indices = node.inputs
    return data.zeros_like().scatter(indices, dy, node.attribute("axis", 0))


@gradient("GatherND", "Compress", traits=Trait.TOLERANT)
def select(node: Node, dy: Tensor) -> Gradients:
    x, choice = node.inputs
    operator = node.source.op_type
    return moved_back(x, dy, lambda numbers: numbers.op(operator, choice, **node.attributes))


@gradient("TopK", traits=Trait.ALONG_AXIS)
def top_k(node: Node, dy: Tensor) -> Gradients:
    indices, axis = node.outputs[1], node.attribute("axis", -1)
    return node.input(0).zeros_like().op("ScatterElements", indices, dy, axis=axis)


@gradient("Unique")
def unique(node: Node, dy: Tensor) -> Gradients:
    """Of equal elements, the first gets the gradient."""
    x, axis = node.input(0), node.attribute("axis")
    _, firsts = node.builder.emit("Unique", [x], 2, **node.attributes)
    if axis is None:
        return moved_back(x, dy, lambda numbers: numbers.flat().op("Gather", firsts))
    return scatter_add(x, firsts, dy, axis)


@gradient("OneHot", settings=[0, 1, 2])
def one_hot(node: Node, dy: Tensor) -> Gradients:
    indices, depth, values = node.inputs
    hot = indices.op("OneHot", depth, node.builder.constant([0, 1], dy.dtype), **node.attributes)
    off, on = ((dy * mask).total().unsqueeze(0) for mask in (1 - hot, hot))
    return indices.zeros_like(), depth.zeros_like(), concat([off, on], 0).reshape_like(values)


@gradient("Slice", traits=MOVE)
def slice_(node: Node, dy: Tensor) -> Gradients:
    x, starts, ends = node.inputs[:3]
    builder = node.builder
    axes, steps = node.optional(3), node.optional(4)
    if axes is None and starts.dims is not None and isinstance(starts.dims[0], int):
        axes = builder.constant(range(starts.dims[0]), starts.dtype)
    if axes and axes.known is not None and (steps is None or _all_ones(steps)):
        axes = builder.constant(axes.known, INT64)
        first, length = starts.cast(INT64), x.shape.op("Gather", axes)
        before = (first < 0).where(first + length, first).op("Max", 0).op("Min", length)
        after = length - before - node.output.shape.op("Gather", axes)
        return dy.op("Pad", builder.sizes(before, after), None, axes)
    return moved_back(x, dy, lambda numbers: numbers.op("Slice", starts, ends, axes, steps))


@gradient("Pad", settings=[2], traits=Trait.TOLERANT)
def pad(node: Node, dy: Tensor) -> Gradients:
    x, pads = node.inputs[:2]
    fill, axes = node.optional(2), node.optional(3)
    mode = node.attribute("mode", "constant")
    if mode != "constant":
        dx = moved_back(x, dy, lambda numbers: numbers.op("Pad", pads, None, axes, mode=mode))
        return dx, None, fill and fill.zeros_like()
    border = x.zeros_like().op("Pad", pads, 1, axes)
    dfill = fill and (dy * border).total().reshape_like(fill)
    return dy.op("Pad", -pads, None, axes), None, dfill


def _all_ones(steps: Tensor) -> bool:
    return steps.known is not None and bool((steps.known == 1).all())
