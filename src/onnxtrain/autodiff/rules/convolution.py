"""Convolution, its transpose, and the folding of patches into an image."""

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.windows import Windows, by_channel, count, spatial_rank
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.graph.traits import AFFINE, MATMUL, Trait
from onnxtrain.graph.walk import MICROSOFT

_CONVOLVES = MATMUL | Trait.CONVOLUTION


@gradient("Conv", traits=_CONVOLVES | Trait.BILINEAR, roles=AFFINE)
def conv(node: Node, dy: Tensor) -> Gradients:
    x, w = node.inputs[:2]
    windows, group = _windows(node), node.attribute("group", 1)
    dx = windows.spread(dy, w, x, group)
    dw = _correlate(windows, windows.cover(x, dy), dy, group)
    return dx, dw.reshape(w.shape), _channel_sums(dy)


@gradient("ConvTranspose", traits=_CONVOLVES | Trait.BILINEAR, roles=AFFINE)
def conv_transpose(node: Node, dy: Tensor) -> Gradients:
    x, w = node.inputs[:2]
    windows, group = _windows(node), node.attribute("group", 1)
    covered, sizes = windows.covered(x), node.builder.sizes
    if windows.is_same or node.attribute("output_shape"):
        cropped = covered + sizes(node.attribute("output_padding", 0)) - windows.extent(dy)
        before = windows.first_half(cropped.op("Max", 0))
    else:
        before = windows.before(dy, x)
    full = windows.shifted(dy, before, covered)
    dx = full.op("Conv", w, group=group, **windows.steps)
    return dx, _correlate(windows, full, x, group).reshape(w.shape), _channel_sums(dy)


@gradient("Col2Im")
def col2im(node: Node, dy: Tensor) -> Gradients:
    x, extent, block = node.inputs
    fixed = [v.dims[0] for v in (extent, block) if v.dims and isinstance(v.dims[0], int)]
    rank, sizes = fixed[0] if fixed else spatial_rank(node, dy), node.builder.sizes
    windows = Windows.of(node, [block.slice(0, axis, axis + 1) for axis in range(rank)])
    before = sizes(windows.pads[:rank])
    padded = extent + before + sizes(windows.pads[rank:])
    counts = (padded - (block - 1) * sizes(windows.dilations) - 1) // sizes(windows.strides) + 1
    starts, offsets = windows.places(padded, counts)
    image = by_channel(windows.shifted(dy, before, padded))
    return image.op("Gather", offsets.unsqueeze(1) + starts, axis=2).reshape(x.shape)


@formula(f"{MICROSOFT}.FusedConv", traits=_CONVOLVES, roles=AFFINE)
def fused_conv(node: Node) -> list[Tensor]:
    names = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    attributes = {name: node.attribute(name) for name in names}
    y = node.input(0).op("Conv", node.input(1), node.optional(2), **attributes)
    y += node.optional(3) or 0
    activation, settings = node.attribute("activation"), node.attribute("activation_params", ())
    if activation == "Clip":
        return [y.op("Clip", *settings)]
    return [_activated(y, activation, **dict(zip(("alpha", "beta"), settings, strict=False)))]


@formula(f"{MICROSOFT}.FusedGemm", traits=MATMUL)
def fused_gemm(node: Node) -> list[Tensor]:
    attributes = {name: node.attribute(name) for name in ("alpha", "beta", "transA", "transB")}
    y = node.input(0).op("Gemm", node.input(1), node.optional(2), **attributes)
    settings = {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return [_activated(y, node.attribute("activation"), **settings)]


_ACTIVATION_SETTINGS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(y: Tensor, activation: str | None, **settings: float | None) -> Tensor:
    if not activation:
        return y
    if activation not in _ACTIVATION_SETTINGS:
        raise UnsupportedError(f"has no gradient rule for the activation {activation}")
    return y.op(activation, **{key: settings.get(key) for key in _ACTIVATION_SETTINGS[activation]})


def _windows(node: Node) -> Windows:
    x, w = node.inputs[:2]
    axes = range(2, 2 + spatial_rank(node, x, w))
    return Windows.of(node, node.attribute("kernel_shape") or [w.size(axis) for axis in axes])


def _channel_sums(dy: Tensor) -> Tensor:
    return by_channel(dy).sum(0, 2, keepdims=False)


def _correlate(windows: Windows, x: Tensor, dy: Tensor, group: int) -> Tensor:
    """The sum of the windows of `x`, each times its element of `dy`, in the weights' order."""
    if group > 1:
        # A convolution that sums over the batch, with `dy` as its kernel.
        spatial = range(2, 2 + windows.rank)
        batch, extent = x.size(0), windows.extent(x)
        width = x.builder.sizes(x.size(1)) // group
        x = x.reshape(batch, group, width, count(extent)).transpose(2, 1, 0, 3)
        x = x.reshape(width, batch * group, extent)
        swapped = {"strides": windows.dilations, "dilations": windows.strides}
        dw = x.op("Conv", dy.transpose(1, 0, *spatial), group=group, **swapped)
        return dw.transpose(1, 0, *spatial)
    # One large matmul. With channels last, gathering the windows copies whole runs of them.
    starts, offsets = windows.places(windows.extent(x), windows.extent(dy))
    patches = by_channel(x).transpose(0, 2, 1).op("Gather", starts.unsqueeze(1) + offsets, axis=1)
    dw = matmul(by_channel(dy).transpose(0, 2, 1).rows(2), patches.rows(2), flip_a=True)
    return dw.reshape(dy.size(1), offsets.shape, x.size(1)).transpose(0, 2, 1)
