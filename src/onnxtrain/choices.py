"""The values that options take. The command line reads them without loading anything heavy."""

from typing import Literal, get_args

from onnxtrain.errors import OnnxTrainError, listing

Precision = Literal["fp32", "fp16", "bf16", "int8"]
Parallel = Literal["data", "zero3", "pipeline"]
ScheduleKind = Literal["constant", "linear", "cosine"]
Kept = Literal["last", "best"]
ReportTo = Literal["html", "tensorboard", "none"]
ExportFormat = Literal["adapter", "peft", "merged", "source", "genai"]
OptimizerKind = Literal["adamw", "sgd"]
Tied = Literal["send", "copy"]


def require_choice(name: str, value: object, choices: object) -> None:
    """The command line checks these itself. This is for callers in Python."""
    if value not in get_args(choices):
        raise OnnxTrainError(f"`{name}` is {value!r}. Use one of: {listing(get_args(choices))}.")
