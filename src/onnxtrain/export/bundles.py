"""Writing a bundle: a stage folder that holds a whole model's stages, and what reads its rows."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tokenizers

from onnxtrain.export.bundle_graphs import Scheduled
from onnxtrain.export.stage_folders import (
    FORMAT_VERSION,
    MANIFEST,
    described_training,
    save_parameters,
)
from onnxtrain.export.stage_graphs import Graph
from onnxtrain.export.weight_file import WEIGHTS, WeightFile
from onnxtrain.files import write_json
from onnxtrain.lora.adapters import LoRA
from onnxtrain.runtime.network import Network

_ALIGNMENT = 64


def write(
    folder: Path,
    network: Network,
    trainable: Sequence[str],
    lora: LoRA | None,
    tokenizer: tokenizers.Tokenizer,
    others: Mapping[str, Graph],
    facts: Mapping[str, Any],
) -> None:
    """`others` are graphs beside those that train, and `facts` more keys for the manifest."""
    scheduled = Scheduled(network)
    graphs = scheduled.graphs | dict(others)
    with (folder / WEIGHTS).open("wb") as file:
        stored = WeightFile(file, _ALIGNMENT)
        weights = {
            name: {"offset": stored.place(each), "bytes": each.nbytes}
            | {"type": each.dtype.name.lower(), "shape": each.shape.numpy()}
            for name, each in scheduled.weights.items()
        }
        for graph in others.values():
            stored.take_weights_of(graph.model)
    for name, graph in graphs.items():
        ir.save(graph.model, folder / f"{name}.onnx", format="protobuf")
    save_parameters(network, folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    manifest = {
        "format_version": FORMAT_VERSION,
        **described_training(trainable, lora),
        "files": {path.name: _summed(path) for path in sorted(folder.iterdir())},
        "graphs": {name: graph.described(name) for name, graph in graphs.items()},
        "schedule": scheduled.schedule,
        "weights": weights,
        **facts,
    }
    write_json(folder / MANIFEST, manifest)


def _summed(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"bytes": path.stat().st_size, "sha256": digest}
