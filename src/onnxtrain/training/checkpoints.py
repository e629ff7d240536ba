"""Checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import NewerFormatError, new_folder, read_versioned, write_json
from onnxtrain.graph.storage import Array

FORMAT_VERSION = 1
_KEPT = 3


@dataclass(frozen=True)
class Checkpoint:
    step: int
    metrics_bytes: int
    """How much of the log belongs to the steps up to this one."""
    parameters: Mapping[str, Array]
    optimizer: Mapping[str, Array]

    def restore(self, parameters: Mapping[str, Array]) -> None:
        shapes = {name: array.shape for name, array in parameters.items()}
        if shapes != {name: array.shape for name, array in self.parameters.items()}:
            raise OnnxTrainError("The checkpoint holds other weights than this run trains.")
        for name, array in parameters.items():
            array[...] = self.parameters[name]


def save(folder: Path, checkpoint: Checkpoint) -> None:
    target = folder / f"step-{checkpoint.step:08d}"
    with new_folder(target) as partial:
        for name in ("parameters", "optimizer"):
            path = partial / f"{name}.safetensors"
            try:
                safetensors.numpy.save_file(dict(getattr(checkpoint, name)), path)
            except safetensors.SafetensorError as error:
                raise OnnxTrainError(f"{path}: {error}. Free some space, and resume.") from error
        state = {"step": checkpoint.step, "metrics_bytes": checkpoint.metrics_bytes}
        write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **state})
    # Any later one is damaged, or the run would have resumed from it.
    for old in [path for path in _newest_first(folder) if path <= target][_KEPT:]:
        shutil.rmtree(old)


def latest(folder: Path, notify: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that can be read, or None if there has never been one."""
    paths = _newest_first(folder)
    for path in paths:
        try:
            return _load(path)
        except NewerFormatError:
            raise
        except (OnnxTrainError, OSError, KeyError, safetensors.SafetensorError) as error:
            notify(f"{path} is damaged, and was passed over: {error}")
    if paths:
        raise OnnxTrainError(f"No checkpoint in {folder} can be read. Restore one, or start anew.")
    return None


class _Stored(Mapping[str, Array]):
    """Reads each array when it is asked for, so that resuming needs no second copy of them."""

    def __init__(self, path: Path) -> None:
        file: Any = safetensors.safe_open(path, "numpy", backend="pread")
        self._file, self._names = file, dict.fromkeys(file.keys())

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        array: Array = self._file.get_tensor(name)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _load(path: Path) -> Checkpoint:
    state = read_versioned(path / "state.json", FORMAT_VERSION)
    parameters, optimizer = (
        _Stored(path / f"{name}.safetensors") for name in ("parameters", "optimizer")
    )
    return Checkpoint(state["step"], state["metrics_bytes"], parameters, optimizer)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8), reverse=True)
