"""The rows of a file, for a classifier: a text and its label."""

import math
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from onnxtrain.data.conversations import text_of
from onnxtrain.data.records import BadRowError, tidy
from onnxtrain.data.store import Files, Progress, Store
from onnxtrain.data.tokenizer import encode
from onnxtrain.errors import OnnxTrainError, listing, suggestion
from onnxtrain.graph.storage import Array

_TEXTS = ("text", "sentence", "review", "query", "question", "utterance", "message", "content")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")


@dataclass(frozen=True)
class Example:
    ids: Array
    label: str


class Labelled(Store):
    """`tokenizer` truncates. `classes`, if given, are the only labels allowed."""

    def __init__(
        self,
        files: Files,
        tokenizer: tokenizers.Tokenizer,
        *,
        text_column: str | None,
        label_column: str | None,
        classes: Collection[str] | None,
        skip_bad_rows: bool,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, progress)
        self._asked = text_column and tidy(text_column), label_column and tidy(label_column)
        self._columns: tuple[str, str] | None = None
        self._classes = classes
        codes: dict[str, int] = {}

        def parse(fields: dict[str, Any]) -> tuple[tokenizers.Encoding, str]:
            text, label = self._cells(fields)
            encoding = encode(tokenizer, text, special=True)
            if not encoding.ids:
                raise BadRowError("the text has no token that the model knows. Fix it")
            return encoding, label

        names = {*filter(None, self._asked), *_TEXTS, *_LABELS}
        for line, (encoding, label) in self._parsed(names, parse, skip_bad_rows):
            if encoding.overflowing:
                self._count_truncated(line, len(encoding.ids))
            self._add(np.array([codes.setdefault(label, len(codes)), *encoding.ids]))
        self.labels = list(codes)
        self._digest.update("\0".join(codes).encode(errors="replace"))
        spellings: dict[str, list[str]] = {}
        for label in codes:
            plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
            spellings.setdefault(plain, []).append(label)
        if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
            self.notices.append(
                f"{self._path}: these count as separate labels: {listing(alike, 3)}."
            )

    def __getitem__(self, index: int) -> Example:
        numbers = self._read(index)
        return Example(numbers[1:], self.labels[numbers[0]])

    def _cells(self, fields: dict[str, Any]) -> tuple[str, str]:
        self._columns = self._columns or self._choose(list(fields))
        text_column, label_column = self._columns
        text, label = fields.get(text_column), fields.get(label_column)
        if not isinstance(text, str) or not text.strip():
            raise BadRowError(f'"{text_column}" holds no text. Fill it in')
        if isinstance(label, list | dict):
            raise BadRowError(f'"{label_column}" holds several values. Give each row one label')
        if isinstance(label, float):  # A column of numbers with a gap in it is one of floats.
            label = None if math.isnan(label) else int(label) if label.is_integer() else label
        label = "" if label is None else str(label).strip()
        if not label:
            raise BadRowError(f'"{label_column}" is empty. Fill it in')
        if self._classes is not None and label not in self._classes:
            raise BadRowError(f'no training row has the label "{label}". Fix it')
        return text, label

    def _choose(self, names: Sequence[str]) -> tuple[str, str]:
        text = self._column(names, self._asked[0], _TEXTS, self._asked[1])
        label = self._column(names, self._asked[1], _LABELS, text)
        if len(names) == 2 and (text or label):
            (other,) = (name for name in names if name != (text or label))
            text, label = text or other, label or other
        if text is None or label is None or text == label:
            kind = "text" if text is None else "label"
            raise OnnxTrainError(
                f"{self._path} has {listing(names)}, and it is not clear which holds the {kind}. "
                f"Pass --{kind}-column."
            )
        return text, label

    def _column(
        self, names: Sequence[str], asked: str | None, usual: Sequence[str], taken: str | None
    ) -> str | None:
        if asked and asked not in names:
            raise OnnxTrainError(
                f'{self._path} has no column "{asked}". {suggestion(asked, names)}'
            )
        found = [name for name in usual if name in names and name != taken]
        return asked or (found[0] if len(found) == 1 or usual[0] in found else None)


def text_in(fields: dict[str, Any], column: str | None) -> str:
    """The text of a row that needs no label."""
    known = [name for name in _TEXTS if name in fields] or list(fields)
    if column is None and len(known) != 1 and _TEXTS[0] not in known:
        raise BadRowError(f'it is not clear which of {listing(fields)} is the text. Call it "text"')
    return text_of(fields, tidy(column) if column else known[0])
