"""The rows of a file, for a classifier: a text and its label."""

import contextlib
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.labels import GAPS, doubts_about, is_number, label_of
from onnxtrain.data.parquet import ClassName
from onnxtrain.data.records import BadRowError, Columns, is_bookkeeping, text_of, tidy
from onnxtrain.data.store import Store
from onnxtrain.errors import OnnxTrainError, listing, suggestion
from onnxtrain.graph.storage import Array

_TEXTS = ("text", "sentence", "review", "query", "question", "utterance", "message", "content")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
_OF_A_PAIR = re.compile(
    r"(?:text|sentence|question)_?(?:[12ab]|pair)|passage|doc(?:ument)?|premise|hypothesis|answer"
)


@dataclass(frozen=True)
class Example:
    ids: Array
    label: str


class Labelled(Store[str]):
    """`tokenizer` truncates. `classes`, if given, are the only labels allowed."""

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: tokenizers.Tokenizer,
        reading: Reading,
        classes: Collection[str] | None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, reading, progress)
        self._asked = [name and tidy(name) for name in (reading.text_column, reading.label_column)]
        self._names = Columns([*self._asked, *_TEXTS, *_LABELS], "--text-column and --label-column")
        self._columns: tuple[str, str] | None = None
        self._classes, self._codes = classes, dict[str, int]()
        self._fill(tokenizer, self._names, is_language=False)
        self.labels = list(self._codes)
        self._digest.update("\0".join(self.labels).encode(errors="replace"))
        self.notices += doubts_about(self._codes, self._path) if classes is None else []

    def __getitem__(self, index: int) -> Example:
        numbers = self._read(index)
        return Example(numbers[1:], self.labels[numbers[0]])

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[str, str]:
        self._columns = self._columns or self._choose(fields)
        text_column, label_column = self._columns
        text, value = fields.pop(text_column, None), fields.pop(label_column, None)
        if not isinstance(text, str) or not text.strip():
            raise BadRowError(f'"{text_column}" holds no text. Fill it in')
        # A head may know a class only by its number, or by a name that is no longer taken.
        spellings = [str(value), *([str(value.number)] if isinstance(value, ClassName) else [])]
        for label in filter((self._classes or ()).__contains__, spellings):
            return text, label
        place = f"{self._path}, {self._unit} {line}"
        label = label_of(value, label_column, place, lambda: self._has_numbers)
        if self._classes is not None and label not in self._classes:
            raise BadRowError(f'no training row has the label "{label}". Fix it')
        return text, label

    def _numbers(self, parsed: str, encoding: tokenizers.Encoding, line: int) -> Array:
        if not encoding.ids:
            raise BadRowError("the text has no token that the model knows. Fix it")
        if encoding.overflowing:
            self._count_truncated(line, len(encoding.ids))
        return np.array([self._codes.setdefault(parsed, len(self._codes)), *encoding.ids])

    @functools.cached_property
    def _has_numbers(self) -> bool:
        """Whether all the labels are numbers, but for gaps. It takes a pass of its own."""
        assert self._columns
        for path in self._paths:
            for record in self._records(path, self._names, lambda _: None, prose=False):
                with contextlib.suppress(BadRowError):
                    label = str(record.fields().get(self._columns[1])).strip().lower()
                    if label and label not in GAPS and not is_number(label):
                        return False
        return True

    def _choose(self, fields: dict[str, Any]) -> tuple[str, str]:
        names = list(fields)
        text = self._column(names, self._asked[0], _TEXTS, self._asked[1])
        label = self._column(names, self._asked[1], _LABELS, text)
        if len(names) == 2 and bool(text) != bool(label):
            (other,) = (name for name in names if name != (text or label))
            if text and len(other.split("_")) > 2:
                raise OnnxTrainError(
                    f"{self._path} seems to have no header: it begins with {listing(names)}. "
                    "Add one, or pass --text-column and --label-column if that is one."
                )
            text, label = text or other, label or other
            self.notices.append(f'{self._path}: the text is "{text}", and the label "{label}".')
        texts = [name for name in names if name == text or _is_text(name, fields[name])]
        if not self._asked[0] and len(texts := [n for n in texts if n != label]) > 1:
            raise OnnxTrainError(
                f"{self._path} has the texts {listing(texts)}, as for pairs, and `classify` reads "
                "one. Join them in one column, or pass --text-column to use one alone."
            )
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


def _is_text(name: str, value: Any) -> bool:
    if not isinstance(value, str) or is_bookkeeping(name) or name.startswith(_LABELS):
        return False
    return name in _TEXTS or bool(_OF_A_PAIR.fullmatch(name)) or len(value.split()) > 3


def unlabelled_columns(column: str | None) -> Columns:
    return Columns([column, *_TEXTS], "--text-column")


def text_in(fields: dict[str, Any], column: str | None) -> str:
    """The text of a row that needs no label."""
    known = [name for name in _TEXTS if name in fields] or list(fields)
    if column is None and len(known) != 1 and _TEXTS[0] not in known:
        raise BadRowError(
            f"it is not clear which of {listing(fields)} is the text. Pass --text-column"
        )
    return text_of(fields, tidy(column) if column else known[0])
