"""Activations, plain and fused."""

import math

import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import ACTIVATION, AFFINE, Trait, declare
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.ops import activation

declare(activation.ACTIVATION_GRADIENT, traits=Trait.FUSED_GRADIENT)


@gradient("Relu", traits=ACTIVATION)
def relu(node: Node, dy: Tensor) -> Gradients:
    return dy * (node.output > 0).cast(dy.dtype)


@gradient("Sigmoid", traits=ACTIVATION)
def sigmoid(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return dy * y * (1 - y)


@gradient("Tanh", traits=ACTIVATION)
def tanh(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return dy * (1 - y * y)


@gradient("Erf", traits=ACTIVATION)
def erf(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy * (-(x * x)).op("Exp") * (2 / math.sqrt(math.pi))


@gradient(*activation.CURVES, traits=ACTIVATION)
def gelu_or_swish(node: Node, dy: Tensor) -> Gradients:
    return dy.op(activation.ACTIVATION_GRADIENT, node.input(0), **activation.attributes_for(node))


@gradient(activation.ACTIVATION, traits=ACTIVATION)
def gated_activation(node: Node, dy: Tensor) -> Gradients:
    inputs = [dy, *node.inputs]
    return node.builder.emit(
        activation.ACTIVATION_GRADIENT, inputs, len(node.inputs), **node.attributes
    )


@formula(f"{MICROSOFT}.FastGelu", f"{MICROSOFT}.BiasGelu", traits=ACTIVATION)
def biased_gelu(node: Node) -> list[Tensor]:
    approximate = "tanh" if node.source.op_type == "FastGelu" else "none"
    return [(node.input(0) + (node.optional(1) or 0)).op("Gelu", approximate=approximate)]


@gradient("Softmax", traits=Trait.ALONG_AXIS)
def softmax(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    if _feeds_a_choice(y.value):
        # A row that is wholly masked is NaN, which attention goes on to replace with zeros.
        y = y.op("IsNaN").where(0, y)
    return y * (dy - (dy * y).sum(node.attribute("axis", -1)))


def _feeds_a_choice(value: ir.Value) -> bool:
    return any(
        user.op_type == "Where"
        or (user.op_type in ("Cast", "Identity") and _feeds_a_choice(user.outputs[0]))
        for user in value.consumers()
    )


@gradient("LogSoftmax")
def log_softmax(node: Node, dy: Tensor) -> Gradients:
    return dy - node.output.op("Exp") * dy.sum(node.attribute("axis", -1))


@gradient("LeakyRelu", traits=ACTIVATION)
def leaky_relu(node: Node, dy: Tensor) -> Gradients:
    return (node.input(0) > 0).where(dy, dy * node.attribute("alpha", 0.01))


@gradient("PRelu", broadcasts=True, traits=ACTIVATION, roles=AFFINE)
def parametric_relu(node: Node, dy: Tensor) -> Gradients:
    x, slope = node.inputs
    return (x > 0).where(dy, dy * slope), dy * x.op("Min", 0)


@gradient("ThresholdedRelu")
def thresholded_relu(node: Node, dy: Tensor) -> Gradients:
    alpha: float = node.attribute("alpha", 1.0)
    return (node.input(0) > alpha).where(dy, 0)


@gradient("Shrink")
def shrink(node: Node, dy: Tensor) -> Gradients:
    lambd: float = node.attribute("lambd", 0.5)
    return (node.input(0).op("Abs") > lambd).where(dy, 0)


@gradient("Elu", traits=ACTIVATION)
def elu(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy * (x > 0).where(1, x.op("Exp") * node.attribute("alpha", 1.0))


@gradient("Selu", traits=ACTIVATION)
def selu(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    alpha: float = node.attribute("alpha", 1.6732632423543772)
    gamma: float = node.attribute("gamma", 1.0507009873554805)
    return dy * gamma * (x > 0).where(1, x.op("Exp") * alpha)


@gradient("Celu", traits=ACTIVATION)
def celu(node: Node, dy: Tensor) -> Gradients:
    alpha: float = node.attribute("alpha", 1.0)
    return dy * (node.input(0).op("Min", 0) / alpha).op("Exp")


@gradient("HardSigmoid", traits=ACTIVATION)
def hard_sigmoid(node: Node, dy: Tensor) -> Gradients:
    y = node.output
    return ((y > 0) & (y < 1)).where(dy * node.attribute("alpha", 0.2), 0)


@gradient("HardSwish", traits=ACTIVATION)
def hard_swish(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return (x > -3).where(dy * (x < 3).where(x / 3 + 0.5, 1), 0)


@gradient("Swish", traits=ACTIVATION)
def swish(node: Node, dy: Tensor) -> Gradients:
    alpha: float = node.attribute("alpha", 1.0)
    scaled = node.input(0) * alpha
    gate = scaled.op("Sigmoid")
    return dy * gate * (1 + scaled * (1 - gate))


@gradient("Mish", traits=ACTIVATION)
def mish(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    gate = x.op("Softplus").op("Tanh")
    return dy * (gate + x * x.op("Sigmoid") * (1 - gate * gate))


@gradient("Softplus", traits=ACTIVATION)
def softplus(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Sigmoid")


@gradient("Softsign", traits=ACTIVATION)
def softsign(node: Node, dy: Tensor) -> Gradients:
    divisor = 1 + node.input(0).op("Abs")
    return dy / (divisor * divisor)
