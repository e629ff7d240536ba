"""Layer and RMS normalisation."""

from onnxtrain.autodiff.driver import Reached
from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import Node, Size, Tensor
from onnxtrain.graph.traits import AFFINE, Trait, declare
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.ops import norm

_RMS = "SimplifiedLayerNormalization"

declare("LayerNormalization", "RMSNormalization", roles=AFFINE)
declare(norm.NORM_GRADIENT, traits=Trait.FUSED_GRADIENT)


@gradient(*norm.NORMS, broadcasts=True, traits=Trait.NORM | Trait.ALONG_AXIS | Trait.CHEAP)
def normalisation(node: Reached, dy: Tensor) -> Gradients:
    x, scale, attributes = node.input(0), node.input(1), norm.attributes_for(node)
    if norm.stands_for(node):
        is_trained = any(weight.value in node.wanted for weight in node.inputs[1:])
        count = 3 if is_trained else 1
        return node.builder.emit(norm.NORM_GRADIENT, [dy, x, scale], count, **attributes)
    return norm.gradients(dy, x, scale, _trailing_axes(x, node.attribute("axis", -1)), **attributes)


@formula(f"{MICROSOFT}.SkipLayerNormalization", f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def skip_normalisation(node: Node) -> list[Tensor | None]:
    x, skip, scale = node.inputs[:3]
    centred = node.source.op_type == "SkipLayerNormalization"
    shift, bias = (node.optional(3), node.optional(4)) if centred else (None, node.optional(3))
    residual = x + skip + (bias or 0)
    operator = "LayerNormalization" if centred else _RMS
    epsilon = node.attribute("epsilon", 1e-12)
    mean = residual.mean(-1) if centred else residual.mean(-1).zeros_like()
    deviation = residual - mean
    inverse = ((deviation * deviation).mean(-1) + epsilon).op("Sqrt").op("Reciprocal")
    return [residual.op(operator, scale, shift, axis=-1, epsilon=epsilon), mean, inverse, residual]


def norm_by_head(x: Tensor, scale: Tensor, epsilon: float, rank: int | None = None) -> Tensor:
    """An RMS norm over each part of the last axis that is as long as `scale`."""
    sizes, rank = x.builder.sizes, rank or x.rank
    if rank is None:
        heads = x.reshape(-1, scale.size(0)).op(_RMS, scale, axis=-1, epsilon=epsilon)
        return heads.reshape(x.shape)
    leading = [0] * (rank - 1)  # Each keeps its size, which unpadding can see.
    heads = x.op("Reshape", sizes(*leading, -1, scale.size(0)))
    return heads.op(_RMS, scale, axis=-1, epsilon=epsilon).op("Reshape", sizes(*leading, -1))


def _trailing_axes(x: Tensor, first: int) -> list[Size]:
    if first < 0 or x.rank is not None:
        return list(range(first, 0 if first < 0 else x.rank or 0))
    return [x.builder.arange(x.shape.op("Size"), first)]
