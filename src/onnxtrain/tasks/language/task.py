"""Fine-tuning a causal language model."""

import datetime
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.dataset import Dataset
from onnxtrain.data.examples import COLUMNS, tokenize
from onnxtrain.data.records import tidy
from onnxtrain.data.store import Progress
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.slices import Slice
from onnxtrain.tasks.corpus import Corpus, Selection
from onnxtrain.tasks.language.causal_lm import CausalLM, supervised_tokens
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

_DEFAULT_MAX_LENGTH = 2048
_SCORED_TOGETHER = 16
_SAMPLED_ROWS = 64
_HEAD_PACE = 0.85
"""The head's time for a weight and a token, beside a layer's: it is all large products."""


class LanguageTask:
    """`today` is the date that chat templates see."""

    scores: Sequence[str] = ("loss",)
    scored_together = _SCORED_TOGETHER

    def __init__(
        self, decoder: Decoder, settings: Settings, today: datetime.date, observer: Observer
    ) -> None:
        self._decoder = decoder
        self.settings = settings = with_defaults(settings, decoder)
        self.compute = Compute.named(settings.device, settings.precision or "fp32")
        self._model = CausalLM(
            decoder,
            settings.trainable,
            settings.lora,
            seed=settings.seed,
            hold=False,
            compute=self.compute,
        )
        if because := self._model.padded_because:
            observer.notify(f"Rows are computed with their padding, which is slower: {because}.")
        self.tuning = self._model.tuning
        self.parameters, self.gradients = self._model.parameters, self._model.gradients
        self.buffers: dict[str, Array] = {}
        self.finish_reads: Collection[str] = self._model.head_parameters
        self.lr_scales: dict[str, float] = {}
        self._today = today
        self.corpus = corpus_for(settings, decoder, self._model.vocabulary, today, observer)

    @property
    def fingerprint(self) -> str:
        return self._decoder.fingerprint

    def finish_cost(self) -> float:
        train = self.corpus.train
        rows = [train[index] for index in range(0, len(train), len(train) // _SAMPLED_ROWS + 1)]
        supervised = supervised_tokens(rows) / sum(len(row.ids) for row in rows)
        return _HEAD_PACE * supervised * self._model.head_weights

    def hold(self, names: Collection[str] | None = None) -> None:
        self._model.hold(names)

    def program(self, training: bool) -> Program:
        return self._model.program

    def footprint(self, training: bool) -> Footprint:
        return self._model.footprint()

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

    def count(self, rows: Sequence[Row]) -> int:
        return supervised_tokens(rows)

    def slices(
        self, rows: Sequence[Row], share: float | None, draw: Sequence[int]
    ) -> Iterator[Slice]:
        return self._model.slices(rows, self.settings.label_smoothing if share else 0.0, share)

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        self._decoder.write(self.tuning.deployed(parameters), target, self._model.vocabulary)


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

    def read(files: list[Path], progress: Progress) -> Dataset:
        assert settings.max_length is not None
        return Dataset(
            files,
            lambda fields: tokenize(fields, tokenizer, column),
            max_length=settings.max_length,
            vocabulary=vocabulary,
            skip_bad_rows=settings.skip_bad_rows,
            columns=[tidy(column)] if column else COLUMNS,
            progress=progress,
        )

    return Corpus(settings, read, observer)


def mean_loss(model: CausalLM, rows: Selection[Row], activity: str, observer: Observer) -> float:
    """The loss for each supervised token, without label smoothing."""
    total, count = 0.0, 0
    for group in rows.groups(_SCORED_TOGETHER, activity, observer):
        total += model.total_loss(group)
        count += supervised_tokens(group)
    return total / count
