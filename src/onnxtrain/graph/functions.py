"""The standard defines some operators by a function body, written in simpler ones."""

import itertools
from typing import Any

import onnx
import onnx_ir as ir

from onnxtrain.graph.expression import Node, Tensor, new_name
from onnxtrain.graph.inference import annotate, value_info
from onnxtrain.graph.walk import bodies

NEWEST_OPSET = 28
"""The newest that onnxruntime loads."""


def operators_with_bodies() -> set[str]:
    return {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= NEWEST_OPSET and _versions(schema)
    }


def expand(node: Node) -> list[Tensor | None] | None:
    """The node's outputs as its body computes them, or None if this form has no body."""
    proto = _body(node.source, node.builder.opset)
    if proto is None:
        return None
    # A body declares every output, but computes only those that the node asks for.
    declared, made = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name for name in declared if name in made]
    function = ir.serde.deserialize_function(proto)
    for formal, actual in itertools.zip_longest(function.inputs, node.source.inputs):
        for user, index in list(formal.uses()):
            user.replace_input_with(index, actual)
    for inner in list(function.all_nodes()):
        _bind_attributes(inner, node)
        for value in [*inner.outputs, *(x for body in bodies(inner) for x in body.inputs)]:
            value.name = value.name and new_name(value.name)
        inner.name = new_name(inner.op_type)
        if inner.op_type == "Constant" and not inner.outputs[0].is_graph_output():
            tensor = ir.convenience.get_const_tensor(inner.outputs[0])
            assert tensor is not None and inner.graph is not None
            inner.outputs[0].replace_all_uses_with(node.builder.constant(tensor.numpy()).value)
            inner.graph.remove(inner)
    nodes, outputs = list(function), iter(list(function.outputs))
    function.outputs.clear()
    function.remove(nodes)
    annotate(nodes, node.builder.opset)
    node.builder.nodes += nodes
    return [Tensor(node.builder, next(outputs)) if name in made else None for name in declared]


def _versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def _body(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset)  # Its stub lacks the functions.
    version = max((each for each in _versions(schema) if each <= opset), default=None)
    if version is None:
        return None
    if version in schema.function_opset_versions:
        serialized = schema.get_function_with_opset_version(version)
    else:
        types = [value_info(x, "", {}).type if x else onnx.TypeProto() for x in node.inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    body = onnx.FunctionProto.FromString(serialized)
    return body if body.node else None


def _bind_attributes(inner: ir.Node, caller: Node) -> None:
    """Give each attribute that refers to one of the caller's its value, or else its default."""
    for name, attribute in list(inner.attributes.items()):
        if attribute.ref_attr_name is None:
            continue
        del inner.attributes[name]
        given = caller.source.attributes.get(attribute.ref_attr_name)
        if given is None:
            schema = onnx.defs.get_schema(caller.source.op_type, caller.builder.opset)
            default = schema.attributes[attribute.ref_attr_name].default_value
            given = ir.serde.deserialize_attribute(default) if default.type else None
        if given is not None:
            inner.attributes[name] = ir.Attr(name, given.type, given.value)
