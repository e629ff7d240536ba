"""Matmuls and lookups whose weights are quantized in blocks."""

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.rules.indexing import scatter_add
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.graph.traits import MATMUL, Trait, declare
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.ops.linear import LINEAR, quantized_matmul
from onnxtrain.ops.quantized import GATHER, MATMUL_NBITS, Quantized, obstacle

_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_NF4 = np.array(
    [
        *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
    ]
)
_CODES = (np.hstack([_FP4, -_FP4]), _NF4)
"""What the sixteen codes of `MatMulBnb4` stand for, by `quant_type`."""

declare(LINEAR, traits=Trait.FUSED_GRADIENT)


@formula(
    MATMUL_NBITS, keep_kernel=True, settings=[2, 3], traits=MATMUL | Trait.LAYER, quantized=[1]
)
def matmul_nbits(node: Node) -> list[Tensor]:
    y = quantized_matmul(node.input(0), weights_of(node), transposed=True)
    return [y + (node.optional(5) or 0)]


@gradient(MATMUL_NBITS, settings=[2, 3])
def matmul_nbits_gradient(node: Node, dy: Tensor) -> Gradients:
    w, bias = weights_of(node), node.optional(5)
    if w.groups:
        dx = quantized_matmul(dy, w, transposed=False)
    else:
        dx = dy.op(LINEAR, w.codes, w.scales, w.zeros, **w.attributes)
    return dx, None, None, None, None, bias and sum_to(dy, bias)


def weights_of(matmul_nbits: Node) -> Quantized:
    if because := obstacle(matmul_nbits):
        raise UnsupportedError(because)
    return Quantized.of(matmul_nbits, matmul_nbits.optional(4))


@formula(
    f"{MICROSOFT}.MatMulBnb4",
    keep_kernel=True,
    settings=[2],
    traits=MATMUL | Trait.LAYER,
    quantized=[1],
)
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


@gradient(GATHER, settings=[2], quantized=[0])
def gather_block_quantized(node: Node, dy: Tensor) -> Gradients:
    packed, indices, scales = node.inputs[:3]
    axis, blocked = node.attribute("gather_axis", 0), node.attribute("quantize_axis", 1)
    if not packed.rank or blocked % packed.rank != packed.rank - 1 or axis % packed.rank != 0:
        raise UnsupportedError("has a gradient rule only for rows with blocks along the last axis")
    attributes = {name: node.attribute(name) for name in node.source.attributes}
    ones = node.builder.full(scales.shape, 1, scales.dtype)
    partials = dy * packed.op(GATHER, indices, ones, node.optional(3), **attributes)
    blocks, block = scales.size(-1), node.attribute("block_size", 128)
    sizes = node.builder.sizes
    whole = partials.op("Pad", sizes(0, blocks * block - dy.size(-1)), None, sizes(-1))
    per_block = whole.reshape(dy.span(None, -1), blocks, block).sum(-1, keepdims=False)
    return None, None, scatter_add(scales, indices, per_block, 0)
