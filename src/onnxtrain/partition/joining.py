"""Stages back into one model."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import editing, storage
from onnxtrain.graph.stage_record import KEY, StageRecord, record_of
from onnxtrain.graph.storage import ModelLike, name_of, tensor_of
from onnxtrain.graph.walk import made_by
from onnxtrain.weights.naming import NAME


@explained
def join(stages: Iterable[ModelLike]) -> onnx.ModelProto:
    """One model from all the stages that `split` made, in any order, as trained and exported."""
    return ir.serde.serialize_model(join_models([storage.load(stage) for stage in stages]))


def join_models(stages: list[ir.Model]) -> ir.Model:
    """Takes the stages apart. The result shares their weights."""
    (record, whole), *others = _in_order(stages)
    graph = whole.graph
    for other, stage in others:
        _append(graph, stage.graph, other)
        whole.opset_imports.update(stage.opset_imports)
        whole.functions.update(stage.functions)
    values = _values(graph)
    editing.set_outputs(graph, [values[name] for name in record.outputs])
    editing.prune(graph)
    inputs = [values[name] for name in record.inputs if name in values]
    graph.inputs.clear()
    graph.inputs.extend(value for value in inputs if value.const_value is None or value.uses())
    for value in graph.initializers.values():
        value.metadata_props.pop(NAME, None)
    del whole.metadata_props[KEY]
    return whole


def _in_order(stages: list[ir.Model]) -> list[tuple[StageRecord, ir.Model]]:
    found = []
    for place, stage in enumerate(stages):
        if (record := record_of(stage)) is None:
            raise OnnxTrainError(
                f"{stage.meta.get('origin') or f'Model {place}'} is not a stage. "
                "Pass what `split` made, or its exports."
            )
        found.append((record, stage))
    if len({record.split for record, _ in found}) != 1:
        raise OnnxTrainError("These are not the stages of one split. Pass all of those, only.")
    found.sort(key=lambda each: each[0].index)
    indices, count = [record.index for record, _ in found], found[0][0].count
    if indices != list(range(count)):
        raise OnnxTrainError(
            f"The split has stages 0 to {count - 1}, and these are {listing(map(str, indices))}. "
            "Pass each of them once."
        )
    return found


def _values(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(v): v for v in [*graph.inputs, *graph.initializers.values(), *made_by(graph)]}


def _append(graph: ir.Graph, stage: ir.Graph, record: StageRecord) -> None:
    """Move the stage's nodes and weights to the end of the graph."""
    ours, nodes = _values(graph), list(stage)
    inputs, stored = list(stage.inputs), list(stage.initializers.values())
    editing.set_outputs(stage, [])
    stage.inputs.clear()
    stage.initializers.clear()
    stage.remove(nodes)
    for value in stored:
        if (same := ours.get(name_of(value))) is None:
            graph.register_initializer(value)
            continue
        if same.const_value is None or tensor_of(same).tobytes() != tensor_of(value).tobytes():
            raise OnnxTrainError(
                f'The stages have different values for "{value.name}", which is one tensor in the '
                "whole model. Add up its copies' gradients before each update, or split with "
                'tied="send".'
            )
        value.replace_all_uses_with(same)
    for value in inputs:
        if value.name in record.received:
            value.replace_all_uses_with(ours[record.received[name_of(value)]])
        elif value.name not in ours:
            graph.inputs.append(value)
    for node in nodes:
        # Each stage has its own copy of the nodes that follow from weights alone.
        if all(value.name in ours for value in made_by([node])):
            for value in made_by([node]):
                value.replace_all_uses_with(ours[name_of(value)])
            editing.detach([node])
        else:
            graph.append(node)
