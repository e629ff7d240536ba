"""Training and evaluation modes: dropout and batch statistics."""

import functools

import onnx_ir as ir

from onnxtrain.graph import editing
from onnxtrain.graph.dims import known
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import before_copies
from onnxtrain.ops.dropout import SEEDED_DROPOUT, dropped

SEEDS = "dropout/seeds"
"""An input of a training graph, with a number for each Dropout that decides its mask."""


def for_inference(graph: ir.Graph) -> dict[str, Array]:
    """Put a graph of any opset in evaluation mode. Returns its running statistics by name."""
    statistics: dict[str, Array] = {}
    free_dropout(graph)
    for node in graph:
        if node.op_type == "BatchNormalization":
            if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
                node.attributes.pop("training_mode", None)
                node.resize_outputs(1)
            tensors = [_stored(value) for value in node.inputs[3:5]]
            if len(node.outputs) == 1 and all(tensor is not None for tensor in tensors):
                for index, tensor in enumerate(tensors, 3):
                    assert tensor is not None
                    name = _own_statistic(graph, node, index, tensor)
                    statistics[name] = tensor.numpy()
    return statistics


def free_dropout(graph: ir.Graph) -> None:
    """Take away each Dropout's stored mode, so that it is off until `for_training`."""
    for node in graph:
        if node.op_type == "Dropout" and len(node.inputs) > 2 and _stored(node.inputs[2]):
            node.resize_inputs(2)


def has_modes(graph: ir.Graph) -> bool:
    return any(node.op_type in ("Dropout", "BatchNormalization") for node in graph)


def for_training(model: ir.Model, statistics: set[str]) -> tuple[int, dict[str, ir.Value]]:
    """Put a prepared model in training mode.

    Returns the length of `SEEDS`, and the next value of each running statistic.
    """
    graph, opset = model.graph, editing.opset_of(model)
    dropouts = [node for node in graph if _drops(node)]
    if dropouts:
        seeds = Builder(opset).input(SEEDS, ir.DataType.INT32, len(dropouts))
        graph.inputs.append(seeds.value)
        # All at the start, so that like layers stay alike, and share their sessions.
        own = [seeds.slice(0, index, index + 1).value for index in range(len(dropouts))]
        editing.insert(seeds.builder.nodes, graph, before=graph[0])
        for node, seed in zip(dropouts, own, strict=True):
            editing.rewrite(node, functools.partial(_seeded_dropout, seed=seed), opset)
    updates: dict[str, ir.Value] = {}
    for node in graph:
        stored = [value for value in node.inputs[3:5] if value and value.name in statistics]
        if node.op_type == "BatchNormalization" and len(stored) == 2:
            use_batch_statistics(node)
            updates |= zip(map(name_of, stored), node.outputs[1:], strict=True)
    return len(dropouts), updates


def use_batch_statistics(node: ir.Node) -> None:
    """The node's later outputs become the running statistics' next values."""
    node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
    node.resize_outputs(3)
    for old, new in zip(node.inputs[3:5], node.outputs[1:], strict=True):
        assert old is not None
        new.name = new.name or _next_name(node, old)
        new.type, new.shape = old.type, old.shape


def _next_name(node: ir.Node, statistic: ir.Value) -> str:
    is_shared = len(statistic.uses()) > 1
    return f"{statistic.name}/next" + (f"/{node.outputs[0].name}" if is_shared else "")


def _drops(node: ir.Node) -> bool:
    """A Dropout whose mode is an input of the model stays the caller's to switch."""
    _, ratio, mode = [*node.inputs, None, None][:3]
    never = (fraction := known(ratio)) is not None and not fraction.any()
    return node.op_type == "Dropout" and mode is None and not never


def _seeded_dropout(node: Node, seed: ir.Value) -> list[Tensor]:
    x, own = node.input(0), Tensor(node.builder, seed)
    ratio = node.optional(1) or x.like(0.5)
    has_mask = any(value.uses() or value.is_graph_output() for value in node.source.outputs[1:])
    if has_mask or ratio.known is None or not 0 <= ratio.known.item() < 1:
        return dropped(x, own, ratio.cast(x.dtype))
    return [x.op(SEEDED_DROPOUT, own, ratio=float(ratio.known.item()))]


def _stored(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if (source := before_copies(value)) is None else source.const_value


def _own_statistic(graph: ir.Graph, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> str:
    """Exporters merge tensors that are equal, as fresh statistics are. Each needs its own."""
    value = node.inputs[index]
    assert value is not None
    name = name_of(value)
    if value.const_value is not None and len(value.uses()) == 1:
        return name
    if value.const_value is None:
        value.name = f"{name}/merged"
    while name in graph.initializers:
        name += "_"
    node.replace_input_with(index, editing.add_weight(graph, name, tensor.numpy()))
    return name
