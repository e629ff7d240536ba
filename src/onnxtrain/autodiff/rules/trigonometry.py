"""Circular and hyperbolic functions, and their inverses."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import POINTWISE


@gradient("Sin", traits=POINTWISE)
def sin(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Cos")


@gradient("Cos", traits=POINTWISE)
def cos(node: Node, dy: Tensor) -> Gradients:
    return -dy * node.input(0).op("Sin")


@gradient("Tan")
def tan(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return dy * (1 + y * y)


@gradient("Asin")
def asin(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy / ((1 - x) * (1 + x)).op("Sqrt")


@gradient("Acos")
def acos(node: Node, dy: Tensor) -> Gradients:
    return asin(node, -dy)


@gradient("Atan")
def atan(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy / (1 + x * x)


@gradient("Sinh")
def sinh(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Cosh")


@gradient("Cosh")
def cosh(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Sinh")


@gradient("Asinh")
def asinh(node: Node, dy: Tensor) -> Gradients:
    return dy / node.output.op("Cosh")


@gradient("Acosh")
def acosh(node: Node, dy: Tensor) -> Gradients:
    return dy / node.output.op("Sinh")


@gradient("Atanh")
def atanh(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy / ((1 - x) * (1 + x))
