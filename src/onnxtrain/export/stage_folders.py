"""Writing a folder for each stage, and making one model of such folders."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnxtrain.choices import OptimizerKind
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.export.stage_graphs import StageGraphs
from onnxtrain.export.weight_file import WEIGHTS, WeightFile
from onnxtrain.files import new_folder, read_versioned, write_json
from onnxtrain.graph import storage
from onnxtrain.graph.stage_record import StageRecord, record_of
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.lora.adapters import LoRA
from onnxtrain.losses import objectives
from onnxtrain.observer import Observer
from onnxtrain.runtime.network import Network

FORMAT_VERSION, _OF_A_STAGE = 2, 1
"""Version 2 adds what a bundle needs. A stage has none of it, so older drivers go on reading it."""
MODEL, MANIFEST = "model.onnx", "manifest.json"
PARAMETERS = "parameters.safetensors"
_ALIGNMENT = 4096


def write(
    stages: Sequence[ir.Model],
    output: Path,
    trainable: Sequence[str],
    lora: LoRA | None,
    seed: int,
    loss: objectives.Loss | Path,
    rule: OptimizerKind,
    observer: Observer,
) -> list[dict[str, Any]]:
    """Returns a summary of each stage."""
    records = [record for stage in stages if (record := record_of(stage))]
    described, upstream = [], list[str]()
    with new_folder(output) as target:
        for stage, record, after in zip(stages, records, [*records[1:], None], strict=True):
            network = Network(storage.load(stage), trainable, lora, seed=seed)
            if notice := network.tuning.notice():
                observer.notify(f"Stage {record.index}: {notice}")
            returning = after.activations if after else []
            built = StageGraphs(network, record, upstream, returning, None if after else loss, rule)
            name = f"stage-{record.index}"
            _write(target / name, stage, record, network, built, trainable, lora)
            described.append({"folder": str(output / name), **_summary(stage, record, network)})
            upstream = built.seeded
    return described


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
    trainable: Sequence[str],
    lora: LoRA | None,
) -> None:
    folder.mkdir()
    files = {f"{name}.onnx": graph.model for name, graph in built.graphs.items()}
    with (folder / WEIGHTS).open("wb") as file:
        weights = WeightFile(file, _ALIGNMENT)
        for name, model in {MODEL: stage.clone(), **files}.items():
            weights.take_weights_of(model)
            ir.save(model, folder / name, format="protobuf")
    save_parameters(network, folder)
    manifest = {
        "format_version": _OF_A_STAGE,
        "stage": record.index,
        "stages": record.count,
        **described_training(trainable, lora),
        "copied": record.copied,
        "graphs": {name: graph.described(name) for name, graph in built.graphs.items()},
    }
    write_json(folder / MANIFEST, manifest)


def save_parameters(network: Network, folder: Path) -> None:
    state = network.parameters | network.buffers
    arrays = {name: np.require(array, requirements="C") for name, array in state.items()}
    safetensors.numpy.save_file(arrays, folder / PARAMETERS)


def described_training(trainable: Sequence[str], lora: LoRA | None) -> dict[str, Any]:
    options = lora and {each.name: getattr(lora, each.name) for each in dataclasses.fields(LoRA)}
    return {"trainable": trainable, "lora": options, "parameters": PARAMETERS}


def read(folder: Path) -> ir.Model:
    """The stage with the parameters that its folder holds now."""
    manifest, file = read_versioned(folder / MANIFEST, FORMAT_VERSION), folder / PARAMETERS
    if "schedule" in manifest:
        raise OnnxTrainError(f"{folder} is a bundle. Give the stages that `split` wrote.")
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
