"""Models made from a selection of nodes, which need not belong to one graph."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxtrain.graph.inference import IR_VERSION, value_info
from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.graph.walk import INTERNAL, free_values


def to_proto(
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    opsets: Mapping[str, int],
    *,
    name: str = "stage",
) -> onnx.ModelProto:
    """Values are joined by name. Whatever is read but neither made nor an input is a constant."""
    model = onnx.ModelProto(ir_version=IR_VERSION)
    for domain, version in opsets.items():
        if domain != INTERNAL:
            model.opset_import.add(domain=domain, version=version)
    if any(node.domain == INTERNAL for node in nodes):
        model.opset_import.add(domain=INTERNAL, version=1)
    graph = model.graph
    graph.name = name
    symbols: dict[str, str] = {}
    graph.input.extend(value_info(value, name_of(value), symbols) for value in inputs)
    graph.output.extend(value_info(value, name_of(value), symbols) for value in outputs)
    node_names = set()
    for node in nodes:
        proto = graph.node.add()
        ir.serde.serialize_node_into(proto, node)
        if proto.name in node_names:  # The runtime refuses a name that is used twice.
            proto.ClearField("name")
        node_names.add(proto.name)
    given = {value.name for value in inputs}
    for value in free_values(nodes, outputs):
        if value.name not in given and value.const_value is not None:
            graph.initializer.append(ir.serde.serialize_tensor(tensor_of(value)))
            graph.initializer[-1].name = name_of(value)
    return model
