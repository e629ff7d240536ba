"""Checkpoints: folders of safetensors and JSON that appear whole or not at all."""

import contextlib
import itertools
import json
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import NewerFormatError, move, new_folder, read_versioned, remove, write_json
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array

FORMAT_VERSION = 2
"""From 2 there may be `remembered` files."""
FILE_BYTES = 1 << 27
"""A file ends once it has this much, so that a leader never holds more of other ranks' state."""
KEPT = 3
_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "I64": np.int64}


@dataclass(frozen=True)
class Checkpoint:
    """The arrays are mapped from their files."""

    step: int
    metrics_bytes: int
    """How much of the log belongs to the steps up to this one."""
    parameters: Mapping[str, Array]
    optimizer: Mapping[str, Array]
    remembered: Mapping[str, Array]
    """Only a task that has something to remember writes these."""

    def restore(self, parameters: Mapping[str, Array]) -> None:
        require_shapes(self.parameters, {name: array.shape for name, array in parameters.items()})
        for name, array in parameters.items():
            array[...] = self.parameters[name]
            mapping.release()


def require_shapes(stored: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]) -> None:
    # The first release gave a merged decoder's second branch adapters that were never trained.
    used = {name: a.shape for name, a in stored.items() if name in shapes or ".lora_" not in name}
    if shapes != used:
        raise OnnxTrainError("The checkpoint holds other weights than this run trains.")


def save(
    folder: Path,
    step: int,
    metrics_bytes: int,
    groups: Mapping[str, Iterable[tuple[str, Array]]],
    spared: int | None = None,
) -> None:
    """Only the newest few stay, and the step that is `spared`."""
    target = _path(folder, step)
    with new_folder(target) as partial:
        files = {kind: list(_write(partial, kind, arrays)) for kind, arrays in groups.items()}
        sums = {name: _checksum(partial / name) for names in files.values() for name in names}
        state = {"step": step, "metrics_bytes": metrics_bytes, "files": files, "crc32": sums}
        write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **state})
    # Any later one is damaged, or the run would have resumed from it.
    for old in [path for path in _newest_first(folder) if path <= target][KEPT:]:
        if spared is None or old != _path(folder, spared):
            with contextlib.suppress(OnnxTrainError):  # It is in use, and goes next time.
                remove(old)
    for leftover in folder.glob(".step-*"):  # From a run that was killed while it saved.
        shutil.rmtree(leftover, ignore_errors=True)


def steps_in(folder: Path) -> list[int]:
    """Newest first."""
    return [int(path.name.removeprefix("step-")) for path in _newest_first(folder)]


def latest(folder: Path, notify: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that is whole, if any is."""
    return first_whole(folder, steps_in(folder), notify)


def first_whole(
    folder: Path, steps: Iterable[int], notify: Callable[[str], None]
) -> Checkpoint | None:
    for path in filter(Path.exists, (_path(folder, step) for step in steps)):
        try:
            return _load(path)
        except NewerFormatError:
            raise
        except (OnnxTrainError, OSError, safetensors.SafetensorError) as error:
            notify(f"{path} is damaged, and was passed over: {error}")
        except (LookupError, TypeError, ValueError, AttributeError):
            notify(f"{path} is damaged, and was passed over: its state.json is incomplete.")
    return None


def set_aside(folder: Path, notify: Callable[[str], None]) -> None:
    """Keep checkpoints that cannot be read from being removed when the run starts again."""
    if _newest_first(folder):
        names = (folder.with_name(f"{folder.name}-damaged-{n}") for n in itertools.count(1))
        move(folder, aside := next(name for name in names if not name.exists()))
        notify(f"No checkpoint can be read, so the run starts again. They are kept in {aside}.")


def _write(folder: Path, kind: str, arrays: Iterable[tuple[str, Array]]) -> Iterator[str]:
    """Yields the name of each file."""
    remaining, number = iter(arrays), 0
    while True:
        held, size = {}, 0
        for name, array in remaining:
            held[name], size = array, size + array.nbytes
            if size >= FILE_BYTES:
                break
        if not held:
            return
        number += 1
        path = folder / f"{kind}{'' if number == 1 else f'-{number}'}.safetensors"
        try:
            safetensors.numpy.save_file(held, path)
        except safetensors.SafetensorError as error:
            raise OnnxTrainError(f"{path}: {error}. Free some space, and resume.") from error
        yield path.name


def _load(path: Path) -> Checkpoint:
    state = read_versioned(path / "state.json", FORMAT_VERSION)
    if _path(path.parent, state["step"]) != path or not isinstance(state["metrics_bytes"], int):
        raise ValueError(path)
    for name in itertools.chain(*state["files"].values()):
        if _checksum(path / Path(name).name) != state["crc32"][name]:
            raise OnnxTrainError(f"{name} is not as it was written.")
    files = {"remembered": []} | state["files"]
    groups = (
        dict(pair for name in files[kind] for pair in _mapped(path / Path(name).name))
        for kind in ("parameters", "optimizer", "remembered")
    )
    return Checkpoint(state["step"], state["metrics_bytes"], *groups)


def _mapped(path: Path) -> Iterator[tuple[str, Array]]:
    """The library checks the file, but could give NumPy only copies of its arrays."""
    with safetensors.safe_open(path, "numpy") as file:
        names = file.keys()
    contents = mapping.map_file(path)
    start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    header = json.loads(contents[8:start].tobytes())
    for name in names:
        entry = header[name]
        stored = contents[start:][slice(*entry["data_offsets"])]
        yield name, stored.view(_TYPES[entry["dtype"]]).reshape(entry["shape"])


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            value = zlib.crc32(chunk, value)
    return value


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8), reverse=True)
