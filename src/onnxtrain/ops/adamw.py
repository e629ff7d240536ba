"""One AdamW update of a flat piece of a parameter, in a single pass where there is a kernel."""

import ctypes

import numpy as np

from onnxtrain.arrays import Array
from onnxtrain.ops.library import kernels


def update(
    parameter: Array,
    gradient: Array,
    mean: Array,
    square: Array,
    *,
    betas: tuple[float, float],
    step: float,
    epsilon: float,
    kept: float,
) -> None:
    """`step` and `epsilon` include the bias corrections. Weight decay leaves `kept` of a weight."""
    arrays = (parameter, gradient, mean, square)
    if (native := kernels()) and all(_is_flat(array, parameter.size) for array in arrays):
        native.functions.onnxtrain_adamw(
            *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
            ctypes.c_int64(parameter.size),
            *map(ctypes.c_double, (*betas, step, epsilon, kept)),
        )
        return
    first, second = betas
    mean *= first
    mean += (1 - first) * gradient
    square *= second
    square += (1 - second) * gradient * gradient
    change = np.sqrt(square)
    change += epsilon
    np.divide(mean, change, out=change)
    change *= step
    if kept != 1:
        parameter *= kept
    parameter -= change


def _is_flat(array: Array, size: int) -> bool:
    return array.dtype == np.float32 and array.shape == (size,) and array.flags.carray
