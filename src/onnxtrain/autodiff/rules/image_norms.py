"""Normalisation by channel, by image and across channels."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.autodiff.windows import by_channel, count
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import AFFINE, Trait, declare

_BATCH_NORM = (*AFFINE, "running_mean", "running_var")
declare("GroupNormalization", roles=AFFINE)


@gradient(
    "BatchNormalization",
    all_outputs=True,
    settings=[3, 4],
    traits=Trait.TOLERANT,
    roles=_BATCH_NORM,
)
def batch_norm(node: Node, dys: list[Tensor | None]) -> Gradients:
    x, scale, _, mean, variance = node.inputs
    dy, dmean, dvariance = (*dys, None, None)[:3]
    flat, dy = by_channel(x), by_channel(dy or x.zeros_like())
    if not node.attribute("training_mode"):
        inverse = _inverse_deviation(node, variance)
        gain = scale * inverse
        dshift = dy.sum(0, 2, keepdims=False)
        dscale = (dy * (flat - mean.unsqueeze(1))).sum(0, 2, keepdims=False) * inverse
        dx = (dy * gain.unsqueeze(1)).reshape(x.shape)
        return dx, dscale, dshift, -dshift * gain, dscale * gain * inverse * -0.5
    size = count(node.builder.sizes(flat.size(0), flat.size(2))).cast(x.dtype)
    dx, dscale, dshift = _standardised(node, flat, dy, (0, 2), size)
    momentum = node.attribute("momentum", 0.9)
    if dmean:
        dx += dmean.unsqueeze(1) * (1 - momentum) / size
    if dvariance:
        dx += (flat - flat.mean(0, 2)) * (dvariance.unsqueeze(1) * (2 - 2 * momentum) / size)
    running = [(d or mean.zeros_like()) * momentum for d in (dmean, dvariance)]
    return dx.reshape(x.shape), dscale, dshift, *running


@gradient("InstanceNormalization", roles=AFFINE)
def instance_norm(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    size = count(x.span(2, None)).cast(x.dtype)
    dx, dscale, dshift = _standardised(node, by_channel(x), by_channel(dy), (2,), size)
    return dx.reshape(x.shape), dscale, dshift


@gradient("LRN")
def local_response_norm(node: Node, dy: Tensor) -> Gradients:
    x, size = node.input(0), int(node.attribute("size"))
    alpha, beta = float(node.attribute("alpha", 1e-4)) / size, float(node.attribute("beta", 0.75))
    base = _over_channels(x * x, size, (size - 1) // 2) * alpha + float(node.attribute("bias", 1))
    direct = dy * base.op("Pow", -beta)
    return direct - x * _over_channels(direct * x / base, size, size // 2) * (2 * alpha * beta)


@gradient("LpNormalization", traits=Trait.ALONG_AXIS)
def lp_norm(node: Node, dy: Tensor) -> Gradients:
    x, y, axis, p = node.input(0), node.output, node.attribute("axis", -1), node.attribute("p", 2)
    norm = x.reduce(f"ReduceL{p}", axis)
    slope = y if p == 2 else x.op("Sign")
    return (norm > 0).where((dy - slope * (dy * y).sum(axis)) / norm, 0)


def _standardised(
    node: Node, x: Tensor, dy: Tensor, axes: tuple[int, ...], size: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients where the mean and variance are those of `x`, over `size` elements on `axes`."""
    centred = x - x.sum(*axes) / size
    inverse = _inverse_deviation(node, (centred * centred).sum(*axes) / size)
    dshift, dscale = dy.sum(*axes), (dy * centred).sum(*axes) * inverse
    gain = node.input(1).unsqueeze(1) * inverse
    dx = (dy - dshift / size - centred * (dscale * inverse / size)) * gain
    return dx, dscale.sum(0, 2, keepdims=False), dshift.sum(0, 2, keepdims=False)


def _inverse_deviation(node: Node, variance: Tensor) -> Tensor:
    return (variance + float(node.attribute("epsilon", 1e-5))).op("Sqrt").op("Reciprocal")


def _over_channels(x: Tensor, size: int, before: int) -> Tensor:
    """Sums over `size` neighbouring channels, of which `before` come before each one."""
    sizes = x.builder.sizes
    padded = x.op("Pad", sizes(before, size - 1 - before), None, sizes(1))
    first, *others = (padded.slice(1, start, x.size(1) + start) for start in range(size))
    return first.op("Sum", *others)
