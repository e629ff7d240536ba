"""Everything that decides what a run computes, as the user gave it."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from onnxtrain.choices import Kept, Precision, ScheduleKind
from onnxtrain.errors import OnnxTrainError, suggestion
from onnxtrain.files import typed
from onnxtrain.tasks import TASKS
from onnxtrain.units import device_key, parse_limits

_Count = Annotated[int, Meta(ge=1)]
_Natural = Annotated[int, Meta(ge=0)]
_PER_CHANNEL = ("image_mean", "image_std")
_LISTS = ("train", "lora_targets", "device", *_PER_CHANNEL)
_MAY_CHANGE = {
    *("model", "subfolder", "revision", "data", "valid", "encoding", "chat_template", "adapter"),
    *("steps", "epochs", "eval_every", "patience", "save_every", "max_memory", "device"),
}
"""On resuming. Files may move, since it is their contents that are compared."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Named after the options of `finetune`. Run folders store these, so fields only get added."""

    model: str
    data: str
    task: str | None = None
    subfolder: str | None = None
    revision: str | None = None
    adapter: str | None = None
    valid: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    pair_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    chat_template: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    max_length: Annotated[int, Meta(ge=2)] | None = None
    image_size: Annotated[int, Meta(ge=1, le=8192)] | None = None
    image_mean: str | None = None
    image_std: str | None = None
    train: str | None = None
    lora_targets: str | None = None
    rank: _Count = 16
    alpha: float = 32
    lora_dropout: float = 0.0
    steps: _Count | None = None
    epochs: _Count | None = None
    lr: float | None = None
    schedule: ScheduleKind = "linear"
    warmup: _Natural | None = None
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    beta: float | None = None
    batch_size: _Count | None = None
    shuffle: bool = True
    seed: _Natural = 0
    eval_every: _Count | None = None
    keep: Kept = "last"
    patience: _Count | None = None
    save_every: _Count = 100
    max_memory: _Count | dict[str, _Count] | None = None
    """The host's limit, or one for each of some devices."""
    device: str = "cpu"
    precision: Precision | None = None

    def __post_init__(self) -> None:
        if self.task is not None and self.task not in TASKS:
            raise OnnxTrainError(f'There is no task "{self.task}". {suggestion(self.task, TASKS)}')
        try:
            b"a".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise OnnxTrainError(
                f'There is no encoding "{self.encoding}". Pass one such as utf-8 or cp1250.'
            ) from None
        if self.steps is not None and self.epochs is not None:
            raise OnnxTrainError("--steps and --epochs both set the run's length. Pass one.")
        for name in ("lora_targets", "lora_dropout", "adapter"):
            if self.train is not None and getattr(self, name) and not self.has_lora:
                raise OnnxTrainError(f"{flag(name)} needs --train lora. Add that, or drop it.")
        if self.adapter and self.lora_targets:
            raise OnnxTrainError("--adapter brings its own targets. Drop --lora-targets.")
        if self.text_column and (self.prompt_column or self.completion_column):
            raise OnnxTrainError(
                "--text-column is for whole texts, and --prompt-column and --completion-column "
                "for questions with answers. Pass one kind."
            )
        if self.train is not None and not _split(self.train):
            raise OnnxTrainError("--train is empty. Pass lora, last:N, all or a pattern.")
        for name in ("lr", "weight_decay"):
            if not 0 <= ((rate := getattr(self, name)) or 0) < math.inf:
                raise OnnxTrainError(f"{flag(name)} must be zero or positive, not {rate}.")
        if self.beta is not None and not 0 < self.beta < math.inf:
            raise OnnxTrainError(f"--beta must be positive, not {self.beta}.")
        for name in ("label_smoothing", "lora_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise OnnxTrainError(f"{flag(name)} must be at least 0 and less than 1.")

    @classmethod
    def given(cls, **options: Any) -> "Settings":
        """From a caller's keywords. None stands for the default."""
        known = [each.name for each in dataclasses.fields(cls)]
        for name in options.keys() - known:
            raise OnnxTrainError(f"There is no option `{name}`. {suggestion(name, known)}")
        options = {
            name: as_flag(name, value) for name, value in options.items() if value is not None
        }
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise OnnxTrainError(
                f"An option has a wrong value: {error}.".replace("$.", "")
            ) from None

    @classmethod
    def stored_in(cls, description: dict[str, Any]) -> "Settings":
        return typed(description["settings"], cls, "The run's run.json")

    @property
    def memory_by_device(self) -> dict[str, int]:
        return self.max_memory if isinstance(self.max_memory, dict) else {}

    @property
    def host_memory(self) -> int | None:
        return self.max_memory.get("cpu") if isinstance(self.max_memory, dict) else self.max_memory

    @property
    def has_lora(self) -> bool:
        return "lora" in _split(self.train)

    @property
    def targets(self) -> list[str] | None:
        return None if self.lora_targets is None else _split(self.lora_targets)

    @property
    def trainable(self) -> list[str]:
        return [pattern for pattern in _split(self.train) if pattern != "lora"]

    def or_else(self, **defaults: Any) -> "Settings":
        """With a task's defaults for the options that were not given."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)

    def differences(self, earlier: "Settings") -> dict[str, tuple[Any, Any]]:
        """The changes that a resumed run cannot take, each with its old and its new value."""
        before: dict[str, Any] = dataclasses.asdict(earlier)
        return {
            name.replace("_", "-"): (before[name], value)
            for name, value in dataclasses.asdict(self).items()
            if name not in _MAY_CHANGE and value != before[name]
        }


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(patterns: str | None) -> list[str]:
    return [pattern.strip() for pattern in (patterns or "").split(",") if pattern.strip()]


def as_flag(name: str, value: Any) -> Any:
    """As the command line would have given it."""
    if name == "max_memory" and isinstance(value, str):
        return parse_limits(value)
    if name == "max_memory" and isinstance(value, dict):
        return {device_key(key): as_flag(name, size) for key, size in value.items()}
    if name in _PER_CHANNEL and isinstance(value, int | float):
        return str(value)
    if name in _LISTS and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # One of NumPy's scalars.
