"""Block-quantized weights: `W = (q - zero) * scale`, dequantized only where they are used."""

import math

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.rules.indexing import scatter_add
from onnxtrain.graph.expression import Node, Tensor, concat, matmul
from onnxtrain.graph.walk import MICROSOFT

GATHER = f"{MICROSOFT}.GatherBlockQuantized"
BAND_WEIGHTS = 1 << 22
"""A large matrix is dequantized in bands of rows, each of about this many weights."""

_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = np.array(
    [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
    ]
)
_CODES = (np.hstack([_FP4, -_FP4]), _NF4)
"""What the sixteen codes of `MatMulBnb4` stand for, by `quant_type`."""


@formula(f"{MICROSOFT}.MatMulNBits", keep_kernel=True, settings=[2, 3])
def matmul_nbits(node: Node) -> list[Tensor]:
    rows, columns = node.attribute("N"), node.attribute("K")
    band = math.ceil(rows / math.ceil(rows * columns / BAND_WEIGHTS))
    x = node.input(0)
    parts = [
        matmul(
            x, dequantize(node, node.builder.arange(min(start + band, rows), start)), flip_b=True
        )
        for start in range(0, rows, band)
    ]
    return [concat(parts, -1) + (node.optional(5) or 0)]


def dequantize(node: Node, picked: Tensor) -> Tensor:
    """Some rows of a `MatMulNBits` weight, as `[len(picked), K]`."""
    rows, columns = node.attribute("N"), node.attribute("K")
    bits, block = node.attribute("bits", 4), node.attribute("block_size")
    zeros, groups = node.optional(3), node.optional(4)
    packed_zeros = zeros.reshape(rows, -1) if zeros and zeros.dtype == ir.DataType.UINT8 else None
    if node.attribute("weight_prepacked") or bits not in (2, 4, 8):
        raise UnsupportedError("has a gradient rule only for plainly packed 2, 4 and 8 bits")
    if groups and packed_zeros:
        raise UnsupportedError("has g_idx with packed zero points, which the runtime ignores")
    blocks = math.ceil(columns / block)
    packed = node.input(1).reshape(rows, blocks * block * bits // 8)
    scales = node.input(2).reshape(rows, blocks)

    def gather(scales: Tensor) -> Tensor:
        layout = {"bits": bits, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
        weights = packed.op(GATHER, picked, scales, packed_zeros, **layout)
        return weights.slice(1, 0, columns) if columns % block else weights

    if groups is None and (zeros is None or packed_zeros):
        return gather(scales)
    # The kernel that unpacks knows neither float zero points nor reordered groups.
    group_of = groups.slice(0, 0, columns) if groups else node.builder.arange(columns) // block

    def spread(per_block: Tensor) -> Tensor:
        return per_block.reshape(rows, blocks).op("Gather", picked).op("Gather", group_of, axis=1)

    levels = gather(node.builder.full(scales.shape, 1, scales.dtype))
    return (levels + (2 ** (bits - 1) - spread(zeros) if zeros else 0)) * spread(scales)


@formula(f"{MICROSOFT}.MatMulBnb4", keep_kernel=True, settings=[2])
def matmul_bnb4(node: Node) -> list[Tensor]:
    return [matmul(node.input(0), decode(node), flip_b=True)]


def decode(node: Node) -> Tensor:
    """A `MatMulBnb4` weight as `[N, K]`. Blocks run on across rows, and the high bits are first."""
    if not node.attribute("transB", 1):
        raise UnsupportedError("has transB=0, which the runtime ignores")
    rows, columns, block = (node.attribute(name) for name in ("N", "K", "block_size"))
    scales, codes, count = node.input(2), _CODES[node.attribute("quant_type")], rows * columns
    pairs = node.builder.constant([(high, low) for high in codes for low in codes], scales.dtype)
    packed = node.input(1).reshape(-1).cast(ir.DataType.INT32)
    if spare := -count % block:
        packed = packed.op("Pad", node.builder.sizes(0, spare // 2))
    weights = pairs.op("Gather", packed).reshape(-1, block) * scales.reshape(-1, 1)
    return (weights.reshape(-1).slice(0, 0, count) if spare else weights).reshape(rows, columns)


@gradient(GATHER, settings=[2])
def gather_block_quantized(node: Node, dy: Tensor) -> Gradients:
    packed, indices, scales = node.inputs[:3]
    axis, blocked = node.attribute("gather_axis", 0), node.attribute("quantize_axis", 1)
    if not packed.rank or blocked % packed.rank != packed.rank - 1 or axis % packed.rank != 0:
        raise UnsupportedError("has a gradient rule only for rows with blocks along the last axis")
    attributes = {name: node.attribute(name) for name in node.source.attributes}
    ones = node.builder.full(scales.shape, 1, scales.dtype)
    shares = dy * packed.op(GATHER, indices, ones, node.optional(3), **attributes)
    blocks, block = scales.size(-1), node.attribute("block_size", 128)
    sizes = node.builder.sizes
    whole = shares.op("Pad", sizes(0, blocks * block - dy.size(-1)), None, sizes(-1))
    per_block = whole.reshape(dy.span(None, -1), blocks, block).sum(-1, keepdims=False)
    return None, None, scatter_add(scales, indices, per_block, 0)
