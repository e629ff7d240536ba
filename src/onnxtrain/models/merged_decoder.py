"""Optimum's merged decoders: one `If` holds a model for the prompt and one for later tokens.

Only the first can be trained, since the second may have been traced with a single token and so
without a causal mask. Both must ship with the result. So their nodes are lifted into the main
graph, where an adapter attaches to both uses of a weight, and put back for export.
"""

import onnx_ir as ir

from onnxtrain.graph import editing
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import bodies, made_by, nodes_for

USE_CACHE = "use_cache_branch"


def lift(graph: ir.Graph) -> None:
    """Leave the `If` only to choose between results that the main graph computes."""
    if (switch := _switch(graph)) is None:
        return
    taken = {*graph.initializers, *map(name_of, [*graph.inputs, *made_by(graph)])}
    node_names = {node.name for node in graph}
    aliases: dict[tuple[str | None, ir.Value | None], ir.Value] = {}
    for key in ("else_branch", "then_branch"):
        branch = switch.attributes[key].as_graph()
        nodes, stored = list(branch), list(branch.initializers.values())
        results = [ir.node("Identity", [value]) for value in branch.outputs]
        for index, node in enumerate(results):
            output = node.outputs[0]
            node.name = output.name = f"{key}/result_{index}"
            output.type, output.shape = branch.outputs[index].type, branch.outputs[index].shape
        editing.set_outputs(branch, [node.outputs[0] for node in results])
        branch.remove(nodes)
        branch.initializers.clear()
        branch.extend(results)
        for node in [node for node in nodes if node.op_type == "Identity"]:
            # Both branches name a merged weight alike, and must go on sharing it.
            first = aliases.setdefault((node.outputs[0].name, node.inputs[0]), node.outputs[0])
            if first is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(first)
                editing.detach([node])
                nodes.remove(node)
        for value in [*stored, *made_by(nodes)]:
            while value.name in taken:
                value.name = f"{value.name}_again"
            taken.add(name_of(value))
        for node in nodes:
            while node.name and node.name in node_names:
                node.name += "_again"
            node_names.add(node.name)
        for value in stored:
            graph.register_initializer(value)
        graph.insert_before(switch, nodes)


def keep_prompt_branch(graph: ir.Graph) -> None:
    """In a lifted graph, read the results that need no cache. The caller prunes the rest."""
    if (switch := _switch(graph)) is None:
        return
    branch = switch.attributes["else_branch"].as_graph()
    for output, node in zip(switch.outputs, branch, strict=True):
        result = ir.node("Identity", node.inputs, name=f"{output.name}/prompt")
        graph.insert_before(switch, result)
        output.replace_all_uses_with(result.outputs[0], replace_graph_outputs=True)
        result.outputs[0].name, result.outputs[0].type = output.name, output.type
    for body in bodies(switch):
        editing.detach(list(body))
    graph.remove(switch, safe=True)


def restore(graph: ir.Graph) -> None:
    """Undo `lift`: each branch takes the nodes that only it needs."""
    if (switch := _switch(graph)) is None:
        return
    branches = bodies(switch)
    results = [[v for node in branch for v in node.inputs if v is not None] for branch in branches]
    needs = [set(nodes_for(each)) for each in results]
    elsewhere = set(nodes_for([*graph.outputs, *filter(None, switch.inputs)], set(switch.outputs)))
    for branch, own, other in zip(branches, needs, needs[::-1], strict=True):
        only = own - other - elsewhere
        nodes = [node for node in graph if node in only]
        graph.remove(nodes)
        branch.insert_before(branch[0], nodes)


def _switch(graph: ir.Graph) -> ir.Node | None:
    flags = (value for value in graph.inputs if value.name == USE_CACHE)
    return next((n for flag in flags for n in flag.consumers() if n.op_type == "If"), None)
