"""Activations, plain and fused."""

import math

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT


@gradient("Relu")
def relu(node: Node, dy: Tensor) -> Gradients:
    return dy * node.output.op("Sign")


@gradient("Sigmoid")
def sigmoid(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return dy * y * (1 - y)


@gradient("Tanh")
def tanh(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return dy * (1 - y * y)


@gradient("Erf")
def erf(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy * (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi))


@gradient("Gelu", f"{MICROSOFT}.Gelu")
def gelu(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    if node.attribute("approximate") == "tanh":
        slope, cubic, square = math.sqrt(2 / math.pi), 0.044715, x * x
        t = (x * (slope + slope * cubic * square)).op("Tanh")
        inner = x * (slope + 3 * slope * cubic * square)
        return dy * (0.5 * t + 0.5) * (1 + inner * (1 - t))
    density = (-0.5 * x * x).op("Exp") * (1 / math.sqrt(2 * math.pi))
    return dy * (0.5 * (x * math.sqrt(0.5)).op("Erf") + 0.5 + x * density)


@formula(f"{MICROSOFT}.FastGelu", f"{MICROSOFT}.BiasGelu")
def biased_gelu(node: Node) -> list[Tensor]:
    approximate = "tanh" if node.source.op_type == "FastGelu" else "none"
    return [(node.input(0) + (node.optional(1) or 0)).op("Gelu", approximate=approximate)]


@gradient(f"{MICROSOFT}.QuickGelu")
def quick_gelu(node: Node, dy: Tensor) -> Gradients:
    alpha: float = node.attribute("alpha", 1.702)
    gate = (node.input(0) * alpha).op("Sigmoid")
    return dy * (gate + node.output * alpha * (1 - gate))


@gradient("Softmax")
def softmax(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return y * (dy - (dy * y).sum(node.attribute("axis", -1)))


@gradient("LogSoftmax")
def log_softmax(node: Node, dy: Tensor) -> Gradients:
    return dy - node.output.op("Exp") * dy.sum(node.attribute("axis", -1))
