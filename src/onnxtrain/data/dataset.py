"""The rows of a file, for a language model."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from onnxtrain.data.examples import COLUMNS
from onnxtrain.data.records import BadRowError
from onnxtrain.data.store import Files, Progress, Store
from onnxtrain.data.tokenizer import Row


class Dataset(Store):
    def __init__(
        self,
        files: Files,
        tokenize: Callable[[dict[str, Any]], Row],
        *,
        max_length: int,
        vocabulary: int,
        skip_bad_rows: bool,
        columns: Collection[str] = COLUMNS,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, progress)

        def parse(fields: dict[str, Any]) -> Row:
            return _checked(tokenize(fields), vocabulary)

        emptied = f"skipped, with no answer in the first {max_length} tokens; raise --max-length"
        for line, row in self._parsed(columns, parse, skip_bad_rows, prose=True):
            if not row.supervised[:max_length].any():
                self._count(line, emptied)
                continue
            if len(row.ids) > max_length:
                self._count_truncated(line, max_length)
            self._add((row.ids * 2 + row.supervised)[:max_length])

    def __getitem__(self, index: int) -> Row:
        ids, supervised = np.divmod(self._read(index), 2)
        return Row(ids, supervised.astype(bool))


def _checked(row: Row, vocabulary: int) -> Row:
    if not row.supervised.any():
        raise BadRowError("no token follows the first, so there is nothing to learn. Lengthen it")
    if row.ids.max() >= vocabulary:
        raise BadRowError(
            f"it has token {row.ids.max()}, and the model knows only {vocabulary}. "
            "Use the model's own tokenizer"
        )
    return row
