"""Cases for linear quantization. Differences cannot judge a straight-through gradient."""

import ml_dtypes
import numpy as np
import torch
from graphs import MICROSOFT

from rule_cases.case import Case, Const, normal, positive, random


def levels(*shape, dtype=np.int8):
    # Seven bits at most: without VNNI the runtime's int8 product saturates on more.
    info = ml_dtypes.iinfo(dtype)
    return random.integers(max(info.min, -64), min(info.max, 63) + 1, shape).astype(dtype)


def rounded_by_range(x):
    """`DynamicQuantizeLinear` and back, with the gradient of the identity."""
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    zero = round(-low / scale)
    return x + (((x / scale).round() + zero).clamp(0, 255).sub(zero) * scale - x).detach()


def dynamic_product(grid, dtype):
    weight, scale, zero = (
        levels(8, 5, dtype=dtype),
        positive(*grid),
        levels(*grid, dtype=dtype) // 8,
    )
    matrix = (weight.astype(np.float32) - zero) * scale
    return Case(
        f"{MICROSOFT}.DynamicQuantizeMatMul",
        [normal(2, 3, 8), Const(weight), Const(scale), Const(zero), normal(5)],
        note=f"{np.dtype(dtype)}, scales {grid}",
        reference=lambda x, bias: rounded_by_range(x) @ torch.tensor(matrix) + bias,
    )


def dequantize(shape, grid, dtype=np.int8, *, zero=True, **attributes):
    point = Const(levels(*grid, dtype=dtype)) if zero else None
    return Case(
        "DequantizeLinear",
        [Const(levels(*shape, dtype=dtype)), positive(*grid), point],
        attributes,
        note=f"{np.dtype(dtype)} {shape}, scales {grid}, zero {zero}, {attributes}",
    )


def fake_quantize(grid, dtype, spread, **attributes):
    """`spread` lays the scales out against an input of `[3, 4, 5]`."""
    info = ml_dtypes.iinfo(dtype)
    scale, zero = positive(*grid) / np.float32(info.max), levels(*grid, dtype=dtype)

    def reference(x):
        step, point = (torch.tensor(spread(np.asarray(a, np.float32))) for a in (scale, zero))
        level = (x.detach() / step).round() + point
        kept = level.clamp(info.min, info.max)
        return (kept - point) * step + (x - x.detach()) * (kept == level)

    return Case(
        "onnxtrain.FakeQuantize",
        [normal(3, 4, 5), Const(scale), Const(zero)],
        attributes,
        note=f"{np.dtype(dtype)}, scales {grid}",
        reference=reference,
    )


def through_float8(x):
    steps = x.detach() * 256
    rounded = steps.clamp(-448, 448).to(torch.float8_e4m3fn).float() / 256
    return rounded + (x - x.detach()) * (steps.abs() <= 448)


CASES = [
    dynamic_product((), np.uint8),
    dynamic_product((5,), np.int8),
    dequantize((3, 4), ()),
    dequantize((4,), (1,), np.uint8),
    dequantize((4,), (4,), np.int32, zero=False, axis=0),
    dequantize((2, 3, 4), (3,)),
    dequantize((2, 3, 3), (3,), np.uint8, axis=-1),
    dequantize((3, 7), (3, 2), block_size=4),
    dequantize((6, 2), (3, 2), ml_dtypes.int4, axis=0, block_size=2),
    Case(f"{MICROSOFT}.DequantizeLinear", [Const(levels(3, 4, dtype=np.int16)), positive()]),
    fake_quantize((), np.uint8, lambda a: a),
    fake_quantize((4,), np.int8, lambda a: a[:, None]),
    fake_quantize(
        (3, 4, 3), ml_dtypes.int4, lambda a: a.repeat(2, 2)[..., :5], axis=2, block_size=2
    ),
    Case("onnxtrain.FakeQuantize", [normal(3, 4)], note="dynamic", reference=rounded_by_range),
    Case(
        "onnxtrain.FakeQuantize",
        [
            normal(3, 4) * 2,
            Const(np.float32(1 / 256)),
            Const(np.zeros((), ml_dtypes.float8_e4m3fn)),
        ],
        note="float8",
        reference=through_float8,
    ),
]
