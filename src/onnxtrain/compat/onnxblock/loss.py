"""Losses. Each adds an input for the truth, unless the model has a tensor of that name."""

from typing import Any

import numpy as np
import onnx

from onnxtrain.compat.onnxblock.blocks import Block, InputLike
from onnxtrain.compat.onnxblock.context import Base, current
from onnxtrain.errors import OnnxTrainError

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "MSELoss"]

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "none": None}
_LEAST_OPSET = 13


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in _REDUCTIONS:
            raise OnnxTrainError(f'The reduction "{reduction}" is none of mean, sum and none.')
        self._reduction = reduction


class _Elementwise(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        base = current()
        if not base.has(target_name):
            InputLike(loss_input_name)(target_name)
        each, operator = (
            self._each(base, loss_input_name, target_name),
            _REDUCTIONS[self._reduction],
        )
        return base.node(operator, each, keepdims=0) if operator else each

    def _each(self, base: Base, prediction: str, target: str) -> str:
        return base.node("Sub", prediction, target)


class MSELoss(_Elementwise):
    def _each(self, base: Base, prediction: str, target: str) -> str:
        difference = super()._each(base, prediction, target)
        return base.node("Mul", difference, difference)


class L1Loss(_Elementwise):
    def _each(self, base: Base, prediction: str, target: str) -> str:
        return base.node("Abs", super()._each(base, prediction, target))


class BCEWithLogitsLoss(_Elementwise):
    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def _each(self, base: Base, prediction: str, target: str) -> str:
        dtype = _dtype(base.described(prediction))

        def weighted(values: str, weight: Any) -> str:
            if weight is None:
                return values
            return base.node(
                "Mul", values, base.weight("bceloss.weight", np.asarray(weight, dtype))
            )

        # The logarithm of a sigmoid would be infinite for a large logit.
        if_true = base.node("Softplus", base.node("Neg", prediction))
        if_false = base.node("Softplus", prediction)
        others = base.node("Sub", base.weight("one", np.ones((), dtype)), target)
        positive = weighted(base.node("Mul", target, if_true), self._pos_weight)
        return weighted(
            base.node("Add", positive, base.node("Mul", others, if_false)), self._weight
        )


class CrossEntropyLoss(_Loss):
    """The classes lie along the last axis. Without `ignore_index`, negative labels are ignored."""

    def __init__(
        self, weight: Any = None, reduction: str = "mean", ignore_index: int | None = None
    ) -> None:
        super().__init__(reduction)
        self._weight, self._ignored = weight, ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        base = current()
        _require_opset(base.model)
        scores = base.described(scores_input_name)
        is_own = base.has(labels_name)
        if not is_own:
            labels = base.described(scores_input_name)
            labels.name, labels.type.tensor_type.elem_type = labels_name, onnx.TensorProto.INT64
            del labels.type.tensor_type.shape.dim[-1:]
            base.model.graph.input.append(labels)
        inputs = [scores_input_name, base.node("Cast", labels_name, to=onnx.TensorProto.INT64)]
        if not (is_own and _has_classes_second(scores, base.described(labels_name))):
            flat = base.node("Reshape", inputs[1], base.weight("shape", np.array([-1])))
            inputs = [base.node("Flatten", inputs[0], axis=-1), flat]
        if self._ignored is None:
            inputs[1] = base.node("Max", inputs[1], base.weight("ignored", np.array(-1)))
        if self._weight is not None:
            inputs.append(base.weight("celoss.weight", np.asarray(self._weight, _dtype(scores))))
        ignored = -1 if self._ignored is None else self._ignored
        loss = base.node(
            "SoftmaxCrossEntropyLoss", *inputs, reduction=self._reduction, ignore_index=ignored
        )
        if self._reduction != "none":
            return loss
        return base.node("Reshape", loss, base.node("Shape", labels_name))


def _has_classes_second(scores: onnx.ValueInfoProto, labels: onnx.ValueInfoProto) -> bool:
    """As ONNX has it, and as labels of the model's own may show."""
    dims, theirs = (list(value.type.tensor_type.shape.dim) for value in (scores, labels))
    return theirs != dims[:-1] and theirs[1:] == dims[2:] and len(dims) > 2


def _require_opset(model: onnx.ModelProto) -> None:
    if any(not each.domain and each.version < _LEAST_OPSET - 1 for each in model.opset_import):
        model.CopyFrom(onnx.version_converter.convert_version(model, _LEAST_OPSET))


def _dtype(value: onnx.ValueInfoProto) -> Any:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
