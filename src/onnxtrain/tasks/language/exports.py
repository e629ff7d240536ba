"""The other forms in which a run can ship."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder
from onnxtrain.tasks.convert import is_conversion
from onnxtrain.tasks.language import peft
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.task import mean_loss
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.trained import TrainedRun
from onnxtrain.transforms.linears import linears_of
from onnxtrain.transforms.lora import attach_deployed
from onnxtrain.transforms.merge import merge

Format = Literal["adapter", "peft", "merged"]
ADAPTER_FILE = "adapter.onnx_adapter"


def export(
    run: TrainedRun, form: Format, output: Path | None, data: Path | None, observer: Observer
) -> dict[str, Any]:
    output, settings, base = output or run.folder.path / form, run.settings, run.base
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise OnnxTrainError(f"{output} is not empty. Remove it, or choose another --output.")
    if form != "merged" and settings.trainable:
        raise OnnxTrainError(
            f"{run.folder.path} trained the model's own weights (--train {settings.train}), "
            f"which an adapter cannot hold. Deploy {run.folder.model}."
        )
    model = CausalLM(base, settings.trainable, settings.lora)
    run.restore(model.parameters)
    report: dict[str, Any] = {}
    with new_folder(output) as target:
        if form == "adapter":
            _write_switchable(base, model, target)
        elif form == "peft":
            _write_peft(run, model, target, observer)
        else:
            report = _write_merged(run, model, target, data, observer)
    return {"output": str(output), **report}


def _write_switchable(base: Decoder, model: CausalLM, target: Path) -> None:
    """The graph takes each matrix as an input whose default, of rank zero, changes nothing."""
    tuning = model.tuning
    matrices = tuning.adapter_matrices(model.parameters)
    rank_axes = {a.a: 1 for a in tuning.adapters.values()} | {
        a.b: 0 for a in tuning.adapters.values()
    }
    empty = {name: np.take(matrices[name], [], axis) for name, axis in rank_axes.items()}
    patched = tuning.with_weights(model.parameters)
    attach_deployed(patched.graph, tuning.adapters, empty)
    for name, axis in rank_axes.items():
        value = patched.graph.initializers[name]
        sizes = enumerate(empty[name].shape)
        value.shape = ir.Shape(["lora_rank" if index == axis else size for index, size in sizes])
        patched.graph.inputs.append(value)
    base.write(patched, target, model.vocabulary)
    adapter = onnxruntime.AdapterFormat()
    adapter.set_adapter_version(1)
    adapter.set_model_version(1)
    adapter.set_parameters(
        {n: onnxruntime.OrtValue.ortvalue_from_numpy(m) for n, m in matrices.items()}
    )
    adapter.export_adapter(str(target / ADAPTER_FILE))


def _write_peft(run: TrainedRun, model: CausalLM, target: Path, observer: Observer) -> None:
    family, lora = run.base.family, run.settings.lora
    assert lora is not None
    if family not in peft.FAMILIES:
        observer.notify(
            f'The layers of a "{family}" model are named as in the ONNX file. Check that PEFT '
            "reports no missing keys."
        )
    graph = model.tuning.with_weights(model.parameters).graph
    layers = [part for linear in linears_of(graph) for part in linear.parts]
    # The source is a Transformers model only if it had to be converted.
    original = run.settings.model if is_conversion(run.base.folder.graph) else None
    peft.write_peft(target, family, layers, model.tuning.adapters, model.parameters, lora, original)


def _write_merged(
    run: TrainedRun, model: CausalLM, target: Path, data: Path | None, observer: Observer
) -> dict[str, Any]:
    rows = run.language_rows(data, model.vocabulary)
    merged = model.tuning.with_weights(model.parameters)
    report = merge(merged.graph, model.tuning.adapters, model.parameters).report()
    run.base.write(merged, target, model.vocabulary)
    if rows is None:
        observer.notify("The run has no validation rows at hand. Pass --data to compare losses.")
        return report
    reloaded = CausalLM(Decoder(ModelFolder.at(target)))
    return report | {
        "unmerged_loss": mean_loss(model, rows, "Scoring unmerged", observer),
        "merged_loss": mean_loss(reloaded, rows, "Scoring merged", observer),
    }
