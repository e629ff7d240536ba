"""The QOperator format, as the float operators that it stands for.

Each becomes its float operator between `DequantizeLinear` and `QuantizeLinear`. A ReLU that the
quantizer folded into an output's range is then a saturation, which stops the gradient.
"""

from typing import Any

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import MATMUL, Trait, declare
from onnxtrain.graph.walk import MICROSOFT, operator_of, reads

CONV, GEMM = "QLinearConv", f"{MICROSOFT}.QGemm"
LAYERS = (CONV, "QLinearMatMul", GEMM)
WEIGHT = 3
"""The input that holds a layer's weight."""

_BIASES = {CONV: 8, GEMM: 6}
_BINARY = [f"{MICROSOFT}.QLinear{name}" for name in ("Add", "Mul")]
_UNARY = [
    f"{MICROSOFT}.QLinear{name}"
    for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
]
_CONCAT, _WHERE = f"{MICROSOFT}.QLinearConcat", f"{MICROSOFT}.QLinearWhere"
OPERATORS = (*LAYERS, *_BINARY, *_UNARY, _CONCAT, _WHERE)

_MOVERS = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"),
    *("Split", "Slice", "Gather", "Pad", "MaxPool", "Resize"),
}
"""The quantizer runs these on the integers, whose scale they keep."""
_FIRST_OPSET_WITH_AXIS = 13

declare(*OPERATORS, settings=range(1 << 12))  # Whatever float they read is a scale.
declare(CONV, traits=MATMUL | Trait.CONVOLUTION, quantized=[WEIGHT, _BIASES[CONV]])
declare("QLinearMatMul", traits=MATMUL, quantized=[WEIGHT])
declare(GEMM, traits=MATMUL, quantized=[WEIGHT, _BIASES[GEMM]])
declare(*_BINARY, quantized=[0, 3])


def in_floats(node: ir.Node) -> editing.Rewrite | None:
    """For one of `OPERATORS`, or for a `DequantizeLinear` after nodes that only move integers."""
    if operator_of(node) in OPERATORS:
        return _between_quantizers
    if node.op_type != "DequantizeLinear" or any(size != 1 for size in reads(node)[1].shape or ()):
        return None
    mover = source = reads(node)[0].producer()
    while source is not None and operator_of(source) in _MOVERS:
        source = reads(source)[0].producer()
    is_moved = source is not None and source is not mover and source.op_type == "QuantizeLinear"
    return _dequantized_first if is_moved else None


def expose_float_operator(node: ir.Node) -> ir.Node:
    """Rewrite one node of a model that will be exported, and return its float operator."""
    graph, stem = node.graph, node.outputs[0].name
    assert graph is not None
    graph.opset_imports.setdefault(MICROSOFT, 1)
    added = editing.rewrite(node, _between_quantizers, graph.opset_imports[""])
    for number, new in enumerate(added):  # The builder's own names differ from run to run.
        new.name = f"{node.name or stem}_{new.op_type}_{number}"
        if new.outputs[0].name != stem:
            new.outputs[0].name = f"{stem}/{new.op_type}_{number}"
    return [new for new in added if new.op_type != "QuantizeLinear"][-1]


def _between_quantizers(node: Node) -> list[Tensor]:
    attributes = node.attributes
    op_type = node.source.op_type.removeprefix("QLinear").removeprefix("Q")
    if attributes.pop("channels_last", 0):
        raise UnsupportedError("has no gradient rule with channels_last")
    (x, *others), grid = _float_inputs(node)
    if attributes.pop("opset", _FIRST_OPSET_WITH_AXIS) < _FIRST_OPSET_WITH_AXIS:
        # Such a softmax runs over all the later axes.
        y = x.rows(attributes.get("axis", 1)).op(op_type, axis=-1).op("Reshape", x.op("Shape"))
    else:
        y = x.op(op_type, *others, **attributes)
    if (scale := node.optional(grid)) is None:
        return [y]
    zero = node.optional(grid + 1) or node.builder.constant(0, node.output.dtype)
    return [y.op("QuantizeLinear", scale, zero)]


def _float_inputs(node: Node) -> tuple[list[Tensor], int]:
    """The float operator's inputs, and which of the node's holds the result's scale."""
    operator = operator_of(node.source)
    if operator in LAYERS:
        return _layer_inputs(node), 7 if operator == GEMM else 6
    if operator == _CONCAT:
        return [_operand(node, first) for first in range(2, len(node.source.inputs), 3)], 0
    if operator == _WHERE:
        return [node.input(0), _operand(node, 1), _operand(node, 4)], 7
    firsts = (0, 3) if operator in _BINARY else (0,)
    return [_operand(node, first) for first in firsts], 3 * len(firsts)


def _layer_inputs(node: Node) -> list[Tensor]:
    operator = operator_of(node.source)
    axis = 0 if operator == CONV or node.attribute("transB") else -1
    inputs = [_operand(node, 0), _operand(node, WEIGHT, axis)]
    if bias := operator in _BIASES and node.optional(_BIASES[operator]):
        scale = node.input(1) * node.input(WEIGHT + 1) * node.attribute("alpha", 1.0)
        inputs.append(_dequantized(bias, scale, None, -1))
    return inputs


def _operand(node: Node, first: int, axis: int = 0) -> Tensor:
    return _dequantized(node.input(first), node.input(first + 1), node.optional(first + 2), axis)


def _dequantized(levels: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if all(size == 1 for size in scale.dims or ()):
        return levels.op("DequantizeLinear", scale, zero)
    domain = f"{MICROSOFT}." if levels.builder.opset < _FIRST_OPSET_WITH_AXIS else ""
    return levels.op(f"{domain}DequantizeLinear", scale, zero, axis=axis)


def _dequantized_first(node: Node) -> list[Tensor]:
    levels, *grid = node.inputs
    source = levels.value.producer()
    assert source is not None
    mover = Node(node.builder, source)
    inputs: list[Any] = list(map(mover.optional, range(len(source.inputs))))
    if source.op_type == "Pad":
        fill = mover.optional(2) or node.builder.constant(0, levels.dtype)
        inputs[2:3] = [fill.op("DequantizeLinear", *grid)]
    inputs[0] = inputs[0].op("DequantizeLinear", *grid)
    outputs = node.builder.emit(source.op_type, inputs, len(source.outputs), **mover.attributes)
    return [outputs[source.outputs.index(levels.value)]]
