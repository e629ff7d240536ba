"""Reading JSON with clear errors, and writing so that a crash leaves the old state or the new."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from onnxtrain.errors import OnnxTrainError

StrPath = str | os.PathLike[str]
Shape = TypeVar("Shape")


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
        partial.replace(path)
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
            path.rename(previous)
        partial.rename(path)
        _flush_entries(path.parent)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OnnxTrainError(f"{folder} is not empty. Remove it, or choose another --output.")
