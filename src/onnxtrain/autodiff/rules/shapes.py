"""Operators that rearrange a tensor."""

import numpy as np

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor, concat
from onnxtrain.graph.traits import MOVE, RESHAPE, Trait, declare

declare("Shape", "Size", traits=Trait.TOLERANT)


@gradient("Identity", traits=RESHAPE | Trait.ELEMENTWISE)
def identity(node: Node, dy: Tensor) -> Gradients:
    return dy


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze", traits=RESHAPE)
def reshape(node: Node, dy: Tensor) -> Gradients:
    return dy.reshape_like(node.input(0))


@gradient("Expand", broadcasts=True, traits=MOVE | Trait.REPEATS)
def expand(node: Node, dy: Tensor) -> Gradients:
    return dy


@gradient("Transpose", traits=MOVE | Trait.RELAYOUT)
def transpose(node: Node, dy: Tensor) -> Gradients:
    return dy.transpose(*np.argsort(node.attribute("perm", [])).tolist())


@gradient("Concat", traits=MOVE | Trait.ALONG_AXIS)
def concatenate(node: Node, dy: Tensor) -> Gradients:
    axis = node.attribute("axis")
    return dy.split([part.size(axis) for part in node.inputs], axis)


@gradient("Split", all_outputs=True, traits=MOVE | Trait.ALONG_AXIS)
def split(node: Node, dys: list[Tensor | None]) -> Gradients:
    parts = [dy or part.zeros_like() for dy, part in zip(dys, node.outputs, strict=True)]
    return concat(parts, node.attribute("axis", 0))


@gradient("Tile", traits=MOVE | Trait.REPEATS)
def tile(node: Node, dy: Tensor) -> Gradients:
    x, repeats = node.inputs
    pairs = concat([repeats.unsqueeze(1), x.shape.unsqueeze(1)], 1).flat()
    copies = node.builder.arange(repeats.shape) * 2
    return dy.reshape(pairs).sum(copies, keepdims=False)


@gradient("Trilu", "ReverseSequence")
def own_transpose(node: Node, dy: Tensor) -> Gradients:
    return dy.op(node.source.op_type, node.optional(1), **node.attributes)


@gradient("SpaceToDepth")
def space_to_depth(node: Node, dy: Tensor) -> Gradients:
    return dy.op("DepthToSpace", **node.attributes)


@gradient("DepthToSpace")
def depth_to_space(node: Node, dy: Tensor) -> Gradients:
    x, block = node.input(0), node.attribute("blocksize")
    blocks = dy.reshape(dy.span(0, 2), x.size(2), block, x.size(3), block)
    channels = (1, 3, 5) if node.attribute("mode") == "CRD" else (3, 5, 1)
    return blocks.transpose(0, *channels, 2, 4).reshape(x.shape)
