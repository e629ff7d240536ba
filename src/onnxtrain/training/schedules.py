"""Learning rates that change with the step."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import get_args

from onnxtrain.arguments import explained
from onnxtrain.choices import ScheduleKind
from onnxtrain.errors import OnnxTrainError


@explained
@dataclass(frozen=True)
class Schedule:
    """Rises to `lr` over `warmup` updates, then stays, or falls towards zero at `steps`.

    Call it with the number of updates already made. No update within `steps` has a rate of zero.
    """

    kind: ScheduleKind
    lr: float
    _: KW_ONLY
    steps: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        if self.kind not in get_args(ScheduleKind):
            raise OnnxTrainError(
                f'No schedule is called "{self.kind}". Use one of {get_args(ScheduleKind)}.'
            )
        if self.kind != "constant" and (self.steps is None or self.steps < 1):
            raise OnnxTrainError(f"A {self.kind} schedule needs `steps`, its number of updates.")
        if self.warmup < 0:
            raise OnnxTrainError(f"`warmup` counts updates, and cannot be {self.warmup}.")

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / (self.warmup + 1)
        if self.kind == "constant" or self.steps is None:
            return self.lr
        done = min(1.0, (step - self.warmup) / max(1, self.steps - self.warmup))
        return self.lr * (1 - done if self.kind == "linear" else (1 + math.cos(math.pi * done)) / 2)
