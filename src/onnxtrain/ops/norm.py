"""`Norm`: RMS normalisation of the last axis, or layer normalisation if `centred`.

`NormGradient` takes `dy`, `x` and `scale`. It gives the gradient of `x`, and then perhaps those of
the scale and the shift.
"""

from collections.abc import Sequence
from typing import Any

from onnxtrain.graph.expression import Node, Size, Tensor
from onnxtrain.ops.registry import define, is_plain, like

NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
"""The stock operators that it stands for."""


def attributes_for(stock: Node) -> dict[str, Any]:
    centred = stock.source.op_type == "LayerNormalization"
    return {"centred": int(centred), "epsilon": stock.attribute("epsilon", 1e-5)}


def stands_for(stock: Node) -> bool:
    x, *weights = stock.inputs
    if (
        not is_plain(x)
        or x.dims is None
        or stock.attribute("axis", -1) not in (-1, len(x.dims) - 1)
    ):
        return False
    return all(is_plain(weight) and weight.dims == x.dims[-1:] for weight in weights)


def gradients(
    dy: Tensor, x: Tensor, scale: Tensor, axes: Sequence[Size], centred: int, epsilon: float
) -> list[Tensor]:
    """Over any axes. The gradients of the scale and the shift are still to be summed."""
    if centred:
        x = x - x.mean(*axes)
    inverse = ((x * x).mean(*axes) + epsilon).op("Sqrt").op("Reciprocal")
    unit = x * inverse
    scaled = (dy * scale).cast(x.dtype)
    dx = scaled - unit * (scaled * unit).mean(*axes)
    if centred:
        dx = dx - scaled.mean(*axes)
    return [dx * inverse, dy * unit.cast(dy.dtype), dy]


def _expansion(node: Node) -> list[Tensor]:
    operator = "LayerNormalization" if node.attribute("centred") else "SimplifiedLayerNormalization"
    y = node.input(0).op(operator, node.input(1), axis=-1, epsilon=node.attribute("epsilon"))
    return [y + (node.optional(2) or 0)]


def _gradient_expansion(node: Node) -> list[Tensor]:
    dy, x, scale = node.inputs
    dx, *others = gradients(
        dy, x, scale, [-1], node.attribute("centred"), node.attribute("epsilon")
    )
    return [dx, *(each.sum(*range((x.rank or 1) - 1), keepdims=False) for each in others)]


NORM = define("Norm", _expansion, like(0))
NORM_GRADIENT = define(
    "NormGradient",
    _gradient_expansion,
    like(1, 2, 2),
    scratch=lambda node: (1, 1 / 16 if node.outputs[1:] else 0),
)
