"""Recognising the runs of integer operators that quantizers write in place of a float one."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.quantization import qoperators  # noqa: F401 (It declares their weights.)
from onnxtrain.weights.selection import Weight, weights_of

BLOCKED = ("MatMulNBits", "MatMulBnb4")
"""Matmuls that store their weight in blocks, as `[N, K]`."""
_QDQ = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class IntegerMatMul:
    """Stands for a matmul or convolution of a float `x` with `(levels - zero) * scale`."""

    first: ir.Node
    """Reads `x`, and quantizes it by its range."""
    kernel: ir.Node
    last: ir.Node
    """Makes the float result."""
    levels: ir.Value
    scale: ir.Value
    zero: ir.Value | None
    bias: ir.Value | None = None

    @property
    def x(self) -> ir.Value:
        value = self.first.inputs[0]
        assert value is not None
        return value

    @property
    def convolves(self) -> bool:
        return self.kernel.op_type == "ConvInteger"

    @property
    def attends(self) -> bool:
        """Whether the matmul is the projection inside a fused attention."""
        return self.kernel.op_type == "QAttention"


def integer_matmul(last: ir.Node) -> IntegerMatMul | None:
    """The matmul whose float result this node makes, if there is one."""
    if last.op_type == "DynamicQuantizeMatMul":
        _, levels, scale, zero, bias = padded(last, 5)
        assert levels is not None and scale is not None
        return IntegerMatMul(last, last, last, levels, scale, zero, bias)
    if last.op_type == "MatMulIntegerToFloat":
        x, levels, x_scale, scale, x_zero, zero, bias = padded(last, 7)
        assert levels is not None and scale is not None
        first = dynamic_quantizer(x, x_scale, x_zero)
        return IntegerMatMul(first, last, last, levels, scale, zero, bias) if first else None
    if last.op_type == "QAttention":
        x, levels, bias, x_scale, scale, _, x_zero, zero = padded(last, 8)
        assert levels is not None and scale is not None
        first = dynamic_quantizer(x, x_scale, x_zero)
        return IntegerMatMul(first, last, last, levels, scale, zero, bias) if first else None
    if last.op_type == "Mul":
        return _rescaled(last, *last.inputs) or _rescaled(last, *last.inputs[::-1])
    return None


def integer_matmuls(graph: ir.Graph) -> list[IntegerMatMul]:
    return [matmul for node in graph if (matmul := integer_matmul(node))]


def dynamic_quantizer(
    levels: ir.Value | None, scale: ir.Value | None, zero: ir.Value | None
) -> ir.Node | None:
    """The `DynamicQuantizeLinear` whose three outputs these are."""
    node = made_with(levels, "DynamicQuantizeLinear")
    return node if node is not None and tuple(node.outputs) == (levels, scale, zero) else None


def lookup_dequantizer(gather: ir.Node) -> ir.Node | None:
    """The `DequantizeLinear` that follows a look-up in a table with one scale."""
    users = gather.outputs[0].consumers() if gather.op_type == "Gather" else ()
    if len(users) != 1 or users[0].op_type != "DequantizeLinear":
        return None
    levels, scale, _ = padded(users[0], 3)
    single = scale is not None and scale.const_value is not None and scale.const_value.size == 1
    return users[0] if levels is gather.outputs[0] and single else None


def layer_weights(graph: ir.Graph) -> list[Weight]:
    """`weights_of`, with the integer tables and without the scales that only a pattern shows."""
    scales = {matmul.scale for matmul in integer_matmuls(graph)}
    weights = {w.value: w for w in weights_of(graph) if w.value not in scales}
    for node in graph:
        table = node.inputs[0] if lookup_dequantizer(node) else None
        if table is not None and table.is_initializer():
            weight = weights.get(table) or Weight(
                table, name_of(table), is_quantized=True, users=()
            )
            weights[table] = replace(weight, users=tuple(dict.fromkeys([*weight.users, node])))
    order = {node: index for index, node in enumerate(graph.all_nodes())}
    return [
        replace(weight, name=_name(weight))
        for weight in sorted(weights.values(), key=lambda weight: order.get(weight.users[0], 0))
    ]


def made_with(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def padded(node: ir.Node, count: int) -> list[ir.Value | None]:
    """The first inputs, with None for those that are left out."""
    return [*node.inputs, *[None] * count][:count]


def _name(weight: Weight) -> str:
    """Without the quantizer's suffix, and after its layer where the exporter only numbered it."""
    user = weight.users[0]
    while user.op_type in _QDQ and (after := user.outputs[0].consumers()):
        user = after[0]
    scope = (user.name or "").strip("/").split("/")[:-1]
    if scope and weight.name.startswith("onnx::"):
        return ".".join([*scope, "weight" if len(tensor_of(weight.value).shape) > 1 else "bias"])
    return weight.name.removesuffix("_quantized").removesuffix("_Bnb4")


def _rescaled(
    last: ir.Node, sums: ir.Value | None, factor: ir.Value | None
) -> IntegerMatMul | None:
    """`Cast(MatMulInteger(...)) * (x_scale * scale)`, or the same of `ConvInteger`."""
    cast, scales = made_with(sums, "Cast"), made_with(factor, "Mul")
    if cast is None or scales is None or cast.attributes.get_int("to") != ir.DataType.FLOAT:
        return None
    if (kernel := made_with(cast.inputs[0], "MatMulInteger", "ConvInteger")) is None:
        return None
    x, levels, x_zero, zero = padded(kernel, 4)
    for x_scale, scale in (scales.inputs, scales.inputs[::-1]):
        if first := dynamic_quantizer(x, x_scale, x_zero):
            assert levels is not None and scale is not None
            matmul = IntegerMatMul(first, kernel, last, levels, scale, zero)
            return matmul if _scales_the_weight(matmul) else None
    return None


def _scales_the_weight(matmul: IntegerMatMul) -> bool:
    """Whether there is one scale, or one for each output channel, and not one for each row."""
    if dynamic_quantizer(matmul.levels, matmul.scale, matmul.zero):
        return True
    if matmul.scale.shape is None or matmul.levels.shape is None:
        return False
    shape, rank = tuple(matmul.scale.shape), len(matmul.levels.shape)
    if matmul.convolves:
        return len(shape) <= rank and all(
            size == 1 for axis, size in enumerate(shape, rank - len(shape)) if axis != 1
        )
    return len(shape) <= 1 and rank >= 2
