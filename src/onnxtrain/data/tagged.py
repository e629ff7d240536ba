"""Sentences with a tag for each word."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Encoding

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.labels import list_in
from onnxtrain.data.parquet import ClassName
from onnxtrain.data.records import BadRowError, Columns, column_in, text_of, tidy
from onnxtrain.data.store import Store
from onnxtrain.data.tokenizer import Text, encode
from onnxtrain.graph.storage import Array

WORDS, TAGS = ("tokens", "words"), ("tags", "ner_tags", "ner", "labels", "upos", "pos_tags")
_WORD = re.compile(r"\w+|[^\w\s]")


@dataclass(frozen=True)
class Sentence:
    ids: Array
    starts: Array
    """The first token of each word that has any."""
    tags: Sequence[str] = ()
    types: None = None


class Words:
    """Encodes sentences that are split into words already. `tokenizer` truncates."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, reading: Reading) -> None:
        self.tokenizer = tokenizer
        self._names = [tidy(reading.text_column)] if reading.text_column else [*WORDS]
        self.tag_names = [tidy(reading.label_column)] if reading.label_column else [*TAGS]
        flags = "--text-column and --label-column"
        self.columns = Columns([*self._names, *self.tag_names], flags, tagged=True)
        # Without tags to check, a line of prose could pass for a word and its columns.
        self.question_columns = Columns([*self._names, "text"], "--text-column")
        # For a byte-level tokenizer, a word begins with its space.
        bare, spaced = (each.ids for each in encode(tokenizer, ["a", " a"], special=False))
        self._gap = " " * (len(bare) == len(spaced) and bare != spaced)

    def take(self, fields: dict[str, Any]) -> list[str]:
        column = column_in(fields, self._names, "--text-column")
        return [str(word) for word in _take_list(fields, column)]

    def asked_in(self, fields: dict[str, Any]) -> list[str]:
        """A plain `text` is split at spaces and around punctuation."""
        if "text" in fields and fields.keys().isdisjoint(self._names):
            return _WORD.findall(text_of(fields, "text"))
        return self.take(fields)

    def spaced(self, words: Sequence[str]) -> list[str]:
        return [self._gap + word for word in words]


class Tagged(Store[list[str]]):
    """`classes`, if given, are the only tags allowed."""

    def __init__(
        self,
        files: Sequence[Path],
        words: Words,
        reading: Reading,
        classes: Sequence[str] | None,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, reading, progress)
        self._words, self._classes, self._codes = words, classes, dict[str, int]()
        self._fill(words.tokenizer, words.columns, is_language=False)
        self.labels = list(self._codes)
        self._digest.update("\0".join(self.labels).encode(errors="replace"))
        if classes is None and all(map(str.isdecimal, self.labels)):
            self.notices.append(
                f"{self._path}: the tags are numbers, so each word is scored alone. "
                "With names such as B-person and O, whole entities are."
            )

    def __getitem__(self, index: int) -> Sentence:
        ids, starts, codes = self._read(index)
        return Sentence(ids, starts, [self.labels[code] for code in codes])

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[list[Text], list[str]]:
        words = self._words.take(fields)
        tags = _take_list(fields, column_in(fields, self._words.tag_names, "--label-column"))
        if len(words) != len(tags):
            raise BadRowError(f"it has {len(words)} words and {len(tags)} tags. Give each word one")
        return [self._words.spaced(words)], list(map(self._tag, tags))

    def _tag(self, value: Any) -> str:
        if not (tag := str(value).strip()):
            raise BadRowError("one of its tags is empty. Fill it in")
        numbered = [str(value.number)] if isinstance(value, ClassName) else []
        for known in [tag] if self._classes is None else {tag, *numbered} & {*self._classes}:
            return known
        raise BadRowError(f'no training row has the tag "{tag}". Fix it')

    def _numbers(self, parsed: list[str], encodings: list[Encoding], line: int) -> list[Array]:
        (encoding,) = encodings
        words, starts = first_tokens(encoding)
        if not words:
            raise BadRowError("the text has no token that the model knows. Fix it")
        if encoding.overflowing:
            self._tally.count_truncated(line, len(encoding.ids))
        elif len(words) < len(parsed):
            self._tally.count(line, "with a word that has no token, whose tag is left out")
        codes = [self._codes.setdefault(parsed[word], len(self._codes)) for word in words]
        return [np.array(encoding.ids), starts, np.array(codes)]


def first_tokens(encoding: Encoding) -> tuple[list[int], Array]:
    """The words that have a token, and the place of each one's first."""
    places: dict[int, int] = {}
    for place, word in enumerate(encoding.word_ids):
        if word is not None:
            places.setdefault(word, place)
    return list(places), np.array(list(places.values()), np.int64)


def _take_list(fields: dict[str, Any], column: str) -> list[Any]:
    value = fields.pop(column)
    values = list_in(value, column)
    values = value.split() if values is None and isinstance(value, str) else values
    if not values or any(each is None or isinstance(each, list | dict) for each in values):
        raise BadRowError(f'"{column}" is not a list with a text or a number for each word. Fix it')
    return values
