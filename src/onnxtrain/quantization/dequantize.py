"""Turning a quantized weight into a float one, so that it can be trained."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.autodiff.rules.experts import LAYERS, QMOE, layers_of
from onnxtrain.autodiff.rules.quantized import decode, weights_of
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.editing import add_weight, detach
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import MICROSOFT, label_of, made_by, operator_of
from onnxtrain.ops.quantized import Quantized
from onnxtrain.quantization import qoperators
from onnxtrain.quantization.integers import (
    BLOCKED,
    IntegerMatMul,
    integer_matmuls,
    lookup_dequantizer,
    padded,
)
from onnxtrain.quantization.straight_through import QATTENTION_OTHERS, float_weight
from onnxtrain.weights.selection import Weight

_Add = Callable[..., ir.Value]


def dequantize(graph: ir.Graph, weight: Weight) -> ir.Value:
    """Give every user of the quantized weight the same float one. The caller prunes the graph."""
    if operator_of(weight.users[0]) == QMOE:
        return _float_experts(graph, weight.users[0])[weight.value]
    if any(operator_of(node) in qoperators.OPERATORS for node in weight.users):
        for node in weight.value.consumers():
            if operator_of(node) in qoperators.OPERATORS:
                qoperators.expose_float_operator(node)
        weight = replace(weight, users=tuple(weight.value.consumers()))
    matmuls = {matmul.kernel: matmul for matmul in integer_matmuls(graph)}
    users = sorted(weight.users, key=lambda node: node.op_type != "MatMulNBits")
    contents = _operand(users[0], matmuls.get(users[0]))
    name = re.sub(r"_(Q\d|DQ_|quantized|Bnb4).*$", "", name_of(weight.value))
    value = add_weight(graph, _freed(graph, name), np.ascontiguousarray(contents))
    for node in users:
        matmul = matmuls.get(node)
        own = contents if node is users[0] else _operand(node, matmul)
        flipped = not np.array_equal(own, contents)
        if flipped and not np.array_equal(own, contents.T):
            raise OnnxTrainError(
                f"{weight.name} cannot be trained, because {label_of(users[0])} and "
                f"{label_of(node)} dequantize it differently. Leave it out of what you train."
            )
        _replace(graph, node, matmul, value, flipped=flipped)
    return value


def dequantized(node: ir.Node) -> Array:
    """The float matrix that a quantized operator stands for; `[N, K]` for a matmul."""
    return _evaluated(node, lambda builder: _dequantize(Node(builder, node)))


def _float_experts(graph: ir.Graph, node: ir.Node) -> dict[ir.Value, ir.Value]:
    """Put an `MoE` in the place of a `QMoE`, once. Both of its matrices become float ones."""
    floats: dict[ir.Value, ir.Value] = node.meta.setdefault("floats", {})
    if floats:
        return floats
    given, inputs = padded(node, 8), list(node.inputs[:2])
    for number, (matrix, _, _, bias) in enumerate(LAYERS[QMOE]):
        codes = given[matrix]
        assert codes is not None
        contents = _evaluated(node, functools.partial(_stacked, node, number))
        name = _freed(graph, name_of(codes).replace(".qweight", ".weight"))
        floats[codes] = add_weight(graph, name, contents)
        inputs += [floats[codes], given[bias]]
    kept = (
        "k",
        "swiglu_fusion",
        "swiglu_limit",
        *(f"activation_{n}" for n in ("type", "alpha", "beta")),
    )
    attributes = {name: node.attributes[name].value for name in kept if name in node.attributes}
    attributes["normalize_routing_weights"] = 1  # The quantized kernel always does.
    mixture = ir.node("MoE", inputs, attributes, domain=MICROSOFT, name=node.name)
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], [mixture], node.outputs, mixture.outputs
    )
    return floats


def _stacked(node: ir.Node, number: int, builder: Builder) -> Tensor:
    (codes, scales, zeros, _), sizes = layers_of(Node(builder, node))[number]
    assert codes is not None and scales is not None
    weights = Quantized(codes, scales, zeros, None, *sizes.values())
    return weights.band(0, weights.rows).reshape(codes.span(0, 2), weights.columns)


def _freed(graph: ir.Graph, name: str) -> str:
    """A name that no value has. The quantizer gives a bias's own name to its dequantized value."""
    fixed = {*graph.initializers, *(value.name for value in [*graph.inputs, *graph.outputs])}
    while name in fixed:
        name += "_float"
    for value in made_by(graph):
        if value.name == name:
            value.name = f"{name}/dequantized"
    return name


def _operand(node: ir.Node, matmul: IntegerMatMul | None) -> Array:
    """The weight as the float operator in this node's place reads it."""
    if matmul is not None:
        return _evaluated(node, lambda builder: float_weight(builder, matmul))
    return dequantized(node).T if node.op_type in BLOCKED else dequantized(node)


def _evaluated(node: ir.Node, build: Callable[[Builder], Tensor]) -> Array:
    builder = Builder(OPSET)
    try:
        return evaluate(build(builder))
    except UnsupportedError as error:
        raise OnnxTrainError(
            f"{node.op_type} ({label_of(node)}) {error}. Quantize the model again without that."
        ) from error
    finally:
        detach(builder.nodes)


def _dequantize(node: Node) -> Tensor:
    source, builder = node.source, node.builder
    if source.op_type == "MatMulNBits":
        return weights_of(node).band(0, node.attribute("N"))
    if source.op_type == "MatMulBnb4":
        return decode(node)
    inputs = [node.optional(index) for index in range(len(source.inputs))]
    if source.op_type == "GatherBlockQuantized":
        rows = tensor_of(node.input(2).value).shape.numpy()[node.attribute("gather_axis", 0)]
        inputs[1] = builder.arange(rows)
    elif after := lookup_dequantizer(source):
        source, inputs = after, [node.input(0), *Node(builder, after).inputs[1:]]
    elif source.op_type != "DequantizeLinear":
        raise UnsupportedError("cannot be dequantized, since its activations stay integers")
    return builder.emit(operator_of(source), inputs, **_attributes(source))[0]


def _replace(
    graph: ir.Graph,
    node: ir.Node,
    matmul: IntegerMatMul | None,
    weight: ir.Value,
    *,
    flipped: bool,
) -> None:
    last = matmul.last if matmul else lookup_dequantizer(node) or node
    stem, steps = name_of(last.outputs[0]), list[ir.Node]()
    scope = (node.name or "").rpartition("/")[0] or stem

    def add(operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        domain, _, op_type = operator.rpartition(".")
        output = ir.Value(name=f"{stem}/{op_type}")
        name = f"{scope}/{op_type}_float"
        steps.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=name)
        )
        return output

    _in_float(node, matmul, add("Transpose", weight) if flipped else weight, add)
    steps[-1].resize_outputs(len(last.outputs))
    for old, new in zip(last.outputs, steps[-1].outputs, strict=True):
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
    graph.insert_before(last, steps)
    graph.remove(last, safe=True)


def _in_float(node: ir.Node, matmul: IntegerMatMul | None, weight: ir.Value, add: _Add) -> ir.Value:
    if matmul is not None and matmul.attends:
        others = [padded(node, 9)[index] for index in QATTENTION_OTHERS]
        return add(f"{MICROSOFT}.Attention", matmul.x, weight, *others, **_attributes(node))
    if matmul is not None and matmul.convolves:
        return add("Conv", matmul.x, weight, **_attributes(node))
    if matmul is not None or node.op_type in BLOCKED:
        x, bias = (matmul.x, matmul.bias) if matmul else padded(node, 6)[::5]
        result = add("MatMul", x, weight)
        return result if bias is None else add("Add", result, bias)
    if node.op_type == "DequantizeLinear":
        return add("Identity", weight)
    axis = node.attributes.get_int("axis" if node.op_type == "Gather" else "gather_axis", 0)
    return add("Gather", weight, node.inputs[1], axis=axis)


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}
