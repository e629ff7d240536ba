"""Reading JSON with clear errors, and writing so that a crash leaves the old state or the new."""

import contextlib
import ctypes
import gc
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from onnxtrain.errors import OnnxTrainError

StrPath = str | os.PathLike[str]
Shape = TypeVar("Shape")
_WAITS = (0.05, 0.2, 0.5, 1, 2)
_LONGEST_FOLDER = 200
"""Of the 260 characters that Windows allows by default, the files inside take the rest."""


class NewerFormatError(OnnxTrainError):
    """A later release wrote the file."""


def read_json(path: Path, shape: Any = None) -> dict[str, Any]:
    """`shape` is a type, such as a TypedDict, for the keys that will be read."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Restore the file.") from error
    except (ValueError, RecursionError) as error:
        raise OnnxTrainError(f"{path} is not valid JSON ({error}). Restore the file.") from error
    if not isinstance(content, dict):
        raise OnnxTrainError(f"{path} does not hold a JSON object. Restore the file.")
    if shape is not None:
        typed(content, shape, path)
    return content


def typed(content: Any, shape: type[Shape], path: object) -> Shape:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        raise OnnxTrainError(f"{path} has a wrong value ({error}). Restore the file.") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our own JSON files, refusing a format from a later release."""
    content = read_json(path)
    require_version(content, newest, path)
    return content


def require_version(content: dict[str, Any], newest: int, path: object) -> None:
    version = content.get("format_version")
    if not isinstance(version, int):
        raise OnnxTrainError(f"{path} has no format_version, so onnxtrain did not write it.")
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade onnxtrain."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    with new_file(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a scratch file that takes the place of `path` only once it is complete."""
    partial = _sibling(path, "partial")
    try:
        with partial.open("wb") as file:
            yield file
        _flush(partial)
        move(partial, path)
        _flush_entries(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that takes the place of `path` only once it is complete."""
    partial, previous = _sibling(path, "partial"), _sibling(path, "previous")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                # Some libraries write for the owner alone. The new folder shows the umask.
                with contextlib.suppress(OSError):  # Not every file system has modes.
                    file.chmod(partial.stat().st_mode & 0o666)
                _flush(file)
        _flush_entries(partial)
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            move(path, previous)
        move(partial, path)
        _flush_entries(path.parent)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def move(source: Path, target: Path) -> None:
    _once_free(target if target.exists() else source, lambda: source.replace(target))


def remove(folder: Path) -> None:
    """Under another name, so that no half of it stays in its place."""
    shutil.rmtree(aside := _sibling(folder, "previous"), ignore_errors=True)
    move(folder, aside)
    _once_free(aside, lambda: shutil.rmtree(aside))


def _once_free(path: Path, action: Callable[[], object]) -> None:
    """Windows neither moves nor deletes what is open or mapped, as by a virus scanner."""
    for wait in (*_WAITS, None):
        try:
            action()
            return
        except PermissionError as error:
            if not getattr(error, "winerror", None):
                raise
            if wait is None:
                raise OnnxTrainError(
                    f"{path} is in use, or is protected. Close whatever has it open, a model that "
                    "was loaded from it included, or write to another place."
                ) from error
            gc.collect()  # A map of our own may only be waiting for that.
            time.sleep(wait)


def require_room_for_names(folder: Path) -> None:
    """Now, and not when the first checkpoint is written."""
    whole = str(folder.absolute())
    if sys.platform == "win32" and len(whole) > _LONGEST_FOLDER and not whole.startswith("\\\\?\\"):
        enabled = getattr(ctypes.windll.ntdll, "RtlAreLongPathsEnabled", int)
        if not enabled() & 0xFF:
            raise OnnxTrainError(
                f"{folder} has too long a path for Windows. Choose one of at most "
                f"{_LONGEST_FOLDER} characters, or turn on LongPathsEnabled."
            )


def _sibling(path: Path, state: str) -> Path:
    path = path.absolute()
    return path.with_name(f".{path.name}.{state}")


def _flush_entries(folder: Path) -> None:
    """So that a new name survives a loss of power. Windows and some file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def require_empty(folder: Path) -> None:
    require_room_for_names(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OnnxTrainError(f"{folder} is not empty. Remove it, or choose another --output.")
