"""`Linear`: `alpha * x @ matrix + low @ up + bias + addend`, for a float or a quantized matrix.

`transA`, `transB` and `transUp` transpose `x`, `matrix` and `up`. With `int8`, the kernel rounds
`x` and `matrix` to integers, and the expansion stays exact.
"""

from onnxtrain.graph.expression import Node, Tensor, concat, matmul
from onnxtrain.ops.quantized import Quantized
from onnxtrain.ops.registry import Shapes, define

INPUTS = ("x", "matrix", "scales", "zeros", "bias", "addend", "low", "up")
_ROUNDED_BYTES = 40 / 128
"""A group of 32 floats becomes 32 bytes and two words."""


def quantized_matmul(x: Tensor, weights: Quantized, *, transposed: bool) -> Tensor:
    """`x @ W.T` if `transposed`, and else `x @ W`, in stock operators."""
    bands = weights.bands()
    if transposed:
        return concat([matmul(x, weights.band(*band), flip_b=True) for band in bands], -1)
    pieces = x.split([end - start for start, end in bands], -1)
    first, *rest = (piece @ weights.band(*band) for piece, band in zip(pieces, bands, strict=True))
    return sum(rest, first)


def _expansion(node: Node) -> list[Tensor]:
    x, flip_b, alpha = node.input(0), bool(node.attribute("transB")), node.attribute("alpha", 1.0)
    if node.attribute("transA"):
        x = x.transpose(1, 0)
    if node.optional(2):
        y = quantized_matmul(x, Quantized.of(node), transposed=flip_b) * alpha
    else:
        y = matmul(x, node.input(1), flip_b=flip_b, scale=alpha)
    if low := node.optional(6):
        y += matmul(low, node.input(7), flip_b=bool(node.attribute("transUp")))
    return [y + (node.optional(4) or 0) + (node.optional(5) or 0)]


def _shapes(node: Node) -> Shapes:
    x = node.input(0)
    matrix = (node.attribute("N"), node.attribute("K")) if node.optional(2) else node.input(1).dims
    if x.dims is None or matrix is None:
        return [(x.dtype, None)]
    rows = x.dims[1:] if node.attribute("transA") else x.dims[:-1]
    return [(x.dtype, (*rows, matrix[0 if node.attribute("transB") else 1]))]


def _scratch(node: Node) -> tuple[int, float]:
    """`x` rounded, or else perhaps transposed."""
    return 0, _ROUNDED_BYTES if node.attribute("int8") else node.attribute("transA", 0)


LINEAR = define("Linear", _expansion, _shapes, scratch=_scratch)
