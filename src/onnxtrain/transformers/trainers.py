"""The stock trainers, with the runtime as the model's `forward` while a step needs it.

The model is never wrapped, so DDP, FSDP2, DeepSpeed, PEFT and saving all see the original.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_pt_utils import LabelSmoother

from onnxtrain import machine
from onnxtrain.choices import Precision
from onnxtrain.errors import OnnxTrainError
from onnxtrain.torch import DebugOptions, LogLevel
from onnxtrain.torch.engine import Engine, Ran

_COUNT = "num_items_in_batch"


class ORTTrainer(Trainer):
    _engines: "_Engines | None" = None

    @property
    def engine(self) -> Ran | None:
        """What ran the last step: `"onnxruntime"` or `"pytorch"`."""
        return self._engines.last.ran if self._engines else None

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        # On a CPU, Accelerate would ignore fp16 without a word.
        if self.args.fp16 and accelerator.scaler is None and not self.is_deepspeed_enabled:
            accelerator.native_amp, accelerator.scaler = True, torch.GradScaler("cpu")
        if machine.launched_ranks() > accelerator.num_processes:
            raise OnnxTrainError("Each rank would train alone. Without a GPU, set `use_cpu`.")
        if self.args.fsdp and not self.is_fsdp_enabled:
            warnings.warn("Accelerate ignores `fsdp` here, so nothing is sharded.", stacklevel=3)

    def training_step(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        # Here, since a subclass's own `compute_loss` need not call ours.
        with self._on_runtime(with_loss=False):
            return super().training_step(*arguments, **keywords)

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        with self._on_runtime(with_loss=False):
            return super().prediction_step(*arguments, **keywords)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> Any:
        # As a Python number, each new count would be a new export.
        count = None if num_items_in_batch is None else torch.as_tensor(num_items_in_batch)
        if return_outputs or not getattr(self.args, "use_module_with_loss", False):
            return super().compute_loss(model, inputs, return_outputs, count)
        with self._on_runtime(with_loss=True):
            return model(**{**inputs, _COUNT: count})

    @contextlib.contextmanager
    def _on_runtime(self, *, with_loss: bool) -> Iterator[None]:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if self._engines is None or self._engines.model is not model:
            self._engines = _Engines(
                model,
                self._debug_options(),
                self._precision(),
                self._loss_inside,
                lambda: self.compute_loss_func,
            )
        engines = self._engines
        engines.last = engines.with_loss if with_loss else engines.plain
        with engines.last.installed():
            yield

    def _precision(self) -> Precision | None:
        """Accelerate turns autocast on only inside the `forward` that the runtime replaces."""
        accelerator = self.accelerator  # It also follows ACCELERATE_MIXED_PRECISION.
        asked = accelerator.mixed_precision if accelerator.native_amp else None
        if self.args.fp16 or asked == "fp16":
            return "fp16"
        return "bf16" if self.args.bf16 or asked == "bf16" else None

    def _debug_options(self) -> DebugOptions:
        args: Any = self.args
        return DebugOptions(
            LogLevel[getattr(args, "onnx_log_level", "WARNING").upper()],
            getattr(args, "save_onnx", False) and self.is_world_process_zero(),
            getattr(args, "onnx_prefix", None) or "",
            args.output_dir,
        )

    def _loss_inside(self, model: torch.nn.Module, /, **inputs: Any) -> Any:
        """The stock loss, traced along with the model."""
        stock = self.label_smoother
        if type(stock) is LabelSmoother:
            self.label_smoother = _Smoother(stock.epsilon, stock.ignore_index)
        try:
            count = inputs.pop(_COUNT)
            return super().compute_loss(model, inputs, False, count)
        finally:
            self.label_smoother = stock


class ORTSeq2SeqTrainer(ORTTrainer, Seq2SeqTrainer):
    """`predict_with_generate` generates with PyTorch. Everything else runs on the runtime."""


class _Engines:
    def __init__(
        self,
        model: torch.nn.Module,
        options: DebugOptions,
        precision: Precision | None,
        loss: Any,
        reads: Any,
    ) -> None:
        self.model = model
        self.last = self.plain = Engine(model, options, precision=precision)
        named = dataclasses.replace(options, onnx_prefix=f"{options.onnx_prefix or 'export'}_loss")
        self.with_loss = Engine(model, named, precision=precision, call=loss, reads=reads)


@dataclass
class _Smoother(LabelSmoother):
    """The stock smoother's loss as a cross entropy, whose head can run in chunks."""

    def __call__(
        self, output: Any, labels: Any, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        if shift_labels:
            labels = functional.pad(labels, (0, 1), value=self.ignore_index)[..., 1:]
        total = functional.cross_entropy(
            logits.reshape(-1, logits.shape[-1]),
            labels.contiguous().view(-1),
            ignore_index=self.ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            label_smoothing=self.epsilon,
        )
        return total if num_items_in_batch is None else total / num_items_in_batch
