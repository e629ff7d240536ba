"""Resizing. It is linear and separable, so the kernel itself can show its weights on each axis."""

import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, gradient
from onnxtrain.autodiff.rules.indexing import moved_back
from onnxtrain.autodiff.windows import count
from onnxtrain.graph.expression import INT64, Node, Tensor, concat, matmul

FLOAT = ir.DataType.FLOAT


@gradient("Resize", settings=[1, 2])
def resize(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    if node.attribute("mode", "nearest") == "nearest" and not _crops(node):
        return moved_back(x, dy, lambda numbers: _again(node, numbers))
    if _policy(node) != "stretch" and min(node.attribute("axes") or [0]) < 0:
        # The runtime leaves such axes as they are, against the specification.
        raise UnsupportedError("has no gradient rule for negative axes with a kept aspect ratio")
    axes, dx = _axes(node), dy
    for place, axis in enumerate(axes):
        if _leaves_alone(node, place, axis):
            continue
        weights = _weights(node, dy, axes, place)
        if axis == _rank(node) - 1:
            dx = matmul(dx.rows(), weights, flip_b=True).reshape(dx.span(0, axis), x.size(axis))
        else:
            before, after = dx.span(0, axis), dx.span(axis + 1, None)
            stack = dx.reshape(count(before), dx.size(axis), count(after))
            dx = (weights @ stack).reshape(before, x.size(axis), after)
    return dx


def _again(node: Node, numbers: Tensor) -> Tensor:
    attributes = {name: node.attribute(name) for name in node.source.attributes}
    others = map(node.optional, (1, 2, 3))
    return numbers.cast(ir.DataType.INT32).op("Resize", *others, **attributes).cast(INT64)


def _crops(node: Node) -> bool:
    return bool(node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize")


def _policy(node: Node) -> str:
    """Without sizes, the policy does not apply."""
    return str(node.attribute("keep_aspect_ratio_policy", "stretch")) if _sizes(node) else "stretch"


def _sizes(node: Node) -> Tensor | None:
    sizes = node.optional(3)
    return sizes if sizes and sizes.dims != (0,) else None


def _rank(node: Node) -> int:
    rank = node.input(0).rank
    dims = (_sizes(node) or node.input(2)).dims
    if rank is None and not node.attribute("axes") and dims and isinstance(dims[0], int):
        return dims[0]
    if rank is None:
        raise UnsupportedError("needs an input whose rank is known")
    return rank


def _axes(node: Node) -> list[int]:
    rank = _rank(node)
    return [axis % rank for axis in node.attribute("axes") or range(rank)]


def _leaves_alone(node: Node, place: int, axis: int) -> bool:
    """Whether the graph proves that an axis is not resized."""
    if _policy(node) != "stretch" or _crops(node):
        return False
    if sizes := _sizes(node):
        before, after = node.input(0).dims, node.builder.full(sizes, 0, FLOAT).dims
        return before is not None and after is not None and before[axis] == after[place]
    scales = node.input(2).known
    return scales is not None and bool(scales[place] == 1)


def _weights(node: Node, dy: Tensor, axes: list[int], place: int) -> Tensor:
    """`[inputs, outputs]` along one axis: an identity matrix, resized as that axis is.

    The matrix has a last axis that stands for all the others, since they matter in two ways. One
    of them may choose the scale, and the kernel only copies when no length changes.
    """
    builder, x, axis = node.builder, node.input(0), axes[place]
    sizes, policy = _sizes(node), _policy(node)
    width = builder.sizes(1)
    target = 2 - x.shape.equals(dy.shape).cast(INT64).reduce("ReduceMin", 0)
    if sizes and policy != "stretch":
        lengths = builder.sizes(*map(x.size, axes))
        ratios = sizes.cast(FLOAT) / lengths.cast(FLOAT)
        deciding = ratios.op("ArgMin" if policy == "not_larger" else "ArgMax")
        width, target = lengths.op("Gather", deciding), sizes.op("Gather", deciding)
    given = sizes or node.input(2)
    amounts = concat([given.slice(0, place, place + 1), target.cast(given.dtype)], 0)
    region = None
    if _crops(node):
        roi = node.input(1)
        start, end = (roi.slice(0, index, index + 1) for index in (place, place + len(axes)))
        region = concat([start, builder.constant([0], roi.dtype)], 0)
        region = concat([region, end, builder.constant([1], roi.dtype)], 0)
    length = x.size(axis)
    identity = builder.full(builder.sizes(length, length), 0, dy.dtype).op("EyeLike")
    attributes = {name: node.attribute(name) for name in node.source.attributes}
    attributes |= {"axes": [2, 3], "extrapolation_value": 0.0, "keep_aspect_ratio_policy": policy}
    probe = identity.unsqueeze(0, 3).expand(1, 1, 1, width)
    settings = (None, amounts) if sizes else (amounts, None)
    resized = probe.op("Resize", region, *settings, **attributes)
    return resized.slice(3, 0, 1).reshape(length, dy.size(axis))
