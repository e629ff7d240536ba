"""Weight files mapped into memory, whose pages can be given back."""

import contextlib
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxtrain.errors import OnnxTrainError

CAN_RELEASE = sys.platform == "linux"
"""macOS takes the advice only as a hint, and a plan must not count on it."""


class ChangedFileError(OnnxTrainError):
    """Weights that are in use have been written over."""


class Mapped(mmap.mmap):
    path: Path
    status: os.stat_result

    def require_unchanged(self) -> None:
        """Reading past the end of a shortened file would end the process with a bus error."""
        is_changed = self.size() != len(self)
        # A file that was renamed, removed or replaced whole is still mapped as it was.
        with contextlib.suppress(OSError):
            now = self.path.stat()
            is_changed |= os.path.samestat(now, self.status) and (
                now.st_mtime_ns != self.status.st_mtime_ns
            )
        if is_changed:
            raise ChangedFileError(
                f"{self.path} holds the model's weights, and has changed while in use. Put the "
                "file back as it was. Then load the model again, or continue a run with --resume."
            )


_maps: weakref.WeakSet[Mapped] = weakref.WeakSet()


def map_file(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapped = Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped.status = path.absolute(), os.fstat(file.fileno())
    _maps.add(mapped)
    return np.frombuffer(mapped, np.uint8)


def release() -> None:
    """Stop holding any weight file's pages. They come back from the file when next read."""
    if CAN_RELEASE:
        for mapped in list(_maps):
            mapped.madvise(mmap.MADV_DONTNEED)


def file_of(tensor: ir.TensorProtocol | None) -> Mapped | None:
    holder = getattr(tensor, "raw", None)
    while isinstance(holder, np.ndarray):
        holder = holder.base
    return found if isinstance(found := getattr(holder, "obj", None), Mapped) else None


def mapped_bytes(tensor: ir.TensorProtocol) -> int:
    """The tensor's size if it lies in a mapped file, or else 0."""
    return 0 if file_of(tensor) is None else tensor.nbytes
