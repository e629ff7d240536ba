"""Operators that rearrange a tensor."""

import numpy as np

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor, concat


@gradient("Identity")
def identity(node: Node, dy: Tensor) -> Gradients:
    return dy


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: Node, dy: Tensor) -> Gradients:
    return dy.reshape_like(node.input(0))


@gradient("Expand", broadcasts=True)
def expand(node: Node, dy: Tensor) -> Gradients:
    return dy


@gradient("Transpose")
def transpose(node: Node, dy: Tensor) -> Gradients:
    return dy.transpose(*np.argsort(node.attribute("perm", [])).tolist())


@gradient("Concat")
def concatenate(node: Node, dy: Tensor) -> Gradients:
    axis = node.attribute("axis")
    return dy.split([part.size(axis) for part in node.inputs], axis)


@gradient("Split", all_outputs=True)
def split(node: Node, dys: list[Tensor | None]) -> Gradients:
    parts = [dy or part.zeros_like() for dy, part in zip(dys, node.outputs, strict=True)]
    return concat(parts, node.attribute("axis", 0))
