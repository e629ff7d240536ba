"""The rows that a run trains and validates on."""

import datetime
import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from onnxtrain.data.batches import hold_out
from onnxtrain.data.sources import Split
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array
from onnxtrain.observer import Observer

Item = TypeVar("Item", covariant=True)
Progress = Callable[[Path, int], None]
"""Is told, now and then, a file and how many rows have been kept."""

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Where a run's rows are, and how they are read."""

    data: str
    valid: str | None
    seed: int
    text_column: str | None
    label_column: str | None
    pair_column: str | None
    prompt_column: str | None
    completion_column: str | None
    encoding: str | None
    skip_bad_rows: bool
    max_length: int
    image_size: int | None
    image_mean: str | None
    image_std: str | None
    today: datetime.date
    """The date that chat templates see."""


class Stored(Protocol[Item]):
    notices: list[str]
    longest: int

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Item: ...


@dataclass(frozen=True)
class Selection(Generic[Item]):
    dataset: Stored[Item]
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Item:
        return self.dataset[int(self.indices[position])]

    @property
    def fingerprint(self) -> str:
        chosen = self.indices.astype("<i8").tobytes()
        return hashlib.sha256(self.dataset.fingerprint.encode() + chosen).hexdigest()

    def spread(self, most: int) -> "Selection[Item]":
        """At most that many rows, from all over."""
        return Selection(self.dataset, self.indices[:: math.ceil(len(self) / most)])

    def groups(self, size: int, activity: str, observer: Observer) -> Iterator[list[Item]]:
        """All the rows, a few at a time, with progress shown."""
        observer.begin(activity, len(self))
        for start in range(0, len(self), size):
            group = [self[index] for index in range(start, min(start + size, len(self)))]
            yield group
            observer.advance(len(group))


class Corpus(Generic[Item]):
    """Reads a run's files on first use. `find` gives a path's files for a split, if it has any."""

    def __init__(
        self,
        reading: Reading,
        read: Callable[[list[Path], Progress], Stored[Item]],
        find: Callable[[Path, Split], list[Path]],
        observer: Observer,
    ) -> None:
        self._reading, self._read, self._find, self._observer = reading, read, find, observer

    @property
    def train(self) -> Selection[Item]:
        return self._split[0]

    @functools.cached_property
    def valid(self) -> Selection[Item] | None:
        if self._reading.valid == "none":
            return None
        if self._reading.valid is not None:
            return self.read(Path(self._reading.valid), "valid")
        if self._has_own_validation:
            return self.read(Path(self._reading.data), "valid")
        if not self._split[1]:
            self._observer.notify(
                "There are too few rows to hold any out. Pass --valid to validate."
            )
        return self._split[1] or None

    @property
    def longest(self) -> int:
        """No row has more tokens."""
        return max(rows.dataset.longest for rows in (self.train, self.valid) if rows)

    def read(self, path: Path, *splits: Split) -> Selection[Item]:
        """From a folder, the first of the splits that it has. The default is for scoring."""
        splits = splits or ("test", "valid")
        files = next(filter(None, (self._find(path, split) for split in splits)), None)
        if files is None:
            raise OnnxTrainError(
                f"{path} has no file named like {splits[0]}.jsonl or {splits[0]}.csv. "
                "Rename one, or give its path."
            )
        if files != [path]:
            self._observer.notify(f"Reading {listing(map(str, files), 3)}.")
        dataset = self._read(files, self._progress())
        for notice in dataset.notices:
            self._observer.notify(notice)
        return Selection(dataset, np.arange(len(dataset)))

    def _progress(self) -> Progress:
        """A line now and then, since a file's number of rows is unknown until its end."""
        last = time.monotonic()

        def tell(path: Path, rows: int) -> None:
            nonlocal last
            if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
                last = now
                self._observer.notify(f"Reading {path}: {rows:,} rows so far.")

        return tell

    @property
    def _has_own_validation(self) -> bool:
        data = Path(self._reading.data)
        return data.is_dir() and self._find(data, "valid") not in ([], [data])

    @functools.cached_property
    def _split(self) -> tuple[Selection[Item], Selection[Item]]:
        whole = self.read(Path(self._reading.data), "train")
        kept, held = whole.indices, whole.indices[:0]
        if self._reading.valid is None and not self._has_own_validation:
            kept, held = hold_out(len(whole), self._reading.seed)
        return Selection(whole.dataset, kept), Selection(whole.dataset, held)
