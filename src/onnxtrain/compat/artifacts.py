"""The files that `api` trains from."""

import enum
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from onnxtrain.autodiff.custom import load_library
from onnxtrain.compat import odtc, onnxblock
from onnxtrain.compat.onnxblock.context import current
from onnxtrain.compat.onnxblock.models import artifacts_of
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.graph import libraries, storage
from onnxtrain.runtime.checks import Names, as_names

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(enum.Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: onnx.ModelProto | StrPath,
    requires_grad: Names | None = None,
    frozen_params: Names | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: StrPath | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: StrPath | bytes | None = None,
    additional_output_names: Names | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Names | None = None,
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `checkpoint` and `optimizer_model.onnx`.

    Without a loss, the model's first output is differentiated.
    """
    trained, frozen = as_names(requires_grad or ()), as_names(frozen_params or ())
    if both := [name for name in trained if name in frozen]:
        raise OnnxTrainError(
            f"{listing(both)} cannot be in both `requires_grad` and `frozen_params`."
        )
    block = _WithLoss(loss, as_names(additional_output_names or ()))
    update = _block_for(optimizer, OptimType, onnxblock.optim, "optimizer")
    for name in (*trained, *frozen):
        block.requires_grad(name, name not in frozen)
    if custom_op_library is not None:
        load_library(os.fsdecode(custom_op_library))
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    with onnxblock.base(storage.read_proto(path) if path else model, path):  # type: ignore[arg-type]
        block(as_names(loss_input_names or ()))
    built = artifacts_of(block)
    graphs = {"training_model": built.training, "eval_model": built.evaluation}
    if update is not None:
        with onnxblock.empty_base() as base:
            # The usual optimizers need no copy of the parameters.
            update(None if isinstance(optimizer, OptimType) else block.parameters())
        graphs["optimizer_model"] = storage.load(base.model)
    folder = Path(os.fsdecode(artifact_directory or ""))
    for name, graph in graphs.items():
        storage.save(graph, written := folder / f"{prefix}{name}.onnx")
        if ort_format:
            _write_ort_format(written)
    for is_nominal in {False, nominal_checkpoint}:
        contents = odtc.Contents(built.trainable, built.frozen, is_nominal=is_nominal)
        odtc.write(folder / f"{prefix}{'nominal_' * is_nominal}checkpoint", contents)


class _WithLoss(onnxblock.TrainingBlock):
    def __init__(self, loss: LossType | onnxblock.Block | None, more: Sequence[str]) -> None:
        self._is_usual, self._more = isinstance(loss, LossType), more
        self._loss = _block_for(loss, LossType, onnxblock.loss, "loss")

    def build(self, judged: Sequence[str]) -> list[str]:
        outputs = [value.name for value in self.base.graph.output]
        if self._is_usual and not judged:
            judged = outputs[: 2 if self._second_is_truth(outputs) else 1]
        judged = judged or outputs
        return as_names([*as_names(self._loss(*judged) if self._loss else judged), *self._more])

    def _second_is_truth(self, outputs: Sequence[str]) -> bool:
        """Of two outputs, the second is the truth if it can be. Caches and the like are not."""
        if len(outputs) != 2:
            return False
        first, second = (current().described(name).type.tensor_type for name in outputs)
        if isinstance(self._loss, onnxblock.loss.CrossEntropyLoss):
            return second.elem_type in (onnx.TensorProto.INT64, onnx.TensorProto.INT32)
        sizes = [[dim.dim_value for dim in each.shape.dim] for each in (first, second)]
        return bool(first.elem_type == second.elem_type and sizes[0] == sizes[1])


def _block_for(given: Any, kinds: type[enum.Enum], usual: Any, what: str) -> onnxblock.Block | None:
    block = getattr(usual, given.name)() if isinstance(given, kinds) else given
    if block is None or isinstance(block, onnxblock.Block):
        return block
    raise OnnxTrainError(f"`{what}` must be a {kinds.__name__} or a Block, not {given!r}.")


def _write_ort_format(path: Path) -> None:
    options = libraries.session_options()
    # The optimizer would keep every dequantized weight at full size.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
