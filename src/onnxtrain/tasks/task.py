"""What the fine-tuning job needs from each kind of model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from onnxtrain.graph.storage import Array
from onnxtrain.runtime.plan import Demand
from onnxtrain.tasks.corpus import Corpus
from onnxtrain.tasks.settings import Settings
from onnxtrain.transforms.tuning import Tuning


class Task(Protocol):
    settings: Settings
    """With the task's defaults filled in."""
    tuning: Tuning
    parameters: dict[str, Array]
    gradients: dict[str, Array]
    buffers: dict[str, Array]
    lr_scales: dict[str, float]
    corpus: Corpus[Any]

    @property
    def fingerprint(self) -> str:
        """Of the model's files."""

    def demand(self) -> Demand:
        """What the largest batch asks of memory."""

    def slice_to(self, tokens: int) -> None:
        """Run at most this many tokens at a time, but for a longer row."""

    def first_row(self) -> dict[str, Any]:
        """`ids`, and `pieces` of `text` that are `supervised` or not; perhaps more."""

    def accumulate(self, rows: Sequence[Any], step: int) -> float:
        """Add the gradient of the rows' mean loss, and return that loss."""

    def validate(self, rows: Any) -> dict[str, float]:
        """`loss`, and any other score."""

    def write(self, target: Path) -> None:
        """Fill the folder with what deploys."""
