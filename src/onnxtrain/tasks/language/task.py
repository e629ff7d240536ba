"""Fine-tuning a causal language model."""

import datetime
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.dataset import Dataset
from onnxtrain.data.examples import tokenize
from onnxtrain.data.records import tidy
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.plan import Demand
from onnxtrain.tasks.corpus import Corpus, Selection
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

_DEFAULT_MAX_LENGTH = 2048
_SCORED_TOGETHER = 16


class LanguageTask:
    """`today` is the date that chat templates see."""

    def __init__(
        self, decoder: Decoder, settings: Settings, today: datetime.date, observer: Observer
    ) -> None:
        self._decoder, self._observer = decoder, observer
        self.settings = settings = with_defaults(settings, decoder)
        self._model = CausalLM(decoder, settings.trainable, settings.lora, seed=settings.seed)
        if because := self._model.padded_because:
            observer.notify(f"Rows are computed with their padding, which is slower: {because}.")
        self.tuning = self._model.tuning
        self.parameters, self.gradients = self._model.parameters, self._model.gradients
        self.buffers: dict[str, Array] = {}
        self.lr_scales: dict[str, float] = {}
        self._today = today
        self.corpus = corpus_for(settings, decoder, self._model.vocabulary, today, observer)

    @property
    def fingerprint(self) -> str:
        return self._decoder.fingerprint

    def demand(self) -> Demand:
        assert self.settings.batch_size is not None
        return self._model.demand(self.settings.batch_size, self.corpus.longest)

    def slice_to(self, tokens: int) -> None:
        self._model.slice_tokens = tokens

    def first_row(self) -> dict[str, Any]:
        row, tokenizer = self.corpus.train[0], self._decoder.tokenizer(self._today)
        runs = np.split(np.arange(len(row.ids)), np.flatnonzero(np.diff(row.supervised)) + 1)
        pieces = [
            {
                "text": tokenizer.decode(row.ids[run].tolist()),
                "supervised": bool(row.supervised[run[0]]),
            }
            for run in runs
        ]
        return {"ids": row.ids.tolist(), "supervised": row.supervised.tolist(), "pieces": pieces}

    def accumulate(self, rows: Sequence[Row], step: int) -> float:
        return self._model.accumulate(rows, self.settings.label_smoothing)

    def validate(self, rows: Selection[Row]) -> dict[str, float]:
        return {"loss": mean_loss(self._model, rows, "Validating", self._observer)}

    def write(self, target: Path) -> None:
        self._decoder.write(self.tuning.deployed(self.parameters), target, self._model.vocabulary)


def with_defaults(settings: Settings, decoder: Decoder) -> Settings:
    if settings.label_column is not None:
        raise OnnxTrainError("A language model has no use for --label-column. Drop it.")
    limit = decoder.context_length or math.inf
    length = int(min(_DEFAULT_MAX_LENGTH, limit))
    settings = settings.or_else(
        task="causal-lm", train="lora", lr=2e-4, batch_size=8, max_length=length
    )
    settings.require_length_within(limit)
    return settings


def corpus_for(
    settings: Settings, decoder: Decoder, vocabulary: int, today: datetime.date, observer: Observer
) -> Corpus[Row]:
    tokenizer, column = decoder.tokenizer(today), settings.text_column

    def read(path: Path) -> Dataset:
        assert settings.max_length is not None
        return Dataset(
            path,
            lambda fields: tokenize(fields, tokenizer, column),
            max_length=settings.max_length,
            vocabulary=vocabulary,
            skip_bad_rows=settings.skip_bad_rows,
            columns=[tidy(column)] if column else ["prompt", "completion", "text"],
        )

    return Corpus(settings, read, observer)


def mean_loss(model: CausalLM, rows: Selection[Row], activity: str, observer: Observer) -> float:
    """The loss for each supervised token, without label smoothing."""
    total, count = 0.0, 0
    for group in rows.groups(_SCORED_TOGETHER, activity, observer):
        total += model.total_loss(group)
        count += sum(int(row.supervised.sum()) for row in group)
    return total / count
