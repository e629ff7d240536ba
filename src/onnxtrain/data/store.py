"""Tokenized rows, kept in a temporary file so that memory does not grow with the data."""

import abc
import array
import hashlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import tokenizers

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.formats import read_rows
from onnxtrain.data.records import (
    BadRowError,
    Columns,
    Record,
    SkippedRowError,
    is_bookkeeping,
    is_filled,
)
from onnxtrain.data.tokenizer import encodable, encode
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array

Parsed = TypeVar("Parsed")

_LINES_NAMED, _MOST_OUTCOMES = 3, 24
_BATCH_CHARACTERS = 1 << 16


class Store(abc.ABC, Generic[Parsed]):
    """Reads and checks whole files. `notices` counts every row and field that was cut or left out.

    A subclass says how a row's fields become a text, and how its tokens become numbers to keep.
    """

    def __init__(self, files: Sequence[Path], reading: Reading, progress: Progress | None) -> None:
        self._paths, self._reading, self._progress = files, reading, progress
        self._path, self._unit = files[0], "line"
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._digest = hashlib.sha256()
        self._counts, self._lines = Counter[str](), dict[str, list[int]]()
        self.notices: list[str] = []
        self.longest = 0

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @abc.abstractmethod
    def _parse(self, fields: dict[str, Any], line: int) -> tuple[str, Parsed]:
        """Removes the fields that it reads."""

    @abc.abstractmethod
    def _numbers(self, parsed: Parsed, encoding: tokenizers.Encoding, line: int) -> Array: ...

    def _fill(self, backend: tokenizers.Tokenizer, columns: Columns, *, is_language: bool) -> None:
        def encoded(batch: list[tuple[int, str, Parsed]]) -> list[tokenizers.Encoding]:
            return encode(backend, [text for _, text, _ in batch], special=not is_language)

        for path in self._paths:
            self._path = path
            records = self._records(path, columns, self.notices.append, prose=is_language)
            with ThreadPoolExecutor(1) as tokenizing:  # One batch, while the next is parsed.
                waiting = list[tuple[int, str, Parsed]](), tokenizing.submit(encoded, [])
                for batch in self._batches(records):
                    done, waiting = waiting, (batch, tokenizing.submit(encoded, batch))
                    self._keep(done[0], done[1].result())
                self._keep(waiting[0], waiting[1].result())
            self._tell()
        if not len(self):
            remedies = self.notices or ["Add some."]
            raise OnnxTrainError(" ".join([f"{self._path} has no rows to learn from.", *remedies]))

    def _records(
        self, path: Path, columns: Columns, notify: Callable[[str], None], prose: bool
    ) -> Iterator[Record]:
        return read_rows(path, columns, notify, encoding=self._reading.encoding, prose=prose)

    def _batches(self, records: Iterator[Record]) -> Iterator[list[tuple[int, str, Parsed]]]:
        batch, size = [], 0
        for record in records:
            self._unit = record.unit
            try:
                text, parsed = self._parse(fields := record.fields(), record.number)
                batch.append((record.number, encodable(text), parsed))
            except (BadRowError, SkippedRowError) as error:
                self._leave_out(record.number, error)
                continue
            for key, value in fields.items():
                if is_filled(value) and not is_bookkeeping(key):
                    self._count(record.number, f'with "{key[:40]}", which is not trained on')
            if (size := size + len(text) + 200) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _keep(
        self, batch: list[tuple[int, str, Parsed]], encodings: list[tokenizers.Encoding]
    ) -> None:
        for (line, _, parsed), encoding in zip(batch, encodings, strict=True):
            try:
                numbers = self._numbers(parsed, encoding, line)
            except (BadRowError, SkippedRowError) as error:
                self._leave_out(line, error)
                continue
            self.longest = max(self.longest, len(numbers))
            stored = numbers.astype("<u4").tobytes()
            self._digest.update(len(stored).to_bytes(8) + stored)
            self._offsets.append(self._offsets[-1] + self._file.write(stored))
        if self._progress:
            self._progress(self._path, len(self))

    def _leave_out(self, line: int, error: Exception) -> None:
        if isinstance(error, BadRowError) and not self._reading.skip_bad_rows:
            raise OnnxTrainError(
                f"{self._path}, {self._unit} {line}: {error}, or pass --skip-bad-rows."
            ) from None
        self._count(line, "skipped as bad" if isinstance(error, BadRowError) else str(error))

    def _count(self, line: int, outcome: str) -> None:
        is_new = outcome not in self._counts
        if is_new and len(self._counts) >= _MOST_OUTCOMES and outcome.startswith('with "'):
            outcome = "with yet other fields that are not trained on"
        self._counts[outcome] += 1
        self._lines[outcome] = sorted([*self._lines.get(outcome, ()), line])[:_LINES_NAMED]

    def _count_truncated(self, line: int, length: int) -> None:
        self._count(line, f"truncated to {length} tokens; raise --max-length to keep more")

    def _tell(self) -> None:
        for what, count in sorted(self._counts.items(), reverse=True):
            lines = ", ".join(map(str, self._lines[what]))
            lines += f" and {count - _LINES_NAMED} more" * (count > _LINES_NAMED)
            rows = f"{count} row{'s' * (count > 1)}"
            self.notices.append(f"{self._path}: {rows} {what} ({self._unit} {lines}).")
        self._counts.clear()
        self._lines.clear()

    def _read(self, index: int) -> Array:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        return np.frombuffer(self._file.read(end - start), "<u4").astype(np.int64)
