"""`CausalConv`: each channel of `[rows, length, channels]`, convolved over the last few tokens.

The inputs are `x`, `taps` of `[count, channels]` with the current token's last, a `bias`, and
perhaps token maps. With `transposed`, `x` is the output's gradient, and the result the input's.
"""

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.ops.registry import define, like
from onnxtrain.ops.token_maps import TokenMaps

MAPS = 3


def windows(rows: Tensor, taps: Tensor, *, ahead: bool = False) -> Tensor:
    """`[rows, length, count, channels]`: what each tap meets."""
    builder, reach = rows.builder, taps.size(0) - 1
    padded = rows.op(
        "Pad", builder.sizes(*((0, reach) if ahead else (reach, 0))), None, builder.sizes(1)
    )
    steps = builder.arange(taps.size(0))
    places = builder.arange(rows.size(1)).unsqueeze(1) + (reach - steps if ahead else steps)
    return padded.op("Gather", places, axis=1)


def _expansion(node: Node) -> list[Tensor]:
    x, taps, maps = node.input(0), node.input(1), TokenMaps.of(node, MAPS)
    transposed = bool(node.attribute("transposed"))
    rows = maps.collect_gradient(x) if transposed else maps.spread(x)
    y = (windows(rows, taps, ahead=transposed) * taps).sum(2, keepdims=False)
    return [(maps.spread_gradient(y) if transposed else maps.collect(y)) + (node.optional(2) or 0)]


CAUSAL_CONV = define("CausalConv", _expansion, like(0))
