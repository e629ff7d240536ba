"""The training and evaluation graphs among the artifacts."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.derivative import Pass
from onnxtrain.autodiff.driver import is_float
from onnxtrain.errors import GradientError, OnnxTrainError, listing
from onnxtrain.files import require_version
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.normalise import normalise
from onnxtrain.graph.storage import Array, name_of, set_contents, tensor_of
from onnxtrain.graph.walk import before_copies, made_by
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.passes.widening import HALF, widen
from onnxtrain.runtime.checks import differentiable, look_up
from onnxtrain.runtime.standalone import Passes, standalone

FORMAT_VERSION = 1
STAMP = "onnxtrain.artifact"
GRADIENT = "_grad"
"""Follows an input's name, in the name of the output that holds its gradient."""


@dataclass(frozen=True)
class Artifacts:
    training: ir.Model
    evaluation: ir.Model
    trainable: dict[str, Array]
    frozen: dict[str, Array]


def derive(
    model: ir.Model, outputs: Sequence[str], trained: Collection[str], frozen: Collection[str]
) -> Artifacts:
    """Takes over `model`. The first output is the one that is differentiated."""
    graph = model.graph
    _require_trainable(graph, trained, frozen)
    choose_outputs(graph, outputs)
    for value in list(graph.initializers.values()):
        if value.is_graph_input():
            graph.inputs.remove(value)
        if value.name in trained and value.dtype in HALF:
            _keep_in_float(graph, value)
    # The checkpoint has no type for values of less than a byte.
    stored = {
        name: tensor_of(value).numpy()
        for name, value in graph.initializers.items()
        if (name in trained or name in frozen) and tensor_of(value).dtype.bitwidth >= 8
    }
    training = _training_graph(model, trained, stored)
    for_evaluation(graph)
    describe_outputs(model)
    for each in (training, model):
        _as_inputs(each.graph, stored)
        each.metadata_props.update(stamp())
    trainable = {name: array for name, array in stored.items() if name in trained}
    return Artifacts(training, model, trainable, {n: a for n, a in stored.items() if n in frozen})


def stamp(**more: Any) -> dict[str, str]:
    return {STAMP: json.dumps({"format_version": FORMAT_VERSION, **more})}


def require_readable(model: ir.Model, path: object) -> dict[str, Any]:
    """What its stamp says. The old runtime's graphs have none."""
    if STAMP not in model.metadata_props:
        return {}
    try:
        stamped = dict(json.loads(model.metadata_props[STAMP]))
    except (ValueError, TypeError) as error:
        raise OnnxTrainError(f"{path} is damaged. Generate the artifacts again.") from error
    require_version(stamped, FORMAT_VERSION, path)
    return stamped


def choose_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    editing.set_outputs(graph, look_up(names, [*graph.inputs, *made_by(graph)], "tensor"))


def describe_outputs(model: ir.Model) -> None:
    """Give a type and a shape to each output that was an inner value."""
    if any(value.type is None or value.shape is None for value in model.graph.outputs):
        for value, inferred in zip(
            model.graph.outputs, normalise(model).graph.outputs, strict=True
        ):
            value.type = value.type or inferred.type
            if value.shape is None and inferred.shape is not None:
                value.shape = ir.Shape([d if isinstance(d, int) else None for d in inferred.shape])


def for_evaluation(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "Dropout" and len(node.inputs) > 2:
            node.resize_inputs(2)
        elif node.op_type == "BatchNormalization":
            node.attributes.pop("training_mode", None)
            if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
                node.resize_outputs(1)


def _require_trainable(graph: ir.Graph, trained: Collection[str], frozen: Collection[str]) -> None:
    if not trained:
        raise OnnxTrainError("Nothing is to be trained. Name some weights in `requires_grad`.")
    known = [*graph.inputs, *graph.initializers.values()]
    differentiable(trained, known, "weight or input")
    look_up(frozen, known, "weight or input")
    statistics = []
    for node in graph:
        for value in node.inputs[3:5] if node.op_type == "BatchNormalization" else ():
            value = before_copies(value)
            statistics += [name_of(value)] if value and value.name in trained else []
    if statistics:
        raise OnnxTrainError(
            f"{listing(dict.fromkeys(statistics))}: a running statistic follows the data, and "
            "takes no gradient. Move it from `requires_grad` to `frozen_params`."
        )


def _keep_in_float(graph: ir.Graph, weight: ir.Value) -> None:
    """A small update would vanish in half precision."""
    tensor = tensor_of(weight)
    narrow = ir.val(f"{weight.name}/half", tensor.dtype, weight.shape)
    weight.replace_all_uses_with(narrow)
    set_contents(weight, ir.Tensor(tensor.numpy().astype(np.float32), name=weight.name))
    graph.insert_before(
        graph[0], ir.node("Cast", [weight], {"to": int(tensor.dtype)}, outputs=[narrow])
    )


def _training_graph(
    source: ir.Model, trained: Collection[str], stored: Mapping[str, Array]
) -> ir.Model:
    """One graph for the stock runtime, with the outputs and then each gradient."""
    model = source.clone()
    model.meta["origin"] = source.meta.get("origin")
    widen(model, (), vectors=False)
    model = prepare(model, set(trained))
    graph = model.graph
    for node in graph:
        if node.op_type == "BatchNormalization":
            modes.use_batch_statistics(node)
    loss = graph.outputs[0]
    if not is_float(loss):
        raise GradientError(f'The first output, "{loss.name}", is no float, and so is not a loss.')
    wrt = [value for value in graph.inputs if value.name in trained]
    inputs = [value for value in graph.inputs if value.name not in stored]
    passes = Passes(model, inputs, graph.outputs, [loss], wrt)
    builder, (seed,) = Builder(editing.opset_of(model)), passes.seeds.values()
    shape = Tensor(builder, loss).op("Shape")
    builder.full(shape, 1, Tensor(builder, loss).dtype).value.name = seed.name
    for value, gradient in passes.gradients.items():
        gradient.name = f"{value.name}{GRADIENT}"
    nodes = list(dict.fromkeys([*passes.forward.nodes, *builder.nodes, *passes.backward.nodes]))
    both = Pass(nodes, [*graph.outputs, *passes.backward.outputs])
    return standalone("training", both, graph.inputs, {}, model.opset_imports)


def _as_inputs(graph: ir.Graph, stored: Mapping[str, Array]) -> None:
    """After the other inputs, in the checkpoint's order."""
    present = {name_of(value): value for value in [*graph.inputs, *graph.initializers.values()]}
    for name, array in stored.items():
        value = present.get(name) or ir.val(name)
        if value.is_graph_input():
            graph.inputs.remove(value)
        graph.initializers.pop(name, None)
        set_contents(value, ir.Tensor(array))
        value.const_value = None
        graph.inputs.append(value)
