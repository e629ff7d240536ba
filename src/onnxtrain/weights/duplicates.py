"""Taking apart weights that an exporter stored once only because they were equal.

A new model's norm scales are all ones, and so are its running variances. Trained as one tensor,
they could never come to differ.
"""

import re
from collections import defaultdict

import onnx_ir as ir

from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.graph.traits import Trait, description_of, has
from onnxtrain.weights import exporter_metadata
from onnxtrain.weights.exporter_metadata import HELPER, KIND, Source


def separate_duplicates(graph: ir.Graph) -> None:
    """Give each such weight an initializer of its own. The graph computes what it did."""
    sources = exporter_metadata.sources_of(graph)
    for value in list(graph.initializers.values()):
        if not tensor_of(value).dtype.is_floating_point():
            continue
        for node in value.consumers():
            if node.graph is graph and _stands_for_another(node, value):
                alias = node.outputs[0]
                alias.replace_all_uses_with(_copy(graph, value, name_of(alias)))
                graph.remove(node, safe=True)
        if sources and len(value.uses()) > 1:
            _separate_by_argument(graph, value, sources)


def _stands_for_another(node: ir.Node, value: ir.Value) -> bool:
    """The TorchScript exporter leaves an `Identity` under the name of each tensor that it drops."""
    alias = node.outputs[0]
    if node.op_type != "Identity" or alias.is_graph_output():
        return False
    if not re.fullmatch(r"Identity_\d+", node.name or ""):
        unnamed = not node.name or node.name.startswith("node_")
        return unnamed and name_of(alias).endswith((".weight", ".bias"))
    if not exporter_metadata.is_generated(alias):
        return True
    # A layer that is called twice has its weight folded twice, and that weight is really shared.
    return name_of(alias).startswith("onnx::") and _layers(alias).isdisjoint(_layers(value))


def _layers(value: ir.Value) -> set[str]:
    users = (node for node in value.consumers() if node.op_type != "Identity")
    return {re.sub(r"_\d+(?=\.|$)", "", exporter_metadata.scope_of(node)) for node in users}


def _separate_by_argument(graph: ir.Graph, value: ir.Value, sources: dict[str, Source]) -> None:
    """The dynamo exporter leaves no `Identity`, but each node records its call's arguments."""
    own = {name_of(value), *exporter_metadata.folded_parameters(value, sources)}
    others = defaultdict(list)
    for node, index in value.uses():
        source = _argument(node, index, sources) if node.graph is not None else None
        if source is not None and source.name not in own:
            others[source].append((node, index))
    if sum(map(len, others.values())) == len(value.uses()):
        del others[next(iter(others))]
    for source, uses in others.items():
        name = source.name
        while name in graph.initializers:
            name += "_copy"
        copy = _copy(graph, value, name)
        copy.metadata_props[KIND] = source.kind
        for node, index in uses:
            node.replace_input_with(index, copy)


def _argument(node: ir.Node, index: int, sources: dict[str, Source]) -> Source | None:
    """The module's tensor that this input stands for, if the node's record tells."""
    arguments, role = (
        exporter_metadata.arguments_of(node, sources),
        exporter_metadata.role(node, index),
    )
    call = exporter_metadata.call_of(node)
    filler = Source(HELPER, f"{node.outputs[0].name}/{role}")
    if node.op_type == "InstanceNormalization" and call.endswith("group_norm"):
        return filler
    if len(arguments) == 1 and call in ("add", "sub", "mul", "div", "expand", "matmul"):
        return arguments[0]
    fitting = [each for each in arguments if role in each.name.rpartition(".")[2]]
    if len(fitting) == 1:
        return fitting[0]
    # A norm without weights of its own is given ones and zeros.
    return (
        filler
        if "bias" in description_of(node).roles
        and not has(node, Trait.MATMUL)
        and call
        and not arguments
        else None
    )


def _copy(graph: ir.Graph, value: ir.Value, name: str) -> ir.Value:
    stored = tensor_of(value)
    tensor = ir.Tensor(stored.numpy(), stored.dtype, name=name)
    copy = ir.val(name, stored.dtype, stored.shape.numpy(), const_value=tensor)
    graph.register_initializer(copy)
    return copy
