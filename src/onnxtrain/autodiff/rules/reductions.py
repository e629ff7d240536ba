"""Reductions."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor


def kept(node: Node, reduced: Tensor) -> Tensor:
    """A tensor of the output's shape, made to broadcast against the input."""
    axes = node.optional(1)
    if node.attribute("keepdims", 1) or axes is None or axes.dims == (0,):
        return reduced
    return reduced.unsqueeze(axes)


@gradient("ReduceSum")
def reduce_sum(node: Node, dy: Tensor) -> Gradients:
    return kept(node, dy).expand(node.input(0).shape)


@gradient("ReduceMean")
def reduce_mean(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    count = x.shape.reduce("ReduceProd", 0, keepdims=False) // dy.op("Size").op("Max", 1)
    return (kept(node, dy) / count.cast(dy.dtype)).expand(x.shape)
