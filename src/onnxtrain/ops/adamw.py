"""AdamW: one formula for arrays and for graphs, and a kernel that makes a single pass."""

import ctypes
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.ops.library import kernels

Number = TypeVar("Number", float, Tensor)
Values = TypeVar("Values", Array, Tensor)


class Factors(NamedTuple):
    """Of one update. In a graph they are tensors."""

    beta1: Any
    beta2: Any
    step: Any
    epsilon: Any
    """These two include the bias corrections."""
    kept: Any
    """What weight decay leaves of a weight."""


def factors(
    lr: Number, beta1: Number, beta2: Number, epsilon: Number, weight_decay: Number, count: Number
) -> Factors:
    """PyTorch's rule, for the update with this `count`."""
    root = (1 - beta2**count) ** 0.5
    return Factors(
        beta1, beta2, lr * root / (1 - beta1**count), epsilon * root, 1 - lr * weight_decay
    )


def formula(
    k: Factors, parameter: Values, gradient: Values, mean: Values, square: Values
) -> list[Values]:
    """The next parameter and moments. A graph's factors may be in double precision."""

    def narrow(factor: Any) -> Any:
        return factor.cast(parameter.dtype) if isinstance(parameter, Tensor) else factor

    mean = mean * narrow(k.beta1) + gradient * narrow(1 - k.beta1)
    square = square * narrow(k.beta2) + gradient * narrow(1 - k.beta2) * gradient
    change = mean / (square**0.5 + narrow(k.epsilon)) * narrow(k.step)
    return [parameter * narrow(k.kept) - change, mean, square]


def update(k: Factors, parameter: Array, gradient: Array, mean: Array, square: Array) -> None:
    """In place, on flat pieces."""
    arrays = (parameter, gradient, mean, square)
    if (native := kernels()) and all(_is_flat(array, parameter.size) for array in arrays):
        native.functions.onnxtrain_adamw(
            *(ctypes.c_void_p(array.ctypes.data) for array in arrays),
            ctypes.c_int64(parameter.size),
            *map(ctypes.c_double, k),
        )
    else:
        parameter[:], mean[:], square[:] = formula(k, *arrays)


def _is_flat(array: Array, size: int) -> bool:
    return array.dtype == np.float32 and array.shape == (size,) and array.flags.carray
