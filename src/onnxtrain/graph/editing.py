"""Changing a graph in place."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import INTERNAL, MICROSOFT, bodies, free_values, nodes_for, reads

Rewrite = Callable[[Node], Sequence[Tensor | None]]


def rewrite(node: ir.Node, build: Rewrite, opset: int) -> list[ir.Node]:
    """Put what `build` makes in the node's place, under the same names. Returns the new nodes."""
    graph = node.graph
    assert graph is not None
    added = stand_ins(node, build, opset)
    insert(added, graph, before=node)
    made = {value.name: value for new in added for value in new.outputs}
    for output in node.outputs:
        if output.name in made:
            output.replace_all_uses_with(made[output.name], replace_graph_outputs=True)
    detach([node])
    graph.remove(node, safe=True)
    return added


def stand_ins(node: ir.Node, build: Rewrite, opset: int) -> list[ir.Node]:
    """New nodes that compute the node's outputs, under the same names."""
    builder = Builder(opset)
    results: list[ir.Value] = []
    for output, tensor in zip(node.outputs, build(Node(builder, node)), strict=False):
        # The readers of an earlier stand-in's only output still point at what it stands in for.
        # Our own operators are given only the outputs that are wanted.
        is_read = output.uses() or output.is_graph_output() or len(node.outputs) == 1
        is_read = is_read or node.domain == INTERNAL
        if tensor is None or not is_read:
            continue
        while tensor.value.producer() not in builder.nodes or tensor.value in results:
            tensor = tensor.op("Identity")
        tensor.value.name = output.name
        if output.shape is not None:
            tensor.value.shape = output.shape
        results.append(tensor.value)
    fresh = set(builder.nodes)
    given = {value for new in fresh for value in reads(new) if value.producer() not in fresh}
    # An expansion's own order is what lets each band go before the next is made.
    needed = nodes_for(results, given, pace=builder.nodes if node.domain == INTERNAL else ())
    detach(fresh.difference(needed))
    for new in needed:
        new.name = f"{node.name or node.op_type}/{new.name}"
    return needed


def insert(nodes: Sequence[ir.Node], graph: ir.Graph, before: ir.Node | None = None) -> None:
    """Add a builder's nodes to a graph, with the constants that they read."""
    for value in free_values(nodes):
        if value.const_value is not None and value.graph is None:
            graph.register_initializer(value)
    if before is None:
        graph.extend(nodes)
    else:
        graph.insert_before(before, nodes)


def detach(nodes: Iterable[ir.Node]) -> None:
    """Stop discarded nodes from counting as users of their inputs."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        for body in bodies(node):
            detach(body)


def add_weight(graph: ir.Graph, name: str, contents: Array) -> ir.Value:
    tensor = ir.Tensor(contents, name=name)
    value = ir.val(name, tensor.dtype, contents.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def set_outputs(graph: ir.Graph, outputs: Sequence[ir.Value]) -> None:
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and weights that no output depends on."""
    needed = nodes_for(graph.outputs)
    used = set(free_values(needed, graph.outputs))
    unused = set(graph).difference(needed)
    detach(unused)
    graph.remove(unused, safe=True)
    for name, value in list(graph.initializers.items()):
        if value not in used:
            if value in graph.inputs:
                graph.inputs.remove(value)
            del graph.initializers[name]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]


def allow_fused_operators(model: ir.Model) -> None:
    model.opset_imports.setdefault(MICROSOFT, 1)
