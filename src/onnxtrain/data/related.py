"""Texts that belong together: an anchor, its positive, and perhaps some negatives."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Encoding

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.records import BadRowError, Columns, column_in, is_filled, parse_cell, tidy
from onnxtrain.data.store import Store
from onnxtrain.data.tokenizer import Text
from onnxtrain.graph.storage import Array

ANCHORS = ("anchor", "query", "question", "sentence1", "text1")
POSITIVES = ("positive", "pos", "positives")
DOCUMENTS = (*POSITIVES, "passage", "document", "answer", "sentence2", "text2")
_NEGATIVE = re.compile(r"(?:hard_)?neg(?:atives?)?(?:_?\d+)?")
_PACKED_TEXTS = re.compile(r"""\[\s*(?:["'].*["']\s*)?\]""", re.DOTALL)


@dataclass(frozen=True)
class Related:
    texts: list[Array]
    """The anchor's tokens, the positive's, and each negative's."""

    @functools.cached_property
    def ids(self) -> Array:
        return np.concatenate(self.texts)


class RelatedTexts(Store[None]):
    """`prompted` takes a text and whether it is an anchor. `tokenizer` truncates."""

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: tokenizers.Tokenizer,
        reading: Reading,
        prompted: Callable[[str, bool], str],
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, reading, progress)
        self._prompted, self.most_texts = prompted, 0
        self._anchors = [tidy(reading.text_column)] if reading.text_column else ANCHORS
        self._positives = [tidy(reading.pair_column)] if reading.pair_column else DOCUMENTS
        columns = Columns([*self._anchors, *self._positives], "--text-column and --pair-column")
        self._fill(tokenizer, columns, is_language=False)

    def __getitem__(self, index: int) -> Related:
        return Related(self._read(index))

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[list[Text], None]:
        if str(fields.get("label")).strip().lower() in ("0", "0.0", "false"):
            raise BadRowError(
                'its "label" says that the texts do not belong together. Keep only those that do, '
                "or pass --task classify"
            )
        columns = [column_in(fields, self._anchors, "--text-column")]
        columns += [column_in(fields.keys() - columns, self._positives, "--pair-column")]
        texts = []
        for column in columns:
            if not (own := _take_texts(fields, column)):
                raise BadRowError(f'"{column}" holds no text. Fill it in')
            if len(own) > 1:
                self._tally.count(line, f'with several texts in "{column}", of which one is read')
            texts.append(own[0])
        for column in list(filter(_NEGATIVE.fullmatch, fields)):
            texts += _take_texts(fields, column)
        return [self._prompted(text, not index) for index, text in enumerate(texts)], None

    def _numbers(self, parsed: None, encodings: list[Encoding], line: int) -> list[Array]:
        if not all(each.ids for each in encodings):
            raise BadRowError("a text has no token that the model knows. Fix it")
        if any(each.overflowing for each in encodings):
            self._tally.count_truncated(line, self._reading.max_length)
        self.most_texts = max(self.most_texts, len(encodings))
        return [np.array(each.ids) for each in encodings]


def _take_texts(fields: dict[str, Any], column: str) -> list[str]:
    value = fields.pop(column)
    if isinstance(value, str) and _PACKED_TEXTS.fullmatch(value.strip()):
        value = parse_cell(value)
    texts = list(filter(is_filled, value if isinstance(value, list) else [value]))
    if not all(isinstance(text, str) for text in texts):
        raise BadRowError(f'"{column}" is neither a text nor a list of them. Put it in quotes')
    return [text for text in texts if text.strip()]
