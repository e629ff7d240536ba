"""Elementwise arithmetic."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor


@gradient("Add", "Sum", broadcasts=True)
def add(node: Node, dy: Tensor) -> Gradients:
    return [dy for _ in node.inputs]


@gradient("Sub", broadcasts=True)
def sub(node: Node, dy: Tensor) -> Gradients:
    return dy, -dy


@gradient("Mul", broadcasts=True)
def mul(node: Node, dy: Tensor) -> Gradients:
    a, b = node.inputs
    return dy * b, dy * a


@gradient("Div", broadcasts=True)
def div(node: Node, dy: Tensor) -> Gradients:
    _, b = node.inputs
    return dy / b, -(dy / b) * node.output


@gradient("Neg")
def neg(node: Node, dy: Tensor) -> Gradients:
    return -dy


@gradient("Pow", broadcasts=True, settings=[1])
def power(node: Node, dy: Tensor) -> Gradients:
    x, exponent = node.inputs
    n = exponent.cast(x.dtype)
    # Both derivatives are zero where their formulas would multiply zero by infinity.
    dx = dy * n * x.op("Pow", n.equals(0).where(1, n - 1))
    dn = dy * node.output * x.equals(0).where(1, x).op("Log")
    return dx, dn.cast(exponent.dtype)


@gradient("Sqrt")
def sqrt(node: Node, dy: Tensor) -> Gradients:
    return 0.5 * dy / node.output


@gradient("Reciprocal")
def reciprocal(node: Node, dy: Tensor) -> Gradients:
    return -dy * node.output * node.output


@gradient("Exp")
def exp(node: Node, dy: Tensor) -> Gradients:
    return dy * node.output


@gradient("Log")
def log(node: Node, dy: Tensor) -> Gradients:
    return dy / node.input(0)


@gradient("Abs")
def absolute(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Sign")


@gradient("Where", broadcasts=True)
def where(node: Node, dy: Tensor) -> Gradients:
    condition = node.input(0)
    return None, condition.where(dy, 0), condition.where(0, dy)


@gradient("Cast")
def cast(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy.cast(x.dtype) if x.dtype.is_floating_point() else dy
