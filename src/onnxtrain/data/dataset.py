"""Tokenized rows, kept in a temporary file so that memory does not grow with the data."""

import array
import hashlib
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.records import BadRowError, read_lines
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError, listing


class Dataset:
    """Reads and checks the whole file. `notices` counts every row that was cut or left out."""

    def __init__(
        self,
        path: Path,
        tokenize: Callable[[dict[str, Any]], Row],
        *,
        max_length: int,
        vocabulary: int,
        skip_bad_rows: bool,
    ) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        digest = hashlib.sha256()
        bad, truncated, emptied = (array.array("q") for _ in range(3))
        for line in read_lines(path):
            try:
                row = tokenize(line.fields())
                _check(row, vocabulary)
            except BadRowError as error:
                if not skip_bad_rows:
                    raise OnnxTrainError(
                        f"{path}, line {line.number}: {error}, or pass --skip-bad-rows."
                    ) from None
                bad.append(line.number)
                continue
            if not row.supervised[:max_length].any():
                emptied.append(line.number)
                continue
            if len(row.ids) > max_length:
                truncated.append(line.number)
            stored = (row.ids * 2 + row.supervised)[:max_length].astype("<u4").tobytes()
            digest.update(len(stored).to_bytes(8) + stored)
            self._offsets.append(self._offsets[-1] + self._file.write(stored))
        self.fingerprint = digest.hexdigest()
        outcomes = [
            (bad, "skipped as bad"),
            (truncated, f"truncated to {max_length} tokens; raise --max-length to keep more"),
            (
                emptied,
                f"skipped, with no answer in the first {max_length} tokens; raise --max-length",
            ),
        ]
        self.notices = [
            f"{path}: {len(lines)} row{'s' * (len(lines) > 1)} {what} "
            f"(line {listing(map(str, lines), 3)})."
            for lines, what in outcomes
            if lines
        ]
        if not len(self):
            raise OnnxTrainError(
                "\n".join([f"{path} has no rows to learn from.", *(self.notices or ["Add some."])])
            )

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        ids, supervised = np.divmod(np.frombuffer(self._file.read(end - start), "<u4"), 2)
        return Row(ids.astype(np.int64), supervised.astype(bool))


def _check(row: Row, vocabulary: int) -> None:
    if not row.supervised.any():
        raise BadRowError("no token follows the first, so there is nothing to learn. Lengthen it")
    if row.ids.max() >= vocabulary:
        raise BadRowError(
            f"it has token {row.ids.max()}, and the model knows only {vocabulary}. "
            "Use the model's own tokenizer"
        )
