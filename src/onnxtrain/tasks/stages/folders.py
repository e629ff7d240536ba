"""Writing a folder for each stage, and making one model of such folders."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnxtrain.autodiff.driver import is_float
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import new_folder, read_versioned, write_json
from onnxtrain.graph import mapping, storage
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.runtime.network import Network
from onnxtrain.tasks.detect import detect
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
from onnxtrain.tasks.stages.graphs import StageGraphs
from onnxtrain.training.update_graphs import Rule
from onnxtrain.transforms import objectives
from onnxtrain.transforms.integers import layer_weights
from onnxtrain.transforms.joining import join_models
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.splitting import Tied, split_model
from onnxtrain.transforms.stage_record import StageRecord, record_of

FORMAT_VERSION = 1
MODEL, MANIFEST = "model.onnx", "manifest.json"
PARAMETERS, WEIGHTS = "parameters.safetensors", "weights.data"
LOSSES = {
    "cross-entropy": objectives.CrossEntropy(),
    "mse": objectives.MSE(),
    "l1": objectives.L1(),
    "bce": objectives.BCEWithLogits(),
}
_INLINE_BYTES = 1024
_ALIGNMENT = 4096


@dataclass(frozen=True, kw_only=True)
class Cut:
    count: int | None
    at: Sequence[str] | None
    tied: Tied


def split(
    folder: ModelFolder,
    output: Path,
    cut: Cut,
    settings: Settings,
    loss: str | None,
    rule: Rule,
    observer: Observer,
) -> dict[str, Any]:
    """`settings` say what is trained."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise OnnxTrainError(f"{output} is not empty. Remove it, or choose another --output.")
    if (cut.count is None) == (cut.at is None):
        raise OnnxTrainError("Pass either --stages N or --at TENSOR.")
    model = storage.load(folder.graph)
    stages = split_model(model, cut.count, cut.at, cut.tied)
    packed = any(weight.packed for weight in layer_weights(model.graph))
    adapts = packed or settings.lora_targets or detect(folder) == "causal-lm"
    settings = settings.or_else(train="lora" if adapts else "all")
    judged = next((v.name for v in model.graph.outputs if is_float(v)), None)
    loss = loss or ("cross-entropy" if judged == "logits" else "mse")
    if loss not in LOSSES and not Path(loss).is_file():
        raise OnnxTrainError(f'--loss "{loss}" is neither a file nor one of {listing(LOSSES)}.')
    records = [record for stage in stages if (record := record_of(stage))]
    described, upstream = [], list[str]()
    with new_folder(output) as target:
        for stage, record, after in zip(stages, records, [*records[1:], None], strict=True):
            network = Network(
                storage.load(stage), settings.trainable, settings.lora, seed=settings.seed
            )
            if notice := network.tuning.notice():
                observer.notify(f"Stage {record.index}: {notice}")
            returning = after.activations if after else []
            own_loss = None if after else LOSSES.get(loss, Path(loss))
            built = StageGraphs(network, record, upstream, returning, own_loss, rule)
            name = f"stage-{record.index}"
            _write(target / name, stage, record, network, built, settings)
            described.append({"folder": str(output / name), **_summary(stage, record, network)})
            upstream = built.seeded
    return {"train": settings.train, "loss": loss, "optimizer": rule, "stages": described}


def join(paths: Sequence[Path], output: Path) -> dict[str, Any]:
    """A path is a stage's model, a stage's folder, or the folder of all the stages."""
    if output.exists():
        raise OnnxTrainError(f"{output} exists. Remove it, or choose another --output.")
    found = [each for path in paths for each in sorted(path.glob("stage-*/")) or [path]]
    stages = [_trained(path) if path.is_dir() else storage.load(path) for path in found]
    storage.save(join_models(stages), output)
    return {"model": str(output), "stages": len(stages)}


def _summary(stage: ir.Model, record: StageRecord, network: Network) -> dict[str, Any]:
    return {
        "bytes": sum(tensor_of(value).nbytes for value in stage.graph.initializers.values()),
        "trainable": sum(array.size for array in network.parameters.values()),
        "inputs": list(map(name_of, network.inputs)),
        "sends": record.sent,
    }


def _write(
    folder: Path,
    stage: ir.Model,
    record: StageRecord,
    network: Network,
    built: StageGraphs,
    settings: Settings,
) -> None:
    folder.mkdir()
    files = {f"{name}.onnx": graph.model for name, graph in built.graphs.items()}
    _save_sharing_weights({MODEL: stage.clone(), **files}, folder)
    state = network.parameters | network.buffers
    arrays = {name: np.require(array, requirements="C") for name, array in state.items()}
    safetensors.numpy.save_file(arrays, folder / PARAMETERS)
    manifest = {
        "format_version": FORMAT_VERSION,
        "stage": record.index,
        "stages": record.count,
        "trainable": settings.trainable,
        "lora": settings.lora and dataclasses.asdict(settings.lora),
        "copied": record.copied,
        "parameters": PARAMETERS,
        "graphs": {
            name: {"file": f"{name}.onnx", **graph.described()}
            for name, graph in built.graphs.items()
        },
    }
    write_json(folder / MANIFEST, manifest)


def _save_sharing_weights(models: Mapping[str, ir.Model], folder: Path) -> None:
    """The graphs read the same frozen weights, which are stored once."""
    offsets: dict[bytes, int] = {}
    with (folder / WEIGHTS).open("wb") as file:
        for value in _large(models.values()):
            tensor = tensor_of(value)
            contents = tensor.tobytes()
            if (key := hashlib.sha256(contents).digest()) not in offsets:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[key] = file.tell()
                file.write(contents)
            value.const_value = ir.ExternalTensor(
                WEIGHTS,
                offsets[key],
                len(contents),
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=name_of(value),
            )
            mapping.release()
    for name, model in models.items():
        ir.save(model, folder / name, format="protobuf")


def _large(models: Iterable[ir.Model]) -> list[ir.Value]:
    values = [value for model in models for value in model.graph.initializers.values()]
    numeric = [value for value in values if tensor_of(value).dtype != ir.DataType.STRING]
    return [value for value in numeric if tensor_of(value).nbytes > _INLINE_BYTES]


def _trained(folder: Path) -> ir.Model:
    """The stage with the parameters that its folder holds now."""
    manifest, file = read_versioned(folder / MANIFEST, FORMAT_VERSION), folder / PARAMETERS
    try:
        trainable, lora = manifest["trainable"], manifest["lora"] and LoRA(**manifest["lora"])
    except (KeyError, TypeError) as error:
        raise OnnxTrainError(f"{folder / MANIFEST} is not a stage's. Restore the file.") from error
    network = Network(storage.load(folder / MODEL), trainable, lora)
    try:
        stored: dict[str, Array] = safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise OnnxTrainError(f"{file} cannot be read ({error}). Restore the file.") from error
    expected = network.parameters | network.buffers
    if wrong := [n for n, a in expected.items() if n not in stored or stored[n].shape != a.shape]:
        raise OnnxTrainError(
            f"{file} lacks {listing(wrong, 3)}, or has another shape for it. "
            "Write every parameter and buffer back under its name."
        )
    network.buffers.update({name: stored[name] for name in network.buffers})
    return network.deployed(stored)
