"""`export`: the other forms in which a run can ship."""

from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.choices import ExportFormat, require_choice
from onnxtrain.data.given_rows import GivenRows, as_file
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export import peft
from onnxtrain.export.card import write_card
from onnxtrain.export.source_layout import write_source
from onnxtrain.export.switchable import write_switchable
from onnxtrain.files import StrPath, new_folder, require_empty
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.stored_run import StoredRun
from onnxtrain.lora.adapters import RunLoRA
from onnxtrain.lora.compact import compact
from onnxtrain.lora.merge import merge
from onnxtrain.lora.peft_names import FAMILIES
from onnxtrain.models.convert import is_conversion
from onnxtrain.models.folder import ModelFolder
from onnxtrain.tasks.decoder_task import DecoderTask
from onnxtrain.tasks.encoder_task import EncoderTask
from onnxtrain.tasks.task import Task

_UNMERGED = ("genai", "source")


@explained
def export(
    run: StrPath,
    format: ExportFormat | None = None,
    output: StrPath | None = None,
    *,
    data: GivenRows | None = None,
    base: StrPath | None = None,
    adapter_bits: int | None = None,
    step: int | None = None,
) -> dict[str, Any]:
    """Write a run's result as an adapter, or as a whole model in genai's or its source's layout.

    Without a `format` it is a folder like the run's own model. The default `step` is that model's.
    """
    if format is None and step is None:
        raise OnnxTrainError("Pass --format, --step, or both.")
    require_choice("format", format or "genai", ExportFormat)
    if adapter_bits is not None and (adapter_bits != 8 or format not in _UNMERGED):
        raise OnnxTrainError("--adapter-bits takes 8, and --format genai or --format source.")
    with Progress() as observer, as_file(data, "data", observer) as file:
        stored = StoredRun(run, base, observer)
        name = "-".join(filter(None, [format, None if step is None else f"step-{step}"]))
        settings, folder = stored.settings, Path(output or Path(run, name))
        if format not in (None, "source", "merged") or adapter_bits:
            stored.require_language_model()
        task = stored.base_task(trained=True)
        require_empty(folder)
        if format in ("adapter", "peft") and settings.trainable:
            raise OnnxTrainError(
                f"{run} trained the model's own weights (--train {settings.train}), "
                f"which an adapter cannot hold. Deploy {stored.folder.model}."
            )
        if adapter_bits and not settings.has_lora:
            raise OnnxTrainError(f"{run} trained no adapters. Drop --adapter-bits.")
        checkpoint = stored.checkpoint(step)
        task.follow(ModelFolder.at(stored.folder.model) if stored.folder.model.exists() else None)
        task.network.hold()
        checkpoint.restore(task.network.parameters | task.network.buffers)
        report: dict[str, Any] = {}
        with new_folder(folder) as target:
            if format is None:
                task.write(task.network.parameters, target)
                write_card(target, stored.folder, checkpoint.step)
            elif not isinstance(task, DecoderTask):
                assert isinstance(task, EncoderTask)
                (_write_encoder_merged if format == "merged" else _write_encoder)(task, target)
            elif format == "adapter":
                write_switchable(task.model, task.network, task.vocabulary, target)
            elif format == "peft":
                _write_peft(task, settings.model, target)
            elif format == "merged":
                report = _write_merged(stored, task, target, file)
            else:
                graph = _write_unmerged(task, format, bool(adapter_bits), target)
                if adapter_bits:
                    tuned = {"float_adapters": task, "8_bit_adapters": stored.task(graph)}
                    report = _losses(stored, tuned, file)
    return {"output": str(folder), "step": checkpoint.step, **report}


def _write_peft(task: DecoderTask[Any], source: str, target: Path) -> None:
    family, lora, network = task.model.family, task.recipe.lora, task.network
    assert isinstance(lora, RunLoRA)
    if family not in FAMILIES:
        task.observer.notify(
            f'The layers of a "{family}" model are named as in the ONNX file. Check that PEFT '
            "reports no missing keys."
        )
    # The source is a Transformers model only if it had to be converted.
    original = source if is_conversion(task.model.folder.graph) else None
    peft.write_peft(target, network, *peft.described(network, family, lora, original))


def _write_unmerged(
    task: DecoderTask[Any], format: str, in_8_bits: bool, target: Path
) -> ModelFolder:
    model = task.network.deployed(task.network.parameters)
    if in_8_bits:
        adapters = task.network.tuning.adapters.values()
        compact(model, {name for adapter in adapters for name in (adapter.a, adapter.b)})
    if format == "genai":
        task.model.write(model, target, task.vocabulary)
    else:
        beside = write_source(task.model.folder, task.model.shipped(model), target, task.observer)
        task.model.write_stops(target, beside)
    return ModelFolder.at(target)


def _write_encoder(task: EncoderTask[Any], target: Path) -> None:
    model = task.network.deployed(task.network.parameters)
    beside = write_source(task.model.folder, model, target, task.observer)
    for folder in {target, beside} if (beside / "config.json").exists() else {target}:
        task.describe(folder)


def _write_encoder_merged(task: EncoderTask[Any], target: Path) -> None:
    network = task.network
    merged = network.deployed(network.parameters, adapters=False)
    if merge(merged.graph, network.tuning.adapters, network.parameters).report():
        raise OnnxTrainError(
            "Merging would round the update into quantized weights. Use --format source, whose "
            "LoRA is unmerged."
        )
    task.write_model(merged, target)


def _write_merged(
    run: StoredRun, task: DecoderTask[Any], target: Path, data: str | None
) -> dict[str, Any]:
    network = task.network
    merged = network.tuning.with_weights(network.parameters)
    report = merge(merged.graph, network.tuning.adapters, network.parameters).report()
    task.model.write(merged, target, task.vocabulary)
    tasks = {"unmerged": task, "merged": run.task(ModelFolder.at(target))}
    return report | _losses(run, tasks, data)


def _losses(run: StoredRun, tasks: dict[str, Task[Any, Any]], data: str | None) -> dict[str, Any]:
    """What rounding has cost: each task's loss on the first one's validation rows."""
    first = next(iter(tasks.values()))
    if (rows := run.validation(first.corpus, data)) is None:
        first.observer.notify(
            "The run has no validation rows at hand. Pass --data to compare losses."
        )
        return {}
    key = first.rounding_metric
    return {
        f"{name}_loss": task.evaluate(rows, f"Scoring {name.replace('_', ' ')}")[key]
        for name, task in tasks.items()
    }
