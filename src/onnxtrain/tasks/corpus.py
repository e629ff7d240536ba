"""The rows that a run trains and validates on."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from onnxtrain.data.batches import hold_out
from onnxtrain.data.formats import Split, files_of
from onnxtrain.data.store import Progress
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

Item = TypeVar("Item", covariant=True)

_SECONDS_BETWEEN_LINES = 10


class Rows(Protocol[Item]):
    notices: list[str]
    longest: int

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Item: ...


@dataclass(frozen=True)
class Selection(Generic[Item]):
    dataset: Rows[Item]
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Item:
        return self.dataset[int(self.indices[position])]

    @property
    def fingerprint(self) -> str:
        chosen = self.indices.astype("<i8").tobytes()
        return hashlib.sha256(self.dataset.fingerprint.encode() + chosen).hexdigest()

    def groups(self, size: int, activity: str, observer: Observer) -> Iterator[list[Item]]:
        """All the rows, a few at a time, with progress shown."""
        observer.begin(activity, len(self))
        for start in range(0, len(self), size):
            group = [self[index] for index in range(start, min(start + size, len(self)))]
            yield group
            observer.advance(len(group))


class Corpus(Generic[Item]):
    """Reads a run's files on first use."""

    def __init__(
        self,
        settings: Settings,
        read: Callable[[list[Path], Progress], Rows[Item]],
        observer: Observer,
    ) -> None:
        self._settings, self._read, self._observer = settings, read, observer

    @property
    def train(self) -> Selection[Item]:
        return self._split[0]

    @functools.cached_property
    def valid(self) -> Selection[Item] | None:
        if self._settings.valid == "none":
            return None
        if self._settings.valid is not None:
            return self.read(Path(self._settings.valid), "valid")
        if self._has_own_validation:
            return self.read(Path(self._settings.data), "valid")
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
        files = next(filter(None, (files_of(path, split) for split in splits)), None)
        if files is None:
            raise OnnxTrainError(
                f"{path} has no file named like {splits[0]}.jsonl or {splits[0]}.csv. "
                "Rename one, or give its path."
            )
        if path.is_dir():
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
        return (data := Path(self._settings.data)).is_dir() and bool(files_of(data, "valid"))

    @functools.cached_property
    def _split(self) -> tuple[Selection[Item], Selection[Item]]:
        whole = self.read(Path(self._settings.data), "train")
        kept, held = whole.indices, whole.indices[:0]
        if self._settings.valid is None and not self._has_own_validation:
            kept, held = hold_out(len(whole), self._settings.seed)
        return Selection(whole.dataset, kept), Selection(whole.dataset, held)
