"""Tokenized rows, kept in a temporary file so that memory does not grow with the data."""

import abc
import array
import hashlib
import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import tokenizers
from tokenizers import Encoding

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
from onnxtrain.data.tally import Tally
from onnxtrain.data.tokenizer import Text, encodable, encode
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array

Parsed = TypeVar("Parsed")
_Batch = list[tuple[int, Sequence[Text], Parsed]]

_BETWEEN = np.array(2**32 - 1, "<u4")
_BATCH_CHARACTERS = 1 << 16


class Store(abc.ABC, Generic[Parsed]):
    """Reads and checks whole files. `notices` counts every row and field that was cut or left out.

    A subclass says how a row's fields become texts, and how their tokens become numbers to keep.
    """

    def __init__(self, files: Sequence[Path], reading: Reading, progress: Progress | None) -> None:
        self._paths, self._reading, self._progress = files, reading, progress
        self._tally = Tally(files[0], reading.skip_bad_rows)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._digest = hashlib.sha256()
        self.notices: list[str] = []
        self.longest = 0

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @abc.abstractmethod
    def _parse(self, fields: dict[str, Any], line: int) -> tuple[Sequence[Text], Parsed]:
        """Removes the fields that it reads."""

    @abc.abstractmethod
    def _numbers(self, parsed: Parsed, encodings: list[Encoding], line: int) -> Sequence[Array]:
        """What to keep of the row: an array for each of its sequences."""

    def _fill(self, backend: tokenizers.Tokenizer, columns: Columns, *, is_language: bool) -> None:
        def encoded(batch: _Batch[Parsed]) -> list[Encoding]:
            texts = [text for _, own, _ in batch for text in own]
            return encode(backend, texts, special=not is_language)

        for path in self._paths:
            self._tally = Tally(path, self._reading.skip_bad_rows)
            records = self._records(path, columns, self.notices.append, prose=is_language)
            with ThreadPoolExecutor(1) as tokenizing:  # One batch, while the next is parsed.
                waiting: tuple[_Batch[Parsed], Future[list[Encoding]]]
                waiting = [], tokenizing.submit(encoded, [])
                for batch in self._batches(records):
                    done, waiting = waiting, (batch, tokenizing.submit(encoded, batch))
                    self._keep(done[0], done[1].result())
                self._keep(waiting[0], waiting[1].result())
            self.notices += self._tally.notices()
        if not len(self):
            remedies = self.notices or ["Add some."]
            raise OnnxTrainError(" ".join([f"{self._path} has no rows to learn from.", *remedies]))

    @property
    def _path(self) -> Path:
        return self._tally.path

    def _records(
        self, path: Path, columns: Columns, notify: Callable[[str], None], prose: bool
    ) -> Iterator[Record]:
        return read_rows(path, columns, notify, encoding=self._reading.encoding, prose=prose)

    def _batches(self, records: Iterator[Record]) -> Iterator[_Batch[Parsed]]:
        batch, size, tally = [], 0, self._tally
        for record in records:
            tally.unit = record.unit
            try:
                texts, parsed = self._parse(fields := record.fields(), record.number)
                whole = (text if isinstance(text, str) else "".join(text) for text in texts)
                size += sum(len(encodable(text)) + 200 for text in whole)
                batch.append((record.number, texts, parsed))
            except (BadRowError, SkippedRowError) as error:
                tally.leave_out(record.number, error)
                continue
            for key, value in fields.items():
                if is_filled(value) and not is_bookkeeping(key):
                    tally.count(record.number, f'with "{key[:40]}", which is not trained on')
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        yield batch

    def _keep(self, batch: _Batch[Parsed], encodings: list[Encoding]) -> None:
        remaining = iter(encodings)
        for line, texts, parsed in batch:
            try:
                parts = self._numbers(parsed, [next(remaining) for _ in texts], line)
            except (BadRowError, SkippedRowError) as error:
                self._tally.leave_out(line, error)
                continue
            self.longest = max(self.longest, *map(len, parts))
            stored = _BETWEEN.tobytes().join(part.astype("<u4").tobytes() for part in parts)
            self._digest.update(len(stored).to_bytes(8) + stored)
            self._offsets.append(self._offsets[-1] + self._file.write(stored))
        if self._progress:
            self._progress(self._path, len(self))

    def _read(self, index: int) -> list[Array]:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        numbers = np.frombuffer(self._file.read(end - start), "<u4").astype(np.int64)
        edges = [-1, *np.flatnonzero(numbers == _BETWEEN), len(numbers)]
        return [numbers[before + 1 : after] for before, after in itertools.pairwise(edges)]
