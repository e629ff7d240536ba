"""What the fine-tuning job needs from each kind of model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnxtrain.graph.storage import Array
from onnxtrain.tasks.corpus import Corpus, Selection
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
from onnxtrain.training.strategy import Learner, Strategy
from onnxtrain.transforms.tuning import Tuning


class Task(Learner, Protocol):
    settings: Settings
    """With the task's defaults filled in."""
    tuning: Tuning
    lr_scales: dict[str, float]
    corpus: Corpus[Any]
    scored_together: int
    """How many rows to validate on at a time."""

    @property
    def fingerprint(self) -> str:
        """Of the model's files."""

    def slice_to(self, tokens: int) -> None:
        """Run at most this many tokens at a time, but for a longer row."""

    def first_row(self) -> dict[str, Any]:
        """`ids`, and `pieces` of `text` that are `supervised` or not; perhaps more."""

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        """Fill the folder with what deploys."""


def validate(
    task: Task, strategy: Strategy, rows: Selection[Any], observer: Observer
) -> dict[str, float]:
    """The mean of each score, without dropout or label smoothing."""
    sums, count = np.zeros(len(task.scores)), 0
    for group in rows.groups(task.scored_together * strategy.size, "Validating", observer):
        sums += strategy.score(group)
        count += task.count(group)
    return dict(zip(task.scores, (sums / count).tolist(), strict=True))
