"""Reductions."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import Trait


def kept(node: Node, reduced: Tensor) -> Tensor:
    """A tensor of the output's shape, made to broadcast against the input."""
    axes = node.optional(1)
    if node.attribute("keepdims", 1) or axes is None or axes.dims == (0,):
        return reduced
    return reduced.unsqueeze(axes)


@gradient("ReduceSum", traits=Trait.ALONG_AXIS)
def reduce_sum(node: Node, dy: Tensor) -> Gradients:
    return kept(node, dy).expand(node.input(0).shape)


@gradient("ReduceMean", traits=Trait.CHEAP)
def reduce_mean(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    count = x.shape.reduce("ReduceProd", 0, keepdims=False) // dy.op("Size").op("Max", 1)
    return (kept(node, dy) / count.cast(dy.dtype)).expand(x.shape)


@gradient("ReduceMax", "ReduceMin")
def reduce_extremum(node: Node, dy: Tensor) -> Gradients:
    """Elements that tie share the gradient equally."""
    won = node.input(0).equals(kept(node, node.output)).cast(dy.dtype)
    return won * (kept(node, dy) / _along_axes(node, "ReduceSum", won))


@gradient("ReduceProd")
def reduce_product(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    zero = x.equals(0).cast(x.dtype)
    nonzero = x + zero
    others = _along_axes(node, "ReduceProd", nonzero) / nonzero
    no_other_zero = _along_axes(node, "ReduceSum", zero).equals(zero)
    return no_other_zero.where(kept(node, dy) * others, 0)


@gradient("ReduceL1")
def reduce_l1(node: Node, dy: Tensor) -> Gradients:
    return kept(node, dy) * node.input(0).op("Sign")


@gradient("ReduceL2")
def reduce_l2(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return kept(node, dy / y.equals(0).where(1, y)) * node.input(0)


@gradient("ReduceSumSquare")
def reduce_sum_square(node: Node, dy: Tensor) -> Gradients:
    return kept(node, 2 * dy) * node.input(0)


@gradient("ReduceLogSum")
def reduce_log_sum(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return (kept(node, dy) / _along_axes(node, "ReduceSum", x)).expand(x.shape)


@gradient("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, dy: Tensor) -> Gradients:
    return kept(node, dy) * (node.input(0) - kept(node, node.output)).op("Exp")


@gradient("CumSum")
def cumulative_sum(node: Node, dy: Tensor) -> Gradients:
    return _sum_backwards(node, dy)


@gradient("CumProd")
def cumulative_product(node: Node, dy: Tensor) -> Gradients:
    x, axis = node.inputs
    zero = x.equals(0).cast(x.dtype)
    # Dividing by x fails at a zero. Only the first has a gradient: that of the product without it.
    first = zero * zero.op("CumSum", axis, reverse=node.attribute("reverse")).equals(1).cast(
        x.dtype
    )
    without = (x + first).op("CumProd", axis, **node.attributes)
    elsewhere = _sum_backwards(node, dy * node.output) / (x + zero)
    return elsewhere + first * _sum_backwards(node, dy * without)


def _along_axes(node: Node, operator: str, x: Tensor) -> Tensor:
    """Another reduction over the node's axes, which keeps them."""
    noop = node.attribute("noop_with_empty_axes")
    return x.op(operator, node.optional(1), keepdims=1, noop_with_empty_axes=noop)


def _sum_backwards(node: Node, x: Tensor) -> Tensor:
    reverse = 1 - node.attribute("reverse", 0)
    return x.op("CumSum", node.input(1), exclusive=node.attribute("exclusive"), reverse=reverse)
