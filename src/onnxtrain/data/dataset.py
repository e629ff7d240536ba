"""The rows of a file, for a language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Encoding

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.records import BadRowError, Columns, SkippedRowError, is_filled
from onnxtrain.data.store import Store
from onnxtrain.data.tokenizer import Draft, Row, Tokenizer
from onnxtrain.graph.storage import Array

_SAMPLES, _LONGEST_SAMPLE = 32, 4000
_MEDIA = ("image", "images", "video", "videos")


class Drafts(Store[list[Draft]]):
    """Each row is one or more sequences, some of whose tokens are supervised."""

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: Tokenizer,
        reading: Reading,
        vocabulary: int,
        progress: Progress | None = None,
        *,
        sees_images: bool = False,
    ) -> None:
        super().__init__(files, reading, progress)
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._refused = _MEDIA if sees_images else ()
        self.stop_ids = set(tokenizer.stop_ids)
        """With those that the rows teach to end an answer."""
        self.samples: list[str] = []
        """The first rows' texts."""
        self._mapped = Mapped.of(reading)
        self._fill(tokenizer.backend, self._columns(), is_language=True)

    def _columns(self) -> Columns:
        return self._mapped.columns

    def _drafts(self, fields: dict[str, Any]) -> list[Draft]:
        return [draft_of(fields, self._tokenizer, self._mapped)]

    def _sequences(self, index: int) -> list[Row]:
        return [Row(numbers // 2, numbers % 2 == 1) for numbers in self._read(index)]

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[list[str], list[Draft]]:
        if media := [key for key in self._refused if is_filled(fields.get(key))]:
            raise BadRowError(f'it has "{media[0]}", and only text trains. Remove it')
        drafts = self._drafts(fields)
        return [draft.text for draft in drafts], drafts

    def _numbers(self, parsed: list[Draft], encodings: list[Encoding], line: int) -> list[Array]:
        most = self._reading.max_length
        rows, stops = zip(*map(self._tokenizer.row, parsed, encodings), strict=True)
        for row in rows:
            self._require_learnable(row)
        if any(len(row.ids) > most for row in rows):
            self._tally.count_truncated(line, most)
        for note in {note for draft in parsed for note in draft.rendered.notes}:
            self._tally.count(line, note)
        if len(self.samples) < _SAMPLES:
            self.samples.append(parsed[0].text[:_LONGEST_SAMPLE])
        self.stop_ids.update(*stops)
        return [np.asarray((row.ids * 2 + row.supervised)[:most]) for row in rows]

    def _require_learnable(self, row: Row) -> None:
        first, most = int(row.supervised.argmax()) if len(row.ids) else 0, self._reading.max_length
        if not first:
            raise BadRowError(
                "no token follows the first, so there is nothing to learn. Lengthen it"
            )
        if row.ids.max() >= self._vocabulary:
            raise BadRowError(
                f"it has token {row.ids.max()}, and the model knows only {self._vocabulary}. "
                "Use the model's own tokenizer"
            )
        if first >= most:
            raise SkippedRowError(
                f"skipped, with no answer in the first {most} tokens; raise --max-length"
            )


class Dataset(Drafts):
    def __getitem__(self, index: int) -> Row:
        return self._sequences(index)[0]
