"""The stages of a model as files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder
from onnxtrain.graph import storage
from onnxtrain.graph.storage import tensor_of
from onnxtrain.transforms.joining import join_models
from onnxtrain.transforms.splitting import Tied, split_model
from onnxtrain.transforms.stage_record import record_of

MODEL = "model.onnx"


def split(
    source: Path, output: Path, count: int | None, at: Sequence[str] | None, tied: Tied
) -> dict[str, Any]:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise OnnxTrainError(f"{output} is not empty. Remove it, or choose another --output.")
    if (count is None) == (at is None):
        raise OnnxTrainError("Pass either --stages N or --at TENSOR.")
    described = []
    with new_folder(output) as target:
        for stage in split_model(storage.load(source), count, at, tied):
            record = record_of(stage)
            assert record is not None
            path = Path(f"stage-{record.index}", MODEL)
            storage.save(stage, target / path, external=True)
            weights = stage.graph.initializers.values()
            described.append(
                {
                    "model": str(output / path),
                    "bytes": sum(tensor_of(value).nbytes for value in weights),
                    "inputs": [v.name for v in stage.graph.inputs if not v.is_initializer()],
                    "sends": record.sent,
                }
            )
    return {"stages": described}


def join(paths: Sequence[Path], output: Path) -> dict[str, Any]:
    if output.exists():
        raise OnnxTrainError(f"{output} exists. Remove it, or choose another --output.")
    files = [file for path in paths for file in _stage_files(path)]
    storage.save(join_models([storage.load(file) for file in files]), output)
    return {"model": str(output), "stages": len(files)}


def _stage_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(path.glob(f"stage-*/{MODEL}")) or [path / MODEL]
