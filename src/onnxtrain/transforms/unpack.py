"""Turning a packed weight into a float one, so that it can be trained."""

import re

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.autodiff.rules.quantized import dequantize
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.editing import add_weight, detach
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder, Node
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import label_of, operator_of
from onnxtrain.transforms.weights import Weight


def unpack(graph: ir.Graph, weight: Weight) -> ir.Value:
    """Give every user of the packed weight the same float one. The caller prunes the graph."""
    products = [node for node in weight.users if node.op_type == "MatMulNBits"]
    contents = dequantized((products or weight.users)[0])
    name = re.sub(r"_(Q\d|DQ_|quantized).*$", "", name_of(weight.value))
    while name in graph.initializers:
        name += "_float"
    value = add_weight(graph, name, np.ascontiguousarray(contents.T) if products else contents)
    for node in weight.users:
        steps = _with_float_weight(node, value, transposed=bool(products))
        old, new = node.outputs[0], steps[-1].outputs[0]
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
        graph.insert_before(node, steps)
        graph.remove(node, safe=True)
    return value


def dequantized(node: ir.Node) -> Array:
    """The float matrix that a quantized operator stands for; `[N, K]` for `MatMulNBits`."""
    builder = Builder(OPSET)
    view = Node(builder, node)
    attributes = {name: view.attribute(name) for name in node.attributes}
    inputs = [view.optional(index) for index in range(len(node.inputs))]
    if node.op_type == "GatherBlockQuantized":
        rows = tensor_of(view.input(2).value).shape.numpy()[view.attribute("gather_axis", 0)]
        inputs[1] = builder.arange(rows)
    try:
        if node.op_type == "MatMulNBits":
            return evaluate(dequantize(view, 0, view.attribute("N")))
        return evaluate(builder.emit(operator_of(node), inputs, **attributes)[0])
    except UnsupportedError as error:
        raise OnnxTrainError(
            f"{node.op_type} ({label_of(node)}) {error}. Quantize the model again without that."
        ) from error
    finally:
        detach(builder.nodes)


def _with_float_weight(node: ir.Node, weight: ir.Value, *, transposed: bool) -> list[ir.Node]:
    steps: list[ir.Node] = []
    scope = (node.name or "").rpartition("/")[0] or name_of(node.outputs[0])

    def add(op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        output = ir.Value(name=f"{name_of(node.outputs[0])}/{op_type}")
        name = f"{scope}/{op_type}_float"
        steps.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    if node.op_type == "MatMulNBits":
        product = add("MatMul", node.inputs[0], weight)
        if len(node.inputs) > 5 and node.inputs[5] is not None:
            add("Add", product, node.inputs[5])
    elif node.op_type == "GatherBlockQuantized":
        table = add("Transpose", weight) if transposed else weight
        add("Gather", table, node.inputs[1], axis=node.attributes.get_int("gather_axis", 0))
    else:
        add("Identity", weight)
    return steps
