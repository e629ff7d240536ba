"""`MatMulNBits`' weights: `W = (q - zero) * scale`, dequantized only where they are used."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT, operator_of
from onnxtrain.versions import has_older_runtime

MATMUL_NBITS, GATHER = f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.GatherBlockQuantized"
_IN_BLOCKS = (MATMUL_NBITS, f"{MICROSOFT}.QMoE")
BAND_WEIGHTS = 1 << 22
"""A large matrix is dequantized in bands of rows, each of about this many weights."""


@dataclass(frozen=True)
class Quantized:
    """A matrix of `[rows, columns]`, in blocks along its rows."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor | None
    """Each column's block, if the columns were reordered."""
    rows: int
    columns: int
    bits: int
    block: int

    @classmethod
    def of(cls, node: Node, groups: Tensor | None = None) -> "Quantized":
        """From inputs 1 to 3 and the attributes, which our operators share with `MatMulNBits`."""
        sizes = (node.attribute(name, 4) for name in ("N", "K", "bits", "block_size"))
        return cls(node.input(1), node.input(2), node.optional(3), groups, *sizes)

    @property
    def attributes(self) -> dict[str, int]:
        return {"N": self.rows, "K": self.columns, "bits": self.bits, "block_size": self.block}

    @property
    def packed_zeros(self) -> Tensor | None:
        return self.zeros if self.zeros and self.zeros.dtype == ir.DataType.UINT8 else None

    def bands(self) -> list[tuple[int, int]]:
        size = math.ceil(self.rows / math.ceil(self.rows * self.columns / BAND_WEIGHTS))
        return [(start, min(start + size, self.rows)) for start in range(0, self.rows, size)]

    def band(self, start: int, end: int) -> Tensor:
        return self.dequantize(self.codes.builder.arange(end, start))

    def dequantize(self, picked: Tensor) -> Tensor:
        """Some rows, as `[len(picked), columns]`."""
        builder, rows, columns, block = self.codes.builder, self.rows, self.columns, self.block
        zeros, groups = self.zeros, self.groups
        packed_zeros = self.packed_zeros and self.packed_zeros.reshape(rows, -1)
        blocks = math.ceil(columns / block)
        packed = self.codes.reshape(rows, blocks * block * self.bits // 8)
        scales = self.scales.reshape(rows, blocks)

        def gather(scales: Tensor) -> Tensor:
            layout = {"bits": self.bits, "block_size": block, "gather_axis": 0, "quantize_axis": 1}
            # An older kernel misreads packed zero points, and lacks two bits.
            if (packed_zeros or self.bits == 2) and has_older_runtime():
                weights = looked_up(packed, picked, scales, packed_zeros, self.bits, block)
            else:
                weights = packed.op(GATHER, picked, scales, packed_zeros, **layout)
            return weights.slice(1, 0, columns) if columns % block else weights

        if groups is None and (zeros is None or packed_zeros):
            return gather(scales)
        # The kernel that unpacks knows neither float zero points nor reordered groups.
        group_of = groups.slice(0, 0, columns) if groups else builder.arange(columns) // block

        def spread(per_block: Tensor) -> Tensor:
            own = per_block.reshape(rows, blocks).op("Gather", picked)
            return own.op("Gather", group_of, axis=1)

        levels = gather(builder.full(scales.shape, 1, scales.dtype))
        return (levels + (2 ** (self.bits - 1) - spread(zeros) if zeros else 0)) * spread(scales)


def looked_up(
    packed: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int
) -> Tensor:
    """`GatherBlockQuantized` over the rows of a matrix of bytes, by a table of what each holds."""
    builder, rows = packed.builder, indices.flat()
    count, blocks, columns = rows.shape, scales.size(1), packed.size(1) * (8 // bits)
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (2**bits - 1)

    def unpacked(stored: Tensor, zero: int) -> Tensor:
        table = builder.constant(codes - zero, scales.dtype)
        return table.op("Gather", stored.op("Gather", rows).cast(ir.DataType.INT32)).rows(1)

    levels, spare = unpacked(packed, 0 if zeros else 2 ** (bits - 1)), blocks * block - columns
    if is_ragged := isinstance(spare, Tensor) or spare > 0:
        levels = levels.op("Pad", builder.sizes(0, spare), None, builder.sizes(1))
    levels = levels.reshape(count, blocks, block)
    if zeros:
        levels -= unpacked(zeros, 0).slice(1, 0, blocks).unsqueeze(2)
    weights = (levels * scales.op("Gather", rows).unsqueeze(2)).rows(1)
    return (weights.slice(1, 0, columns) if is_ragged else weights).reshape(indices.shape, columns)


def is_quantized(graph: ir.Graph) -> bool:
    return any(operator_of(node) in _IN_BLOCKS for node in graph.all_nodes())


def obstacle(matmul_nbits: Node) -> str | None:
    """Why the node's weights cannot be read, if they cannot."""
    weights = Quantized.of(matmul_nbits, matmul_nbits.optional(4))
    if matmul_nbits.attribute("weight_prepacked") or weights.bits not in (2, 4, 8):
        return "has a gradient rule only for plainly packed 2, 4 and 8 bits"
    if weights.groups and weights.packed_zeros:
        return "has g_idx with packed zero points, which the runtime ignores"
    return None
