"""Sliding windows over images `[batch, channels, *spatial]`, for convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.graph.expression import Node, Size, Tensor


@dataclass(frozen=True)
class Windows:
    """Where a node's windows lie. Methods speak of the covered span: first window to last."""

    kernel: Sequence[Size]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    auto_pad: str

    @classmethod
    def of(cls, node: Node, kernel: Sequence[Size]) -> Self:
        rank = len(kernel)
        return cls(
            kernel,
            list(node.attribute("strides") or [1] * rank),
            list(node.attribute("dilations") or [1] * rank),
            list(node.attribute("pads") or [0] * 2 * rank),
            node.attribute("auto_pad", "NOTSET"),
        )

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def steps(self) -> dict[str, Sequence[int]]:
        return {"strides": self.strides, "dilations": self.dilations}

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def extent(self, image: Tensor) -> Tensor:
        return image.builder.sizes(*(image.size(2 + axis) for axis in range(self.rank)))

    def covered(self, y: Tensor) -> Tensor:
        """The length, on each axis, of the span that has a window for each element of `y`."""
        sizes = y.builder.sizes
        reach = (sizes(*self.kernel) - 1) * sizes(self.dilations) + 1
        return (self.extent(y) - 1) * sizes(self.strides) + reach

    def before(self, x: Tensor, y: Tensor) -> Tensor:
        """How far the first window starts before `x` does."""
        if self.is_same:
            return self.first_half(self.covered(y) - self.extent(x))
        return x.builder.sizes(self.pads[: self.rank])

    def first_half(self, padding: Tensor) -> Tensor:
        return (padding + int(self.auto_pad != "SAME_UPPER")) // 2

    def shifted(self, image: Tensor, before: Tensor, extent: Tensor) -> Tensor:
        """Add `before` zeros, or crop if it is negative, then fill or crop to `extent`."""
        after = extent - self.extent(image) - before
        return image.op("Pad", image.builder.sizes(0, 0, before, 0, 0, after))

    def cover(self, x: Tensor, y: Tensor) -> Tensor:
        """`x`, padded or cropped to the covered span."""
        if self._fits_exactly and not any(self.pads):
            return x
        return self.shifted(x, self.before(x, y), self.covered(y))

    def spread(self, dy: Tensor, weights: Tensor, x: Tensor, group: int = 1) -> Tensor:
        """Add each element of `dy`, times the weights, into its window of an image like `x`."""
        if self._fits_exactly:
            return dy.op("ConvTranspose", weights, pads=self.pads, group=group, **self.steps)
        tail = [stride - 1 for stride in self.strides]
        full = dy.op("ConvTranspose", weights, output_padding=tail, group=group, **self.steps)
        return self.shifted(full, -self.before(x, dy), self.extent(x))

    def places(self, extent: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """In a flattened image: where each window starts, and its elements' offsets from there."""
        builder = extent.builder
        starts = offsets = builder.sizes(0)
        for axis, size in enumerate(self.kernel):
            length, count = (sizes.slice(0, axis, axis + 1) for sizes in (extent, counts))
            starts = (starts * length).unsqueeze(1) + builder.arange(count) * self.strides[axis]
            offsets = (offsets * length).unsqueeze(1) + builder.arange(size) * self.dilations[axis]
            starts, offsets = starts.reshape(-1), offsets.reshape(-1)
        return starts, offsets

    @property
    def _fits_exactly(self) -> bool:
        return not self.is_same and all(stride == 1 for stride in self.strides)


def spatial_rank(node: Node, *images: Tensor) -> int:
    for name, per_axis in (("kernel_shape", 1), ("strides", 1), ("dilations", 1), ("pads", 2)):
        if values := node.attribute(name):
            return len(values) // per_axis
    for image in images:
        if image.rank is not None:
            return image.rank - 2
    raise UnsupportedError("needs an input whose rank is known")


def count(sizes: Tensor) -> Tensor:
    """The number of elements in a shape."""
    return sizes.reduce("ReduceProd", 0)


def summable(x: Tensor) -> Tensor:
    """`x` in at least single precision, since the runtime scatters no sums in half."""
    return x.cast(ir.DataType.FLOAT) if x.dtype.itemsize < 4 else x


def by_channel(x: Tensor) -> Tensor:
    """`[batch, channels, everything else]`."""
    return x if x.rank == 3 else x.reshape(x.size(0), x.size(1), count(x.span(2, None)))
