"""Pooling over windows and over whole images."""

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, gradient
from onnxtrain.autodiff.windows import Windows, by_channel, count, summable
from onnxtrain.graph.expression import INT64, Node, Tensor
from onnxtrain.graph.traits import Trait


@gradient("MaxPool", traits=Trait.TOLERANT)
def max_pool(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    attributes = _attributes(node) | {"storage_order": 0}
    _, winners = node.builder.emit("MaxPool", [x], 2, **attributes)
    dy = summable(dy)
    zeros = node.builder.full(count(x.shape), 0, dy.dtype)
    sums = zeros.op("ScatterElements", _flat(winners), _flat(dy), reduction="add")
    return sums.reshape(x.shape).cast(x.dtype)


@gradient("AveragePool", traits=Trait.TOLERANT)
def average_pool(node: Node, dy: Tensor) -> Gradients:
    x, windows = node.input(0), _windows(node)
    ones = node.builder.full(node.builder.sizes(1, 1, windows.extent(x)), 1, dy.dtype)
    # Pooling ones gives each window's real elements over its divisor, however that is counted.
    real = windows.cover(ones, dy).op("Conv", _box(windows, dy), **windows.steps)
    fraction = ones.op("AveragePool", **_attributes(node)) / real.op("Max", 1)
    return _spread(windows, dy * fraction, x)


@gradient("LpPool")
def lp_pool(node: Node, dy: Tensor) -> Gradients:
    x, p = node.input(0), node.attribute("p", 2)
    return _signed_power(x, p - 1) * _spread(_windows(node), _over_norm(dy, node.output, p), x)


@gradient("GlobalAveragePool", traits=Trait.TOLERANT)
def global_average_pool(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return (dy / count(x.span(2, None)).cast(dy.dtype)).expand(x.shape)


@gradient("GlobalMaxPool", traits=Trait.TOLERANT)
def global_max_pool(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    flat = by_channel(x)
    winners = flat.op("ArgMax", axis=2)
    return flat.zeros_like().op("ScatterElements", winners, by_channel(dy), axis=2).reshape(x.shape)


@gradient("GlobalLpPool")
def global_lp_pool(node: Node, dy: Tensor) -> Gradients:
    p = node.attribute("p", 2)
    return _signed_power(node.input(0), p - 1) * _over_norm(dy, node.output, p)


@gradient("MaxUnpool")
def max_unpool(node: Node, dy: Tensor) -> Gradients:
    x, places = node.input(0), _flat(node.input(1))
    # Of several elements sent to one place, only the last is seen.
    order = node.builder.arange(count(x.shape))
    nobody = node.builder.full(count(dy.shape), -1, INT64)
    last = nobody.op("ScatterElements", places, order, reduction="max")
    seen = last.op("GatherElements", places).equals(order)
    return seen.where(_flat(dy).op("GatherElements", places), 0).reshape(x.shape)


def _attributes(node: Node) -> dict[str, object]:
    return {name: node.attribute(name) for name in node.source.attributes}


def _windows(node: Node) -> Windows:
    windows = Windows.of(node, node.attribute("kernel_shape"))
    if windows.is_same and max(windows.dilations) > 1:
        # The runtime pads these as if they were not dilated, against the specification.
        raise UnsupportedError("has no gradient rule for dilations with auto_pad; give it pads")
    return windows


def _flat(x: Tensor) -> Tensor:
    return x.reshape(count(x.shape))


def _box(windows: Windows, like: Tensor) -> Tensor:
    return like.builder.full(like.builder.sizes(1, 1, *windows.kernel), 1, like.dtype)


def _spread(windows: Windows, dy: Tensor, x: Tensor) -> Tensor:
    planes = dy.reshape(count(dy.span(0, 2)), 1, windows.extent(dy))
    return windows.spread(planes, _box(windows, dy), x).reshape(x.shape)


def _signed_power(x: Tensor, exponent: int) -> Tensor:
    return x if exponent == 1 else x.op("Sign") * x.op("Abs").op("Pow", exponent)


def _over_norm(dy: Tensor, norm: Tensor, p: int) -> Tensor:
    return (norm > 0).where(dy / norm.op("Pow", p - 1), 0)
