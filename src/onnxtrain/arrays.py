"""Arrays that share one buffer, and passes over them in cache-sized pieces on all cores."""

import contextlib
import functools
import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxtrain.machine import cores

Array = NDArray[Any]
Feeds = dict[str, Array]
"""A graph's inputs, by name."""
Result = TypeVar("Result")

_CHUNK = 1 << 18
"""Elements at a time: few enough for the cache, and enough that threads seldom need the lock."""
_FEWEST_CHUNKS = 2
"""Less than this for each thread does not pay for waking it."""


@dataclass(frozen=True)
class Rows:
    """A table's gradient that is zero but for the rows looked up. An index may repeat."""

    indices: Array
    values: Array

    def add_to(self, table: Array) -> None:
        if not self.indices.size:
            return
        indices = self.indices.reshape(-1) % len(table)
        values = self.values.reshape(len(indices), *table.shape[1:])
        order = np.argsort(indices, kind="stable")
        distinct, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
        once = counts == 1
        table[distinct[once]] += values[order[starts[once]]]
        for index, start, count in zip(distinct[~once], starts[~once], counts[~once], strict=True):
            table[index] += values[order[start : start + count]].sum(0)

    def dense(self, shape: Sequence[int], *, frugal: bool = False) -> Array:
        """The whole gradient. With `frugal`, the other rows take no memory until written to."""
        table = (_lazy_zeros if frugal else np.zeros)(tuple(shape), self.values.dtype)
        self.add_to(table)
        return table


def _lazy_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """NumPy asks for huge pages, which are faster to fill, but bring 2 MB along with each row."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, max(1, size * dtype.itemsize), access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype, size).reshape(shape)


def flat_zeros(like: Mapping[str, Array]) -> dict[str, Array]:
    """Zeros in the same shapes, one after another in a buffer for each type."""
    views: dict[str, Array] = {}
    for dtype in {array.dtype for array in like.values()}:
        shapes = {name: array.shape for name, array in like.items() if array.dtype == dtype}
        ends = list(itertools.accumulate(map(math.prod, shapes.values())))
        pieces = np.split(np.zeros(ends[-1], dtype), ends[:-1])
        views |= {name: p.reshape(shapes[name]) for name, p in zip(shapes, pieces, strict=True)}
    return {name: views[name] for name in like}


def in_chunks(work: Callable[..., Result], groups: Iterable[Sequence[Array]]) -> list[Result]:
    """Call `work` on matching flat pieces of each group's contiguous arrays.

    The pieces and the order of the results do not depend on the number of threads.
    """
    chunks = [
        [array[start : start + _CHUNK] for array in run]
        for run in _joined(groups)
        for start in range(0, run[0].size, _CHUNK)
    ]
    threads = max(1, min(cores(), len(chunks) // _FEWEST_CHUNKS))

    def work_of(thread: int) -> list[Result]:
        start, end = (len(chunks) * each // threads for each in (thread, thread + 1))
        with np.errstate(over="ignore", invalid="ignore"):  # Callers check for finite results.
            return [work(*chunk) for chunk in chunks[start:end]]

    others = [_pool(os.getpid()).submit(work_of, thread) for thread in range(1, threads)]
    return work_of(0) + [result for other in others for result in other.result()]


def clear(arrays: Iterable[Array]) -> None:
    in_chunks(lambda chunk: chunk.fill(0), ([array] for array in arrays))


def flat_runs(arrays: Iterable[Array]) -> list[Array]:
    """As few flat views as cover the arrays."""
    return [run for (run,) in _joined(zip(arrays))]


def _joined(groups: Iterable[Sequence[Array]]) -> Iterator[list[Array]]:
    """Flat views of the groups. Groups that lie side by side in all their buffers become one."""
    run: list[tuple[Array, int, int]] = []
    for group in groups:
        spans = list(map(_span, group))
        pairs = list(zip(run, spans, strict=False))
        if run and all(a[0] is b[0] and a[2] == b[1] for a, b in pairs):
            run = [(a[0], a[1], b[2]) for a, b in pairs]
            continue
        if run:
            yield [buffer[start:end] for buffer, start, end in run]
        run = spans
    if run:
        yield [buffer[start:end] for buffer, start, end in run]


def _span(array: Array) -> tuple[Array, int, int]:
    """The flat buffer that holds the array, and where in it."""
    assert array.flags.c_contiguous
    base = array.base
    is_flat = isinstance(base, np.ndarray) and base.strides == (array.itemsize,)
    if not is_flat or not isinstance(base, np.ndarray) or base.dtype != array.dtype:
        return array.reshape(-1), 0, array.size
    start = (array.ctypes.data - base.ctypes.data) // array.itemsize
    return base, start, start + array.size


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits a pool without its threads."""
    return ThreadPoolExecutor(thread_name_prefix="onnxtrain")
