"""`Activation`: `curve(x) * factor`, where the factor is optional. And its gradient."""

import enum
import math
from typing import Any

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT, operator_of
from onnxtrain.ops.registry import define, like

QUICK_GELU = f"{MICROSOFT}.QuickGelu"
CURVES = ("Gelu", f"{MICROSOFT}.Gelu", QUICK_GELU)
"""The stock operators that it stands for."""


class Curve(enum.IntEnum):
    SWISH = 0
    GELU = 1
    TANH_GELU = 2


def attributes_for(stock: Node) -> dict[str, Any]:
    if operator_of(stock.source) == QUICK_GELU:
        return {"curve": int(Curve.SWISH), "alpha": stock.attribute("alpha", 1.702)}
    is_tanh = stock.attribute("approximate") == "tanh"
    return {"curve": int(Curve.TANH_GELU if is_tanh else Curve.GELU)}


def _curved(node: Node, x: Tensor) -> Tensor:
    if (curve := node.attribute("curve")) == Curve.SWISH:
        return x.op(QUICK_GELU, alpha=node.attribute("alpha", 1.0))
    return x.op("Gelu", approximate="tanh" if curve == Curve.TANH_GELU else "none")


def _derivative(node: Node, x: Tensor) -> Tensor:
    if (curve := node.attribute("curve")) == Curve.SWISH:
        scaled: Tensor = x * node.attribute("alpha", 1.0)
        gate = scaled.op("Sigmoid")
        return gate * (1 + scaled * (1 - gate))
    if curve == Curve.TANH_GELU:
        linear, cubic, square = math.sqrt(2 / math.pi), 0.044715, x * x
        t = (x * (linear + linear * cubic * square)).op("Tanh")
        return (0.5 * t + 0.5) * (1 + x * (linear + 3 * linear * cubic * square) * (1 - t))
    density = (-0.5 * x * x).op("Exp") * (1 / math.sqrt(2 * math.pi))
    return 0.5 * (x * math.sqrt(0.5)).op("Erf") + 0.5 + x * density


def _expansion(node: Node) -> list[Tensor]:
    return [_curved(node, node.input(0)) * (node.optional(1) or 1)]


def _gradient_expansion(node: Node) -> list[Tensor]:
    dy, x, factor = node.input(0), node.input(1), node.optional(2)
    dx = dy * (factor or 1) * _derivative(node, x)
    return [dx, dy * _curved(node, x)] if factor else [dx]


ACTIVATION = define("Activation", _expansion, like(0))
ACTIVATION_GRADIENT = define("ActivationGradient", _gradient_expansion, like(1, 2))
