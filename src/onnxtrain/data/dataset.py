"""The rows of a file, for a language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.records import BadRowError, SkippedRowError, is_filled
from onnxtrain.data.store import Store
from onnxtrain.data.tokenizer import Draft, Row, Tokenizer
from onnxtrain.graph.storage import Array

_SAMPLES, _LONGEST_SAMPLE = 32, 4000
_MEDIA = ("image", "images", "video", "videos")


class Dataset(Store[Draft]):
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
        self._fill(tokenizer.backend, self._mapped.columns, is_language=True)

    def __getitem__(self, index: int) -> Row:
        ids, supervised = np.divmod(self._read(index), 2)
        return Row(ids, supervised.astype(bool))

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[str, Draft]:
        if media := [key for key in self._refused if is_filled(fields.get(key))]:
            raise BadRowError(f'it has "{media[0]}", and only text trains. Remove it')
        draft = draft_of(fields, self._tokenizer, self._mapped)
        return draft.text, draft

    def _numbers(self, parsed: Draft, encoding: tokenizers.Encoding, line: int) -> Array:
        (row, stops), most = self._tokenizer.row(parsed, encoding), self._reading.max_length
        first = int(row.supervised.argmax()) if len(row.ids) else 0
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
        if len(row.ids) > most:
            self._count_truncated(line, most)
        for note in set(parsed.rendered.notes):
            self._count(line, note)
        if len(self.samples) < _SAMPLES:
            self.samples.append(parsed.text[:_LONGEST_SAMPLE])
        self.stop_ids.update(stops)
        return np.asarray((row.ids * 2 + row.supervised)[:most])
