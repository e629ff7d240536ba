"""Tokenized rows, kept in a temporary file so that memory does not grow with the data."""

import array
import hashlib
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxtrain.data.formats import read_rows
from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array

Parsed = TypeVar("Parsed")
Files = Path | Sequence[Path]
Progress = Callable[[Path, int], None]
"""Is told, after each row, its file and how many rows have been kept."""

_LINES_NAMED = 3


class Store:
    """Reads and checks whole files. `notices` counts every row that was cut or left out."""

    def __init__(self, files: Files, progress: Progress | None) -> None:
        self._progress = progress
        self._paths = [files] if isinstance(files, Path) else files
        self._path = self._paths[0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._digest = hashlib.sha256()
        self._outcomes: dict[str, array.array[int]] = {}
        self.notices: list[str] = []
        self.longest = 0

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _parsed(
        self,
        columns: Collection[str],
        parse: Callable[[dict[str, Any]], Parsed],
        skip_bad: bool,
        *,
        prose: bool = False,
    ) -> Iterator[tuple[int, Parsed]]:
        """Each good row with its line number, for the caller to `_add` or to `_count`."""
        for path in self._paths:
            self._path, self._outcomes = path, {}
            for row in read_rows(path, columns, self.notices.append, prose=prose):
                try:
                    yield row.number, parse(row.fields())
                except BadRowError as error:
                    if not skip_bad:
                        raise OnnxTrainError(
                            f"{path}, {row.unit} {row.number}: {error}, or pass --skip-bad-rows."
                        ) from None
                    self._count(row.number, "skipped as bad")
            for what, lines in sorted(self._outcomes.items(), reverse=True):
                named = ", ".join(map(str, lines[:_LINES_NAMED]))
                rest = f" and {len(lines) - _LINES_NAMED} more" * (len(lines) > _LINES_NAMED)
                count = f"{len(lines)} row{'s' * (len(lines) > 1)}"
                self.notices.append(f"{path}: {count} {what} ({row.unit} {named}{rest}).")
        if not len(self):
            remedies = self.notices or ["Add some."]
            raise OnnxTrainError(" ".join([f"{self._path} has no rows to learn from.", *remedies]))

    def _count(self, line: int, outcome: str) -> None:
        self._outcomes.setdefault(outcome, array.array("q")).append(line)

    def _count_truncated(self, line: int, length: int) -> None:
        self._count(line, f"truncated to {length} tokens; raise --max-length to keep more")

    def _add(self, numbers: Array) -> None:
        self.longest = max(self.longest, len(numbers))
        stored = numbers.astype("<u4").tobytes()
        self._digest.update(len(stored).to_bytes(8) + stored)
        self._offsets.append(self._offsets[-1] + self._file.write(stored))
        if self._progress:
            self._progress(self._path, len(self))

    def _read(self, index: int) -> Array:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        return np.frombuffer(self._file.read(end - start), "<u4").astype(np.int64)
