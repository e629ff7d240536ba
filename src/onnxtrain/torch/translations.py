"""Operators that PyTorch's exporter writes wrongly, or in a form that overflows."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset21 as op


def _floor_division(a: Any, b: Any) -> Any:
    """Of sizes. ONNX's division rounds towards zero."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.floordiv: _floor_division,
    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
}
