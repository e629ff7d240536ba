"""`SwiGLU`: the gated activation of experts, times a factor for each row. And its gradient.

The last axis of `x` holds pairs of a gate and a linear half. Both are clamped at `limit`, the gate
only from above. The result is `gate * sigmoid(alpha * gate) * (linear + beta) * factor`.
"""

from onnxtrain.graph.expression import Node, Tensor, concat
from onnxtrain.ops.registry import Shapes, define, like


def _halves(node: Node, x: Tensor) -> list[Tensor]:
    """The gates and the linear halves, as they are and then clamped."""
    pairs = x.reshape(x.span(None, -1), x.size(-1) // 2, 2)
    gate, linear = (pairs.op("Gather", x.builder.constant(i), axis=-1) for i in (0, 1))
    if (limit := node.attribute("limit")) is None:
        return [gate, linear, gate, linear]
    return [gate, linear, gate.op("Min", limit), linear.op("Clip", -limit, limit)]


def _expansion(node: Node) -> list[Tensor]:
    x, factors = node.inputs
    _, _, gate, linear = _halves(node, x)
    curved = gate * (gate * node.attribute("alpha", 1.0)).op("Sigmoid")
    return [curved * (linear + node.attribute("beta", 0.0)) * factors.unsqueeze(-1)]


def _gradient_expansion(node: Node) -> list[Tensor]:
    dy, x, factors = node.inputs
    given_gate, given_linear, gate, linear = _halves(node, x)
    scaled: Tensor = gate * node.attribute("alpha", 1.0)
    opening, shifted = scaled.op("Sigmoid"), linear + node.attribute("beta", 0.0)
    weighted = dy * factors.unsqueeze(-1)
    dgate = weighted * shifted * opening * (1 + scaled * (1 - opening))
    halves = (
        given_gate.equals(gate).where(dgate, 0),
        given_linear.equals(linear).where(weighted * gate * opening, 0),
    )
    dx = concat([half.unsqueeze(-1) for half in halves], -1).reshape(x.shape)
    return [dx, (dy * gate * opening * shifted).sum(-1, keepdims=False)]


def _shapes(node: Node) -> Shapes:
    x = node.input(0)
    return [(x.dtype, x.dims and (*x.dims[:-1], int(x.dims[-1]) // 2))]


SWIGLU = define("SwiGLU", _expansion, _shapes)
SWIGLU_GRADIENT = define("SwiGLUGradient", _gradient_expansion, like(1, 2))
