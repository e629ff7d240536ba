"""Cases for block-quantized weights."""

import math

import ml_dtypes
import numpy as np
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal, positive, random


def _bytes(*shape):
    return random.integers(0, 256, shape, np.uint8)


def matmul_nbits(
    bits, zeros=None, *, columns=48, bias=False, groups=False, flat=False, frozen=False
):
    rows, block = 5, 16
    blocks = math.ceil(columns / block)
    points = {
        None: None,
        "packed": Const(_bytes(rows, math.ceil(blocks * bits / 8))),
        "flat packed": Const(_bytes(rows * math.ceil(blocks * bits / 8))),
        "float": positive(rows, blocks) * 2 ** (bits - 2),
    }[zeros]
    scales = normal(rows, blocks) / 2**bits
    order = random.permutation(np.arange(columns, dtype=np.int32) // block)
    return Case(
        f"{MICROSOFT}.MatMulNBits",
        [
            normal(2, 3, columns),
            Const(_bytes(rows, blocks, block * bits // 8)),
            Const(scales) if frozen else scales.ravel() if flat else scales,
            points,
            Const(order) if groups else None,
            normal(rows) if bias else None,
        ],
        {"K": columns, "N": rows, "bits": bits, "block_size": block},
        note=f"{bits} bits, zeros {zeros}, K {columns}, bias {bias}, g_idx {groups}"
        + (", frozen" if frozen else ""),
    )


def gather(bits, zeros):
    points = Const(_bytes(6, math.ceil(3 * bits / 8))) if zeros else None
    return Case(
        f"{MICROSOFT}.GatherBlockQuantized",
        [Const(_bytes(6, 48 * bits // 8)), ints([0, 5], [0, 2]), normal(6, 3), points],
        {"bits": bits, "block_size": 16},
        note=f"{bits} bits, zeros {zeros}",
        declarations=("static", "unknown"),  # The runtime refuses scales of symbolic shape.
    )


def matmul_bnb4(kind, rows, columns):
    count = rows * columns
    return Case(
        f"{MICROSOFT}.MatMulBnb4",
        [
            normal(2, 3, columns),
            Const(_bytes(math.ceil(count / 2))),
            positive(math.ceil(count / 16)),
        ],
        {"K": columns, "N": rows, "block_size": 16, "quant_type": kind},
    )


CASES = [
    # With frozen scales the rule applies, and otherwise the formula.
    *(matmul_nbits(bits, "packed", columns=40, bias=True, frozen=True) for bits in (4, 2, 8)),
    matmul_nbits(4, groups=True, frozen=True),
    *(matmul_nbits(bits, zeros) for bits in (2, 4, 8) for zeros in (None, "packed")),
    *(matmul_nbits(bits, "packed", columns=40, bias=True) for bits in (2, 4, 8)),
    *(matmul_nbits(bits, "float", columns=40) for bits in (2, 4)),
    matmul_nbits(4, "flat packed", flat=True),
    matmul_nbits(4, groups=True),
    matmul_nbits(4, "float", groups=True),
    *(gather(bits, zeros) for bits in (2, 4, 8) for zeros in (False, True)),
    Case(
        f"{MICROSOFT}.GatherBlockQuantized",
        [Const(random.integers(-8, 8, (6, 40)).astype(ml_dtypes.int4)), ints(1, 1), normal(6, 3)],
        {"block_size": 16},
        note="int4 elements, a partial block",
    ),
    *(matmul_bnb4(kind, *shape) for kind in (0, 1) for shape in ((6, 24), (5, 21))),
]
