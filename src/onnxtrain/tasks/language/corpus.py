"""The rows that a language model trains and validates on."""

import datetime
import functools
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxtrain.data.batches import hold_out
from onnxtrain.data.dataset import Dataset
from onnxtrain.data.examples import tokenize
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

_DEFAULT_MAX_LENGTH = 2048
_SCORED_TOGETHER = 16


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Row:
        return self.dataset[int(self.indices[position])]

    @property
    def fingerprint(self) -> str:
        chosen = self.indices.astype("<i8").tobytes()
        return hashlib.sha256(self.dataset.fingerprint.encode() + chosen).hexdigest()


class Corpus:
    """Reads a run's files on first use. `today` is the date that chat templates see."""

    def __init__(
        self,
        settings: Settings,
        decoder: Decoder,
        vocabulary: int,
        today: datetime.date,
        observer: Observer,
    ) -> None:
        self._settings, self._vocabulary, self._observer = settings, vocabulary, observer
        self.tokenizer = decoder.tokenizer(today)
        limit = decoder.context_length or math.inf
        self.max_length = settings.max_length or int(min(_DEFAULT_MAX_LENGTH, limit))
        if self.max_length > limit:
            raise OnnxTrainError(
                f"--max-length is {self.max_length}, and the model reads at most {limit} tokens. "
                "Lower it."
            )

    @property
    def train(self) -> Selection:
        return self._split[0]

    @functools.cached_property
    def valid(self) -> Selection | None:
        if self._settings.valid == "none":
            return None
        if self._settings.valid is not None:
            return self.read(Path(self._settings.valid))
        if not self._split[1]:
            self._observer.notify(
                "There are too few rows to hold any out. Pass --valid to validate."
            )
        return self._split[1] or None

    def read(self, path: Path) -> Selection:
        dataset = Dataset(
            path,
            lambda fields: tokenize(fields, self.tokenizer, self._settings.text_column),
            max_length=self.max_length,
            vocabulary=self._vocabulary,
            skip_bad_rows=self._settings.skip_bad_rows,
        )
        for notice in dataset.notices:
            self._observer.notify(notice)
        return Selection(dataset, np.arange(len(dataset)))

    @functools.cached_property
    def _split(self) -> tuple[Selection, Selection]:
        whole = self.read(Path(self._settings.data))
        kept, held = whole.indices, whole.indices[:0]
        if self._settings.valid is None:
            kept, held = hold_out(len(whole), self._settings.seed)
        return Selection(whole.dataset, kept), Selection(whole.dataset, held)


def mean_loss(model: CausalLM, rows: Selection, activity: str, observer: Observer) -> float:
    """The loss for each supervised token, without label smoothing."""
    observer.begin(activity, len(rows))
    total, count = 0.0, 0
    for start in range(0, len(rows), _SCORED_TOGETHER):
        group = [rows[index] for index in range(start, min(start + _SCORED_TOGETHER, len(rows)))]
        total += model.total_loss(group)
        count += sum(int(row.supervised.sum()) for row in group)
        observer.advance(len(group))
    return total / count
