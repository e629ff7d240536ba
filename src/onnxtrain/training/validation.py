"""When a run validates, which of its steps is the best, and when it stops early."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxtrain.choices import Kept


@dataclass
class Validation:
    """All of its state is in the log's lines, so a resumed run decides as an unbroken one does."""

    every: int | None = None
    keep: Kept = "last"
    patience: int | None = None
    losses: dict[int, float] = field(default_factory=dict)
    """By step. One that was not finite is infinite."""

    def note(self, records: Iterable[Mapping[str, Any]]) -> None:
        for record in records:
            if "valid_loss" in record:
                loss = record["valid_loss"]
                self.losses[record["step"]] = math.inf if loss is None else loss

    def is_due(self, step: int) -> bool:
        return bool(self.every and step % self.every == 0 and step not in self.losses)

    @property
    def ranked(self) -> list[int]:
        """The steps, from the lowest loss. The earlier of two equals comes first."""
        return sorted(self.losses, key=self.losses.__getitem__)

    @property
    def best(self) -> int | None:
        return min(self.losses, key=self.losses.__getitem__, default=None)

    @property
    def spared(self) -> int | None:
        """The step whose checkpoint must exist, however old it is."""
        return self.best if self.keep == "best" else None

    @property
    def is_out_of_patience(self) -> bool:
        since_best = sum(step > (self.best or 0) for step in self.losses)
        return self.patience is not None and since_best >= self.patience
