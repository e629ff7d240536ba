"""Everything that decides what a run computes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import typed
from onnxtrain.runtime.compute import Precision
from onnxtrain.training.schedules import Kind, Schedule
from onnxtrain.transforms.lora import LoRA

TaskName = Literal["causal-lm", "classify"]

_DEFAULT_EPOCHS = 3
_WARMUP_SHARE = 0.05
_MAY_CHANGE = {
    *("model", "subfolder", "data", "valid", "steps", "epochs"),
    *("save_every", "max_memory", "device"),
}
"""On resuming. Files may move, since it is their contents that are compared."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Named after the options of `finetune`. Run folders store these, so fields only get added."""

    model: str
    data: str
    task: TaskName | None = None
    subfolder: str | None = None
    valid: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    skip_bad_rows: bool = False
    max_length: int | None = None
    train: str | None = None
    lora_targets: str | None = None
    rank: int = 16
    alpha: float = 32
    steps: int | None = None
    epochs: int | None = None
    lr: float | None = None
    schedule: Kind = "linear"
    warmup: int | None = None
    label_smoothing: float = 0.0
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    save_every: int = 100
    max_memory: int | None = None
    device: str = "cpu"
    precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise OnnxTrainError("--steps and --epochs both set the run's length. Pass one.")
        if self.train is not None and self.lora_targets is not None and self.lora is None:
            raise OnnxTrainError("--lora-targets needs --train lora. Drop one of the two.")
        if self.train is not None and not _split(self.train):
            raise OnnxTrainError("--train is empty. Pass lora, last:N, all or a pattern.")
        if self.lr is not None and not 0 <= self.lr < math.inf:
            raise OnnxTrainError(f"--lr must be zero or positive, not {self.lr}.")
        if not 0 <= self.label_smoothing < 1:
            raise OnnxTrainError("--label-smoothing must be at least 0 and less than 1.")

    @classmethod
    def stored_in(cls, description: dict[str, Any]) -> "Settings":
        return typed(description["settings"], cls, "The run's run.json")

    @property
    def lora(self) -> LoRA | None:
        targets = None if self.lora_targets is None else _split(self.lora_targets)
        wanted = "lora" in _split(self.train)
        return LoRA(rank=self.rank, alpha=self.alpha, targets=targets) if wanted else None

    @property
    def trainable(self) -> list[str]:
        return [pattern for pattern in _split(self.train) if pattern != "lora"]

    def or_else(self, **defaults: Any) -> "Settings":
        """With a task's defaults for the options that were not given."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)

    def require_length_within(self, limit: float) -> None:
        if (self.max_length or 0) > limit:
            raise OnnxTrainError(
                f"--max-length is {self.max_length}, and the model reads at most {limit} tokens. "
                "Lower it."
            )

    def total_steps(self, per_epoch: int) -> int:
        return self.steps or (self.epochs or _DEFAULT_EPOCHS) * per_epoch

    def learning_rates(self, steps: int) -> Schedule:
        assert self.lr is not None
        usual = 0 if self.schedule == "constant" else int(steps * _WARMUP_SHARE)
        warmup = usual if self.warmup is None else self.warmup
        return Schedule(self.schedule, self.lr, steps=steps, warmup=warmup)

    def differences(self, earlier: "Settings") -> dict[str, tuple[Any, Any]]:
        """The changes that a resumed run cannot take, each with its old and its new value."""
        before: dict[str, Any] = dataclasses.asdict(earlier)
        return {
            name.replace("_", "-"): (before[name], value)
            for name, value in dataclasses.asdict(self).items()
            if name not in _MAY_CHANGE and value != before[name]
        }


def _split(patterns: str | None) -> list[str]:
    return [pattern.strip() for pattern in (patterns or "").split(",") if pattern.strip()]
