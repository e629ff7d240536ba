"""Giving runs of integer operators the gradient of the float operator that they stand for.

The operators that make integers have no rule of their own, so a run that is not recognised here
blocks the gradient with an error.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.rules.integers import FAKE_QUANTIZE, kernel_weights, scaled
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.quantization.integers import (
    IntegerMatMul,
    dynamic_quantizer,
    integer_matmul,
    made_with,
    padded,
)

QATTENTION_OTHERS = (2, 5, 8)
"""Where `QAttention` has the bias, the mask and the past, which follow `Attention`'s weight."""


def straight_through(node: ir.Node) -> editing.Rewrite | None:
    """The same values, from operators that treat rounding as the identity in their gradient."""
    matmul = integer_matmul(node)
    if matmul is not None and matmul.attends:
        return lambda view: _as_attention(view, matmul)
    if matmul is not None and matmul.first is not node:
        return lambda view: [_as_one_operator(view.builder, matmul)]
    quantizer = _quantizer_undone_by(node) if node.op_type == "DequantizeLinear" else None
    return None if quantizer is None else lambda view: [_rounded(Node(view.builder, quantizer))]


def float_weight(builder: Builder, matmul: IntegerMatMul) -> Tensor:
    """The second operand of the float operator that the matmul stands for."""
    if quantizer := dynamic_quantizer(matmul.levels, matmul.scale, matmul.zero):
        return _rounded(Node(builder, quantizer))
    levels, scale = Tensor(builder, matmul.levels), Tensor(builder, matmul.scale)
    zero = _optional(builder, matmul.zero)
    return (kernel_weights if matmul.convolves else scaled)(levels, scale, zero)


def _as_one_operator(builder: Builder, matmul: IntegerMatMul) -> Tensor:
    bias = _optional(builder, matmul.bias)
    if not matmul.convolves and not made_with(matmul.levels, "DynamicQuantizeLinear"):
        stored = (_optional(builder, v) for v in (matmul.levels, matmul.scale, matmul.zero))
        return Tensor(builder, matmul.x).op(f"{MICROSOFT}.DynamicQuantizeMatMul", *stored, bias)
    x, weight = _rounded(Node(builder, matmul.first)), float_weight(builder, matmul)
    if matmul.convolves:
        return x.op("Conv", weight, **_attributes(matmul.kernel))
    return x @ weight + (bias or 0)


def _as_attention(node: Node, matmul: IntegerMatMul) -> list[Tensor]:
    x, weight = _rounded(Node(node.builder, matmul.first)), float_weight(node.builder, matmul)
    inputs = [x, weight, *map(node.optional, QATTENTION_OTHERS)]
    return node.builder.emit(
        f"{MICROSOFT}.Attention", inputs, len(node.outputs), **_attributes(node.source)
    )


def _rounded(quantizer: Node) -> Tensor:
    x = quantizer.input(0)
    rounded = x.op(FAKE_QUANTIZE, *quantizer.inputs[1:], **_attributes(quantizer.source))
    # Nothing infers the shape of an operator of ours, so a reshape states it.
    return rounded if x.rank is None else rounded.reshape(x.op("Shape"))


def _quantizer_undone_by(node: ir.Node) -> ir.Node | None:
    levels, scale, zero = padded(node, 3)
    # PyTorch's exporter casts the levels to the type that they already have.
    while (cast := made_with(levels, "Cast")) and _types(cast.inputs[0], levels) == 1:
        levels = cast.inputs[0]
    quantizer = dynamic_quantizer(levels, scale, zero) or made_with(levels, "QuantizeLinear")
    if quantizer is None or _types(quantizer.inputs[0], node.outputs[0]) != 1:
        return None
    if quantizer.op_type == "DynamicQuantizeLinear":
        return quantizer
    same_grid = all(map(_equal, padded(quantizer, 3)[1:], (scale, zero))) and all(
        quantizer.attributes.get_int(name, default) == node.attributes.get_int(name, default)
        for name, default in (("axis", 1), ("block_size", 0))
    )
    return quantizer if same_grid else None


def _equal(a: ir.Value | None, b: ir.Value | None) -> bool:
    if a is None or b is None or a.const_value is None or b.const_value is None:
        return a is b
    return np.array_equal(a.const_value.numpy(), b.const_value.numpy())


def _types(*values: ir.Value | None) -> int:
    return len({value.dtype for value in values if value is not None})


def _optional(builder: Builder, value: ir.Value | None) -> Tensor | None:
    return None if value is None else Tensor(builder, value)


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}
