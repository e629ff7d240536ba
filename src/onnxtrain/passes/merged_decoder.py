"""Optimum's merged decoders: one `If` holds a model for the prompt and one for later tokens.

Only the first can be trained, since the second may have been traced with a single token and so
without a causal mask. Both must ship with the result. So their nodes are lifted into the main
graph, where an adapter attaches to both uses of a weight, and put back for export.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import editing, mapping
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import bodies, made_by, nodes_for, reads
from onnxtrain.quantization.integers import layer_weights

USE_CACHE = "use_cache_branch"
_BRANCHES = ("else_branch", "then_branch")
"""For the prompt, and for later tokens."""


def lift(graph: ir.Graph) -> None:
    """Leave the `If` only to choose between results that the main graph computes."""
    if (switch := _switch(graph)) is None:
        return
    taken = {*graph.initializers, *map(name_of, [*graph.inputs, *made_by(graph)])}
    node_names = {node.name for node in graph}
    _share_weights(*(switch.attributes[key].as_graph() for key in _BRANCHES))
    aliases: dict[tuple[str | None, ir.Value | None], ir.Value] = {}
    for key in _BRANCHES:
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


def require_shared_weights(graph: ir.Graph, origin: object) -> None:
    """In a lifted graph. A weight that only later tokens use would never be trained."""
    if (switch := _switch(graph)) is None:
        return
    prompt = switch.attributes[_BRANCHES[0]].as_graph()
    trained = set(nodes_for([value for node in prompt for value in reads(node)]))
    if alone := [each.name for each in layer_weights(graph) if trained.isdisjoint(each.users)]:
        raise OnnxTrainError(
            f"{origin or 'The model'} has a branch for later tokens whose weights differ from the "
            f"prompt's: {listing(alone, 3)}. Training would not reach them. Use the decoder's "
            "unmerged file, or export it again."
        )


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


def restored(model: ir.Model) -> ir.Model:
    """The same model, with `lift` undone: each branch takes the nodes that only it needs."""
    graph = model.graph
    if (switch := _switch(graph)) is None:
        return model
    branches = bodies(switch)
    results = [[v for node in branch for v in node.inputs if v is not None] for branch in branches]
    needs = [set(nodes_for(each)) for each in results]
    elsewhere = set(nodes_for([*graph.outputs, *filter(None, switch.inputs)], set(switch.outputs)))
    for branch, own, other in zip(branches, needs, needs[::-1], strict=True):
        only = own - other - elsewhere
        nodes = [node for node in graph if node in only]
        graph.remove(nodes)
        branch.insert_before(branch[0], nodes)
    return model


def _share_weights(prompt: ir.Graph, later: ir.Graph) -> None:
    """Let the later branch read the prompt's copy of each weight that it holds a second time.

    Weights that happen to be equal, such as a new model's norms, are paired in order of use.
    """
    first, second = ({v: None for node in each for v in reads(node)} for each in (prompt, later))
    originals = _by_contents(value for value in first if value not in second)
    for contents, copies in _by_contents(value for value in second if value not in first).items():
        if len(equal := originals.get(contents, [])) not in (1, len(copies)):
            continue
        for copy, original in zip(copies, itertools.cycle(equal)):
            for node, index in list(copy.uses()):
                if node.graph is later:
                    node.replace_input_with(index, original)
            if copy.is_initializer() and copy.graph is not None and not copy.uses():
                del copy.graph.initializers[name_of(copy)]


def _by_contents(values: Iterable[ir.Value]) -> dict[Hashable, list[ir.Value]]:
    groups = defaultdict[Hashable, list[ir.Value]](list)
    for value in values:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and len(tensor.shape) and tensor.dtype != ir.DataType.INT64:
            digest = hashlib.sha256(tensor.tobytes()).digest()
            groups[tensor.dtype, tensor.shape.numpy(), digest].append(value)
            mapping.release()
    return groups


def _switch(graph: ir.Graph) -> ir.Node | None:
    flags = (value for value in graph.inputs if value.name == USE_CACHE)
    return next((n for flag in flags for n in flag.consumers() if n.op_type == "If"), None)
