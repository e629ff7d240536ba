"""The trainers' arguments."""

from dataclasses import dataclass, field

from transformers import Seq2SeqTrainingArguments, TrainingArguments

from onnxtrain import versions
from onnxtrain.errors import OnnxTrainError
from onnxtrain.torch import LogLevel


@dataclass
class ORTTrainingArguments(TrainingArguments):
    use_module_with_loss: bool = field(
        default=False,
        metadata={"help": "Compute the loss inside the step, so that no full logits exist."},
    )
    save_onnx: bool = field(
        default=False, metadata={"help": "Write each exported graph into the output folder."}
    )
    onnx_prefix: str | None = field(default=None, metadata={"help": "Begins those files' names."})
    onnx_log_level: str = field(
        default="WARNING",
        metadata={"help": "INFO times each export. VERBOSE gives the whole cause of a fall back."},
    )

    def __post_init__(self) -> None:
        if self.optim == "adamw_ort_fused":
            self.optim = "adamw_torch_fused"
        if self.onnx_log_level.upper() not in LogLevel.__members__:
            raise OnnxTrainError(
                f'`onnx_log_level` is "{self.onnx_log_level}". '
                f"Use one of {', '.join(LogLevel.__members__)}."
            )
        if self.deepspeed:
            versions.require("deepspeed")
        super().__post_init__()


@dataclass
class ORTSeq2SeqTrainingArguments(ORTTrainingArguments, Seq2SeqTrainingArguments):
    pass
