"""Weight files mapped into memory, whose pages can be given back."""

import mmap
import weakref
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

CAN_RELEASE = hasattr(mmap, "MADV_DONTNEED")
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def map_file(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(mapped)
    return np.frombuffer(mapped, np.uint8)


def release() -> None:
    """Stop holding any weight file's pages. They come back from the file when next read."""
    if CAN_RELEASE:
        for mapped in list(_maps):
            mapped.madvise(mmap.MADV_DONTNEED)


def mapped_bytes(tensor: ir.TensorProtocol) -> int:
    """The tensor's size if it lies in a mapped file, or else 0."""
    holder = getattr(tensor, "raw", None)
    while isinstance(holder, np.ndarray):
        holder = holder.base
    return tensor.nbytes if isinstance(getattr(holder, "obj", None), mmap.mmap) else 0
