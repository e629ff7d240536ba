"""The rows of a file, for an encoder: a text or a pair, with its label, labels or number."""

import abc
import contextlib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import Encoding

from onnxtrain.data.columns import LABELS, SCORES, Chosen, known_columns, labelled_columns
from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.labels import GAPS, doubts_about, is_number, label_of, list_in, number_in
from onnxtrain.data.parquet import ClassName
from onnxtrain.data.records import BadRowError
from onnxtrain.data.store import Store
from onnxtrain.data.tokenizer import Text
from onnxtrain.graph.storage import Array

Label = str | tuple[str, ...]


@dataclass(frozen=True)
class Example:
    ids: Array
    label: Any = None
    types: Array | None = None
    """For a pair, which of its texts each token belongs to."""


class _WithTargets(Store[Any]):
    """`tokenizer` truncates. A row's numbers begin with one that stands for its target."""

    USUAL: Sequence[str]

    def _load(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._names = known_columns(self._reading, self.USUAL)
        self.columns: Chosen | None = None
        self._fill(tokenizer, self._names, is_language=False)

    @property
    def has_pairs(self) -> bool:
        return bool(self.columns and self.columns.pair)

    def __getitem__(self, index: int) -> Example:
        numbers, *types = self._read(index)
        return Example(numbers[1:], self._decoded(int(numbers[0])), *types)

    @abc.abstractmethod
    def _target(self, value: Any, column: str, line: int) -> Any: ...

    @abc.abstractmethod
    def _encoded(self, target: Any) -> int: ...

    @abc.abstractmethod
    def _decoded(self, code: int) -> Any: ...

    def _parse(self, fields: dict[str, Any], line: int) -> tuple[list[Text], Any]:
        if self.columns is None:
            self.columns = labelled_columns(fields, self._reading, self.USUAL, self._path)
            self.notices += filter(None, [self.columns.notice])
        text, column = self.columns.take_text(fields), self.columns.label
        return [text], self._target(fields.pop(column, None), column, line)

    def _numbers(self, parsed: Any, encodings: list[Encoding], line: int) -> list[Array]:
        (encoding,) = encodings
        if not encoding.ids:
            raise BadRowError("the text has no token that the model knows. Fix it")
        if encoding.overflowing:
            self._tally.count_truncated(line, len(encoding.ids))
        types = [np.array(encoding.type_ids)] if self.has_pairs else []
        return [np.array([self._encoded(parsed), *encoding.ids]), *types]


class Labelled(_WithTargets):
    """`classes`, if given, are the only labels allowed. A list of labels becomes a tuple."""

    USUAL = LABELS

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: tokenizers.Tokenizer,
        reading: Reading,
        classes: Sequence[str] | None,
        progress: Progress | None = None,
        *,
        lists: bool = True,
    ) -> None:
        super().__init__(files, reading, progress)
        self._classes, self._lists, self._codes = classes, lists, dict[Label, int]()
        self._load(tokenizer)
        self._targets = list(self._codes)
        self.has_lists = any(isinstance(each, tuple) for each in self._targets)
        found: Collection[str] = dict.fromkeys(n for each in self._targets for n in listed(each))
        if size := self._switches(self._targets):
            found = classes or [str(index) for index in range(size)]
            self._targets = [
                tuple(name for name, on in zip(found, each, strict=True) if on == "1")
                for each in self._targets
            ]
            self.notices.append(f"{self._path}: each list is read as a 0 or 1 for {size} classes.")
        self.labels = list(found)
        spelled = (each if isinstance(each, str) else repr(each) for each in self._codes)
        self._digest.update("\0".join(spelled).encode(errors="replace"))
        self.notices += (
            doubts_about(self.labels, self._path, lists=self.has_lists) if classes is None else []
        )

    def _target(self, value: Any, column: str, line: int) -> Label:
        if str(value) in (self._classes or ()) or (values := list_in(value, column)) is None:
            return self._label(value, column, line)
        if not self._lists:
            raise BadRowError(f'"{column}" is a list, and the model gives one label. Fix it')
        is_switch = self._switches(
            [spelled := tuple(str(each).removesuffix(".0") for each in values)]
        )
        return spelled if is_switch else tuple(self._label(each, column, line) for each in values)

    def _label(self, value: Any, column: str, line: int) -> str:
        # A head may know a class only by its number, or by a name that is no longer taken.
        spellings = [str(value), *([str(value.number)] if isinstance(value, ClassName) else [])]
        for label in filter((self._classes or ()).__contains__, spellings):
            return label
        place = f"{self._path}, {self._tally.unit} {line}"
        label = label_of(value, column, place, lambda: self._has_numbers)
        if self._classes is not None and label not in self._classes:
            raise BadRowError(f'no training row has the label "{label}". Fix it')
        return label

    def _switches(self, targets: Sequence[Label]) -> int:
        """The number of classes, if every target has a 0 or a 1 for each."""
        sizes = {len(t) if isinstance(t, tuple) and {*t} <= {"0", "1"} else 0 for t in targets}
        size = sizes.pop() if len(sizes) == 1 else 0
        return size if size > 1 and size == len(self._classes or range(size)) else 0

    def _encoded(self, target: Label) -> int:
        return self._codes.setdefault(target, len(self._codes))

    def _decoded(self, code: int) -> Label:
        return self._targets[code]

    @functools.cached_property
    def _has_numbers(self) -> bool:
        """Whether all the labels are numbers, but for gaps. It takes a pass of its own."""
        assert self.columns
        for path in self._paths:
            for record in self._records(path, self._names, lambda _: None, prose=False):
                with contextlib.suppress(BadRowError):
                    label = str(record.fields().get(self.columns.label)).strip().lower()
                    if label and label not in GAPS and not is_number(label):
                        return False
        return True


class Scored(_WithTargets):
    USUAL = ("label", "labels", "target", *SCORES)

    def __init__(
        self,
        files: Sequence[Path],
        tokenizer: tokenizers.Tokenizer,
        reading: Reading,
        progress: Progress | None = None,
    ) -> None:
        super().__init__(files, reading, progress)
        self._load(tokenizer)

    def _target(self, value: Any, column: str, line: int) -> float:
        return number_in(value, column)

    def _encoded(self, target: float) -> int:
        return int(np.float32(target).view(np.uint32))

    def _decoded(self, code: int) -> float:
        return float(np.uint32(code).view(np.float32))


def listed(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label
