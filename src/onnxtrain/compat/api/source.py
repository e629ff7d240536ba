"""The forward graph behind a pair of artifacts. Its backward pass is derived again."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxtrain.compat.graphs import GRADIENT, require_readable
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import editing, storage
from onnxtrain.graph.dims import known
from onnxtrain.graph.inference import is_unknown_to_runtime
from onnxtrain.graph.normalise import lift_constants
from onnxtrain.graph.storage import name_of

_OLD_GRADIENT = f"{GRADIENT}.accumulation.out"
_OLD_INPUTS = (f"{GRADIENT}.accumulation.buffer", "lazy_reset_grad")
_FUSED_DROPOUTS = ("BiasDropout", "BiasSoftmaxDropout", "BitmaskDropout", "BitmaskBiasDropout")
_STOCK_FORMS = {
    "BatchNormInternal": "BatchNormalization",
    "ConcatTraining": "Concat",
    "SplitTraining": "Split",
}
"""The old runtime's own forms of standard operators. They only add outputs, and those last."""


@dataclass(frozen=True)
class Source:
    model: ir.Model
    """The parameters are inputs."""
    differentiated: list[str]
    """The parameters and other inputs that the training graph gives a gradient."""
    idle_dropouts: set[str]
    """The outputs of the Dropout nodes that are off in training too."""


def read_source(training_path: Path, eval_path: Path | None) -> Source:
    """The evaluation graph is the plainer one, so it is used if it can be found."""
    training_path = _as_onnx(training_path)
    training = storage.load(training_path)
    require_readable(training, training_path)
    lift_constants(training)
    graph = training.graph
    gradients = {
        f"{value.name}{suffix}": name_of(value)
        for value in graph.inputs
        for suffix in (GRADIENT, _OLD_GRADIENT)
    }
    differentiated = [gradients[name_of(v)] for v in graph.outputs if v.name in gradients]
    if not differentiated:
        raise OnnxTrainError(
            f"{training_path} has no gradients among its outputs. Give the training_model.onnx "
            "that generate_artifacts wrote."
        )
    results = [value for value in graph.outputs if value.name not in gradients]
    sibling = training_path.with_name(training_path.name.replace("training_model", "eval_model"))
    drops = {name_of(node.outputs[0]): _drops(node) for node in graph if node.op_type == "Dropout"}
    # The old runtime fused some of those that drop with the node before them.
    fused = any(node.op_type in _FUSED_DROPOUTS for node in graph)
    if eval_path is None and (sibling == training_path or not sibling.exists()):
        model = _forward_part(training, results)
    else:
        model = storage.load(path := _as_onnx(eval_path or sibling))
        if missing := set(differentiated).difference(map(name_of, model.graph.inputs)):
            raise OnnxTrainError(
                f"{path} does not belong with {training_path}: it lacks {listing(sorted(missing))}."
            )
    dropouts = [name_of(node.outputs[0]) for node in model.graph if node.op_type == "Dropout"]
    return Source(model, differentiated, {name for name in dropouts if not drops.get(name, fused)})


def _drops(node: ir.Node) -> bool:
    mode = node.inputs[2] if len(node.inputs) > 2 else None
    return mode is not None and ((fixed := known(mode)) is None or bool(fixed.any()))


def _forward_part(model: ir.Model, results: list[ir.Value]) -> ir.Model:
    graph = model.graph
    editing.set_outputs(graph, results)
    editing.prune(graph)
    for value in [value for value in graph.inputs if name_of(value).endswith(_OLD_INPUTS)]:
        graph.inputs.remove(value)
    for node in graph:
        if node.op_type in _STOCK_FORMS:
            node.resize_outputs(len(node.outputs) - 1 if node.op_type == "SplitTraining" else 1)
            node.domain, node.op_type = "", _STOCK_FORMS[node.op_type]
    if own := sorted({node.op_type for node in graph if is_unknown_to_runtime(node)}):
        raise OnnxTrainError(
            f"{model.meta['origin']} uses {listing(own)}, which only the old runtime had. "
            "Pass eval_model.onnx as `eval_model_uri`, or generate the artifacts again."
        )
    return model


def _as_onnx(path: Path) -> Path:
    if path.suffix != ".ort":
        return path
    if not path.with_suffix(".onnx").exists():
        raise OnnxTrainError(f"{path} is in the ORT format. Give the .onnx file it was made from.")
    return path.with_suffix(".onnx")
