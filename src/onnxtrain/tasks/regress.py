"""Giving a text or a pair a number."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.data.columns import LABELS as CLASSES
from onnxtrain.data.columns import SCORES
from onnxtrain.data.corpus import Progress
from onnxtrain.data.labelled import Example, Scored
from onnxtrain.data.labels import is_fraction, is_number
from onnxtrain.data.records import is_filled
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import MOST_CELLS, Findings
from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import LABELS
from onnxtrain.models.encoder_head import add_head
from onnxtrain.tasks.head_task import Head, HeadTask
from onnxtrain.tasks.scores import spearman
from onnxtrain.tasks.task import Peek

_SAMPLED_ROWS, _MOST_CLASSES = 5000, 10


class Regress(HeadTask[Example]):
    makes = "a regressor"
    options = ("text_column", "pair_column", "label_column")
    validated = ("loss", "spearman", "mean_error")

    @staticmethod
    def recognises(peek: Peek) -> bool:
        """A few fractions may be slips among classes, and a few values may be classes' codes."""
        named = peek.named.get("label_column")
        column = named or next(filter(peek.rows[0].__contains__, [*CLASSES, *SCORES]), "")
        values = [str(row[column]).strip() for row in peek.rows if is_filled(row.get(column))]
        if not values or not (named or column in Scored.USUAL):
            return False
        is_varied = len(set(values)) > min(_MOST_CLASSES, len(values) / 2)
        fractions, numbers = (np.mean(list(map(test, values))) for test in (is_fraction, is_number))
        return bool(fractions > 0.1 and numbers > 0.9 and (is_varied or column in SCORES))

    def dataset(self, files: list[Path], progress: Progress) -> Scored:
        if len(self.head.classes) > 1:
            raise OnnxTrainError(f"{self.model.folder.graph} gives classes, and the rows numbers.")
        return Scored(files, self.tokenizer, self.reading, progress)

    def wanted_head(self) -> Head:
        dataset = self.corpus.train.dataset
        assert isinstance(dataset, Scored)
        return Head(["score"], pairs=dataset.has_pairs)

    def kept_classes(self, wanted: Head) -> Sequence[str] | None:
        return (self.model.classes or wanted.classes)[:1] if self.own_size == 1 else None

    def new_head(self, model: ir.Model) -> dict[str, float]:
        """It starts at the numbers' mean, and learns at their scale."""
        mean, spread = 0.0, 1.0
        if not self._followed:
            rows = self.corpus.train.spread(_SAMPLED_ROWS)
            numbers = np.array([rows[index].label for index in range(len(rows))])
            mean, spread = numbers.mean(), numbers.std() or 1
            self.tell_new_head("a number")
        return dict.fromkeys(add_head(model, 1, self.recipe.seed, mean=mean, spread=spread), spread)

    def truth(self, rows: Sequence[Example], smoothing: float) -> Feeds:
        return {LABELS: np.array([[row.label] for row in rows], np.float32)}

    def loss(self, logits: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        error = logits - truth[LABELS]
        return (error * error).total()

    def judged(self, outcomes: Iterable[tuple[Example, Array]]) -> dict[str, Any]:
        true, predicted = np.array([(row.label, logits.item()) for row, logits in outcomes]).T
        error = float(np.abs(true - predicted).mean())
        return {"spearman": spearman(true, predicted), "mean_error": error}

    def reported(self, outcomes: Iterable[tuple[Example, Array]]) -> Findings:
        errors = [(abs(row.label - logits.item()), row, logits.item()) for row, logits in outcomes]
        largest = heapq.nlargest(MOST_CELLS, errors, key=lambda each: each[0])
        mean = np.mean([error for error, *_ in errors])
        return Findings(
            title="The largest errors",
            summary=f"is off by {mean:.4g} on average, on {len(errors)}",
            heads=("Text", "In the data", "Predicted"),
            cells=[(self.text_of(r.ids), f"{r.label:.4g}", f"{n:.4g}") for _, r, n in largest],
        )

    def answer(self, logits: Array) -> dict[str, Any]:
        return {"score": logits.item()}

    @property
    def config(self) -> dict[str, Any]:
        return {"problem_type": "regression", "finetuning_task": "regress"}
