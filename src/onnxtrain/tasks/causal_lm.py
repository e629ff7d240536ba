"""Predicting the next token, with a decoder."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Progress, Selection
from onnxtrain.data.dataset import Dataset
from onnxtrain.data.tokenizer import Row
from onnxtrain.losses.cross_entropy import LOSS, targets
from onnxtrain.models.decoder_graph import PLACES
from onnxtrain.runtime.loss_stage import LossStage
from onnxtrain.runtime.program import Keep
from onnxtrain.tasks.decoder_task import DecoderTask

_LARGEST_LOG = 700


class CausalLM(DecoderTask[Row]):
    options = (
        *("text_column", "prompt_column", "completion_column"),
        *("chat_template", "label_smoothing"),
    )

    def read(self, files: list[Path], progress: Progress) -> Dataset:
        tokenizer, sees = self.model.tokenizer(self.reading.today), self.model.sees_images
        return Dataset(files, tokenizer, self.reading, self.vocabulary, progress, sees_images=sees)

    def sequence_of(self, row: Row) -> Row:
        return row

    def count(self, rows: Sequence[Row]) -> int:
        return sum(int(row.supervised.sum()) for row in rows)

    def micro_batches(self, rows: Sequence[Row], training: bool) -> Iterator[Feeds]:
        smoothing = self.recipe.label_smoothing if training else 0.0
        for part in self._batcher.micro_batches(rows, self.micro_batch_tokens):
            feeds, places, labels = self._labelled(part)
            # Rows with a shared prefix may have the same label at the same token.
            pairs, counts = np.unique([places, labels], axis=1, return_counts=True)
            yield feeds | {PLACES: pairs[0].copy()} | targets(pairs[1], counts, smoothing)

    def evaluate(self, rows: Selection[Row], activity: str = "Scoring") -> dict[str, Any]:
        network, program = self.network, self.network.program(training=False)
        body, head = program.part(0, len(program.stages) - 1), program.stages[-1]
        assert isinstance(head, LossStage)
        loss = right = count = 0.0
        for group in rows.groups(self.scored_together, activity, self.observer):
            count += self.count(group)
            for inputs in self.micro_batches(group, training=False):
                feeds = network.feeds(inputs, training=False)
                values = network.parameters | feeds
                values |= body.forward(feeds, network.parameters, Keep.NOTHING)[0]
                loss += float(head.forward(values, save=False, exact=True)[0][LOSS])
                right += head.hits(values)
        perplexity = math.exp(min(loss / count, _LARGEST_LOG))
        return {"loss": loss / count, "perplexity": perplexity, "token_accuracy": right / count}
