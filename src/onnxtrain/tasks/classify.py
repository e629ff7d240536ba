"""Giving a text or a pair one label, several, or with a reranker's one logit a yes or a no."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Progress
from onnxtrain.data.labelled import Example, Labelled, listed
from onnxtrain.export.report.findings import MOST_CELLS, Findings
from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import LABELS
from onnxtrain.losses.objectives import binary_cross_entropies
from onnxtrain.tasks.head_task import MULTI_LABEL, Head, HeadTask
from onnxtrain.tasks.scores import Matches

_VERDICTS = {
    spelled: str(number)
    for number, words in enumerate([("0", "false", "no"), ("1", "true", "yes")])
    for word in words
    for spelled in (word, word.title(), word.upper())
}


class Classify(HeadTask[Example]):
    makes = "a classifier"
    options: ClassVar[Collection[str]] = (
        "text_column",
        "pair_column",
        "label_column",
        "label_smoothing",
    )
    validated = ("loss", "accuracy", "f1")

    def dataset(self, files: list[Path], progress: Progress) -> Any:
        classes = list(_VERDICTS) if self._reranks else self.head.classes or None
        lists = self.head.lists or classes is None
        return Labelled(files, self.tokenizer, self.reading, classes, progress, lists=lists)

    def kept_classes(self, wanted: Head) -> Sequence[str] | None:
        are_verdicts = len(wanted.classes) == 1 if self._followed else _are_verdicts(wanted.classes)
        if self.own_size == 1 and wanted.pairs and not wanted.lists and are_verdicts:
            return (self.model.classes or ["score"])[:1]
        return super().kept_classes(wanted) if self.own_size != 1 else None

    def truth(self, rows: Sequence[Example], smoothing: float) -> Feeds:
        if not self._is_binary:
            return self.class_truth((row.label for row in rows), smoothing)
        classes = ["1"] if self._reranks else self.head.classes
        holds = np.array([np.isin(classes, self._true(row)) for row in rows], np.float32)
        return {LABELS: holds * (1 - smoothing) + smoothing / 2}

    def loss(self, logits: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        if not self._is_binary:
            return super().loss(logits, truth)
        return binary_cross_entropies(logits, truth[LABELS]).total() / len(self.head.classes)

    def judged(self, outcomes: Iterable[tuple[Example, Array]]) -> dict[str, Any]:
        matches, right = Matches(), []
        for row, (logits,) in outcomes:
            true, predicted = set(self._true(row)), set(self._predicted(logits))
            matches.add(true, predicted, true & predicted)
            right.append(true == predicted)
        overall = matches.overall() if self.head.lists else {}
        return {"accuracy": float(np.mean(right)), **overall, **matches.by_class()}

    def reported(self, outcomes: Iterable[tuple[Example, Array]]) -> Findings:
        pairs = Counter(
            tuple(", ".join(sorted({*each})) for each in (self._true(row), self._predicted(logits)))
            for row, (logits,) in outcomes
        )
        mistakes = Counter({pair: count for pair, count in pairs.items() if pair[0] != pair[1]})
        return Findings(
            title="The commonest confusions",
            summary=f"is wrong on {mistakes.total()} of {pairs.total()}",
            heads=("Label", "Taken for", "Rows"),
            cells=[(*pair, count) for pair, count in mistakes.most_common(MOST_CELLS)],
        )

    def answer(self, logits: Array) -> dict[str, Any]:
        labels, chances = self._predicted(logits), np.exp(-np.logaddexp(0, -logits))
        if self.head.lists:
            return {"labels": labels, "scores": chances[logits > 0].tolist()}
        score = chances[0] if self._reranks else 1 / np.exp(logits - logits.max()).sum()
        return {"label": labels[0], "score": float(score)}

    @property
    def config(self) -> dict[str, Any]:
        kind = MULTI_LABEL if self.head.lists else "single_label_classification"
        return {"problem_type": None if self._reranks else kind}

    @property
    def _reranks(self) -> bool:
        return len(self.head.classes) == 1

    @property
    def _is_binary(self) -> bool:
        return self._reranks or self.head.lists

    def _true(self, row: Example) -> Sequence[str]:
        return [_VERDICTS[row.label]] if self._reranks else listed(row.label)

    def _predicted(self, logits: Array) -> list[str]:
        if self._reranks:
            return [str(int(logits[0] > 0))]
        chosen = np.flatnonzero(logits > 0) if self.head.lists else [logits.argmax()]
        return [self.head.classes[int(index)] for index in chosen]


def _are_verdicts(labels: Sequence[str]) -> bool:
    return set(labels) <= _VERDICTS.keys() and len(set(map(_VERDICTS.get, labels))) == 2
