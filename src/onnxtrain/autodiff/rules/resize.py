"""Resizing. It is linear and separable, so the kernel itself can show its weights on each axis."""

from typing import Any

import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, gradient
from onnxtrain.autodiff.rules.indexing import moved_back
from onnxtrain.autodiff.windows import count
from onnxtrain.graph.expression import INT64, Node, Size, Tensor, concat, matmul
from onnxtrain.graph.traits import Trait

FLOAT = ir.DataType.FLOAT
_MOST_AXES = 5
"""The runtime interpolates no tensor that has more."""


@gradient("Resize", settings=[1, 2], traits=Trait.TOLERANT)
def resize(node: Node, dy: Tensor) -> Gradients:
    x, resizing = node.input(0), _Resizing(node)
    if node.attribute("mode", "nearest") == "nearest" and not resizing.roi:
        return moved_back(x, dy, resizing.again)
    unchanged = x.shape.equals(dy.shape).cast(INT64).reduce("ReduceMin", 0)
    dx = dy.reshape(resizing.widened(dy.shape, 1)) if resizing.rank is None else dy
    for place, axis in enumerate(resizing.axes):
        if resizing.leaves_alone(place):
            continue
        length, stretched = resizing.length(place), dx.size(axis)
        weights = resizing.weights(place, unchanged).reshape(length, stretched)
        before = dx.span(0, axis)
        if axis == (resizing.rank or _MOST_AXES) - 1:
            dx = matmul(dx.rows(), weights, flip_b=True).reshape(before, length)
        else:
            after = dx.span(axis + 1, None)
            stack = dx.reshape(count(before), stretched, count(after))
            dx = (weights @ stack).reshape(before, length, after)
    return dx.reshape_like(x)


class _Resizing:
    """A node's settings. A `place` is a position in its list of axes, scales or sizes.

    An input whose rank only the run shows is given leading axes of length 1, up to the most.
    """

    def __init__(self, node: Node) -> None:
        self.node, self.builder, self.x = node, node.builder, node.input(0)
        self.attributes: dict[str, Any] = {a: node.attribute(a) for a in node.source.attributes}
        sizes = node.optional(3)
        self.by_sizes = sizes is not None and sizes.dims != (0,)
        self.amounts = node.input(3 if self.by_sizes else 2)
        crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
        self.roi = node.input(1) if crops else None
        self.policy = "stretch"
        if self.by_sizes:
            self.policy = node.attribute("keep_aspect_ratio_policy", "stretch")
        self.rank, listed = self.x.rank, self.amounts.dims
        if self.rank is None and "axes" not in self.attributes and listed:
            self.rank = listed[0] if isinstance(listed[0], int) else None

    @property
    def axes(self) -> list[int]:
        axes = self.attributes.get("axes")
        if not axes:
            return list(range(self.rank or _MOST_AXES))
        if self.rank is None:
            raise UnsupportedError("needs an input whose rank is known")
        if self.policy != "stretch" and min(axes) < 0:
            # The runtime leaves such axes as they are, against the specification.
            raise UnsupportedError("has no gradient rule for negative axes with a kept ratio")
        return [axis % self.rank for axis in axes]

    def again(self, numbers: Tensor) -> Tensor:
        others = map(self.node.optional, (1, 2, 3))
        return numbers.cast(ir.DataType.INT32).op("Resize", *others, **self.attributes).cast(INT64)

    def widened(self, vector: Tensor, fill: int) -> Tensor:
        """A vector with an element for each of `axes`."""
        if self.rank is not None:
            return vector
        filler = self.builder.constant([fill] * _MOST_AXES, vector.dtype)
        return concat([filler, vector], 0).slice(0, -_MOST_AXES).reshape(_MOST_AXES)

    def length(self, place: int) -> Size:
        if self.rank is None:
            return self.widened(self.x.shape, 1).slice(0, place, place + 1)
        return self.x.size(self.axes[place])

    def leaves_alone(self, place: int) -> bool:
        """Whether the graph proves that an axis is not resized."""
        if self.policy != "stretch" or self.roi or self.rank is None:
            return False
        if self.by_sizes:
            before, after = self.x.dims, self.builder.full(self.amounts, 0, FLOAT).dims
            return bool(before and after and before[self.axes[place]] == after[place])
        scales = self.amounts.known
        return scales is not None and bool(scales[place] == 1)

    def weights(self, place: int, unchanged: Tensor) -> Tensor:
        """The weight of each input in each output along one axis: an identity matrix, resized.

        The matrix gets a last axis that stands for all the others, since they matter in two
        ways. One of them may choose the scale, and the kernel only copies if no length changes.
        """
        builder, amounts = self.builder, self.widened(self.amounts, 1)
        width, target = builder.sizes(1), 2 - unchanged
        if self.policy != "stretch":
            if self.rank is None:
                raise UnsupportedError("needs an input whose rank is known")
            lengths = builder.sizes(*map(self.length, range(len(self.axes))))
            ratios = amounts.cast(FLOAT) / lengths.cast(FLOAT)
            deciding = ratios.op("ArgMin" if self.policy == "not_larger" else "ArgMax")
            width, target = lengths.op("Gather", deciding), amounts.op("Gather", deciding)

        def paired(vector: Tensor, other: Tensor) -> Tensor:
            return concat([vector.slice(0, place, place + 1), other.cast(vector.dtype)], 0)

        region = None
        if self.roi:
            halves = enumerate(builder.emit("Split", [self.roi], 2, num_outputs=2))
            region = concat(
                [paired(self.widened(h, end), builder.sizes(end)) for end, h in halves], 0
            )
        amounts, length = paired(amounts, target), self.length(place)
        identity = builder.full(builder.sizes(length, length), 0, self.x.dtype).op("EyeLike")
        probe = identity.unsqueeze(0, 3).expand(1, 1, 1, width)
        own = {"axes": [2, 3], "extrapolation_value": 0.0, "keep_aspect_ratio_policy": self.policy}
        settings = (None, amounts) if self.by_sizes else (amounts, None)
        return probe.op("Resize", region, *settings, **self.attributes | own).slice(3, 0, 1)
