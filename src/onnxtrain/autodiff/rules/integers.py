"""Linear quantization. Rounding passes a gradient straight through, and saturation stops it."""

import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import INT64, Node, Tensor
from onnxtrain.graph.traits import MATMUL, Trait, declare
from onnxtrain.graph.walk import INTERNAL, MICROSOFT

_FLOAT = ir.DataType.FLOAT

DYNAMIC_MATMUL = f"{MICROSOFT}.DynamicQuantizeMatMul"
_DEQUANTIZERS = "DequantizeLinear", f"{MICROSOFT}.DequantizeLinear"
FAKE_QUANTIZE = f"{INTERNAL}.FakeQuantize"
"""`QuantizeLinear` and back. With no scale it is `DynamicQuantizeLinear` and back."""

# These have no rule of their own: `straight_through` replaces the runs that they are part of.
declare("QuantizeLinear", f"{MICROSOFT}.QuantizeLinear", settings=[1, 2])
declare("MatMulInteger", traits=MATMUL, quantized=[1])
declare("ConvInteger", traits=MATMUL | Trait.CONVOLUTION, quantized=[1])
declare(f"{MICROSOFT}.MatMulIntegerToFloat", traits=MATMUL, quantized=[1], settings=[2, 3])
declare(f"{MICROSOFT}.QAttention", traits=MATMUL | Trait.ATTENTION, quantized=[1], settings=[3, 4])


def scaled(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (levels.cast(scale.dtype) - (zero.cast(scale.dtype) if zero else 0)) * scale


def kernel_weights(levels: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """A convolution's weights, whose scales and zero points run over the first axis."""
    return scaled(levels, _along(scale, levels, 0), zero and _along(zero, levels, 0))


@formula(
    DYNAMIC_MATMUL, keep_kernel=True, settings=[2, 3], traits=MATMUL | Trait.LAYER, quantized=[1]
)
def dynamic_quantize_matmul(node: Node) -> list[Tensor]:
    x, levels, scale = node.inputs[:3]
    return [x @ scaled(levels, scale, node.optional(3)) + (node.optional(4) or 0)]


@formula(*_DEQUANTIZERS, keep_kernel=True, settings=[0, 1, 2], quantized=[0])
def dequantize_linear(node: Node) -> list[Tensor]:
    # A gradient goes on into the levels, so that whatever made them can refuse it.
    levels = node.input(0)
    return [scaled(levels, *_grid(node)).reshape_like(levels).cast(node.output.dtype)]


@formula(FAKE_QUANTIZE, keep_kernel=True)
def fake_quantize(node: Node) -> list[Tensor]:
    x, *grid = node.inputs
    if not grid:
        levels, scale, point = node.builder.emit("DynamicQuantizeLinear", [x], 3)
        return [levels.op("DequantizeLinear", scale, point)]
    if (stored := _stored_type(node)).is_integer():
        # In floats, since the runtime's optimizer breaks on int8 pairs beside a Reshape.
        levels = _unclipped(node).op("Clip", float(stored.min), float(stored.max))
    else:
        attributes = {name: node.attribute(name) for name in node.source.attributes}
        levels = x.op("QuantizeLinear", *grid, **attributes)
    return [scaled(levels, *_grid(node)).reshape_like(x).cast(x.dtype)]


@gradient(FAKE_QUANTIZE, settings=[1, 2])
def unless_saturated(node: Node, dy: Tensor) -> Gradients:
    if not node.optional(1):
        return dy  # A dynamic range holds every value.
    levels, stored = _unclipped(node), _stored_type(node)
    inside = (levels >= float(stored.min)) & (levels <= float(stored.max))
    return inside.reshape_like(dy).where(dy, 0)


def _stored_type(node: Node) -> ir.DataType:
    zero = node.optional(2)
    return zero.dtype if zero else ir.DataType(node.attribute("output_dtype") or ir.DataType.UINT8)


def _unclipped(node: Node) -> Tensor:
    """The levels of the input, before those out of range saturate."""
    scale, zero = _grid(node)
    steps = node.input(0).cast(_FLOAT) / scale
    return steps.op("Round") + (zero or 0) if _stored_type(node).is_integer() else steps


def _grid(node: Node) -> tuple[Tensor, Tensor | None]:
    """The scale and the zero point in float32, laid out to broadcast against the first input."""
    x, zero = node.input(0), node.optional(2)
    axis, block = node.attribute("axis", 1), node.attribute("block_size", 0)

    def spread(values: Tensor) -> Tensor:
        if not block:
            return _along(values, x, axis)
        return values.op("Gather", node.builder.arange(x.size(axis)) // block, axis=axis)

    return spread(node.input(1).cast(_FLOAT)), zero and spread(zero.cast(_FLOAT))


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """One value, or one for each position on an axis of `x`."""
    if values.rank == 0:
        return values
    after = x.span(axis, None).op("Shape").op("Max", 1) - 1
    return values.reshape(-1, x.builder.full(after, 1, INT64))
