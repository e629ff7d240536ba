"""Linear quantization. Rounding passes a gradient straight through, and saturation stops it."""

import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import INT64, Node, Tensor
from onnxtrain.graph.walk import INTERNAL, MICROSOFT

FAKE_QUANTIZE = f"{INTERNAL}.FakeQuantize"
"""`QuantizeLinear` and back. With no scale it is `DynamicQuantizeLinear` and back."""


def scaled(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (levels.cast(scale.dtype) - (zero.cast(scale.dtype) if zero else 0)) * scale


def kernel_weights(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """A convolution's weights, whose scales and zero points run over the first axis."""
    return scaled(levels, _along(scale, levels, 0), zero and _along(zero, levels, 0))


@formula(f"{MICROSOFT}.DynamicQuantizeMatMul", keep_kernel=True, settings=[2, 3])
def dynamic_quantize_matmul(node: Node) -> list[Tensor]:
    x, levels, scale = node.inputs[:3]
    return [x @ scaled(levels, scale, node.optional(3)) + (node.optional(4) or 0)]


@formula("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear", keep_kernel=True, settings=[0, 1, 2])
def dequantize_linear(node: Node) -> list[Tensor]:
    # A gradient goes on into the levels, so that whatever made them can refuse it.
    levels, (scale, zero) = node.input(0), _grid(node)
    wide = scaled(levels, scale.cast(ir.DataType.FLOAT), zero)
    return [wide.reshape_like(levels).cast(node.output.dtype)]


@formula(FAKE_QUANTIZE, keep_kernel=True)
def fake_quantize(node: Node) -> list[Tensor]:
    x, *grid = node.inputs
    if not grid:
        levels, *grid = node.builder.emit("DynamicQuantizeLinear", [x], 3)
    else:
        attributes = {name: node.attribute(name) for name in node.source.attributes}
        levels = x.op("QuantizeLinear", *grid, **attributes)
    layout = {name: node.attribute(name) for name in ("axis", "block_size")}
    return [levels.op("DequantizeLinear", *grid, **layout).cast(x.dtype)]


@gradient(FAKE_QUANTIZE, settings=[1, 2])
def unless_saturated(node: Node, dy: Tensor) -> Gradients:
    if not node.optional(1):
        return dy  # A dynamic range holds every value.
    scale, zero = _grid(node)
    point, declared = node.optional(2), node.attribute("output_dtype") or ir.DataType.UINT8
    stored = point.dtype if point else ir.DataType(declared)
    wide = ir.DataType.FLOAT
    levels = node.input(0).cast(wide) / scale.cast(wide)
    if stored.is_integer():
        levels = levels.op("Round") + (zero.cast(wide) if zero else 0)
    inside = (levels >= float(stored.min)) & (levels <= float(stored.max))
    return inside.reshape_like(dy).where(dy, 0)


def _grid(node: Node) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point, laid out to broadcast against the first input."""
    x, zero = node.input(0), node.optional(2)
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)

    def spread(values: Tensor) -> Tensor:
        if not block:
            return _along(values, x, axis)
        return values.op("Gather", node.builder.arange(x.size(axis)) // block, axis=axis)

    # Types narrower than a byte have few kernels, so zero points are moved as floats.
    return spread(node.input(1)), zero and spread(zero.cast(ir.DataType.FLOAT))


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or one for each position on an axis of `x`."""
    if values.rank == 0:
        return values
    after = x.span(axis, None).op("Shape").op("Max", 1) - 1
    return values.reshape(-1, x.builder.full(after, 1, INT64))
