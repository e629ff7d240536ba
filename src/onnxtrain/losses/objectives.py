"""The losses that a `Module` can have as part of its graph. Each is a mean."""

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float
from onnxtrain.errors import OnnxTrainError, listing, suggestion
from onnxtrain.graph import editing, storage
from onnxtrain.graph.dims import Dims, fresh_symbol
from onnxtrain.graph.expression import INT64, Builder, Tensor
from onnxtrain.graph.inference import annotate
from onnxtrain.graph.storage import ModelLike, name_of
from onnxtrain.losses.cross_entropy import LOSS, cross_entropy, name_as_loss, weighed
from onnxtrain.losses.probabilities import logits_of
from onnxtrain.passes.prepare import prepare

SHAPED_LIKE = "shaped_like"
"""In an input's `meta`: the output whose shape it must have, and an axis that it lacks."""


@dataclass(frozen=True, kw_only=True)
class Loss(abc.ABC):
    output: str | None = None
    """The output that it judges. The default is the first."""

    @abc.abstractmethod
    def _build(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """The new input that holds the truth, and the loss."""


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Loss):
    """For logits with classes along `axis`, and an input `labels` of their other dimensions.

    `weight` has a number for each class. With only ignored labels, the loss is zero.
    """

    axis: int = -1
    ignore_index: int = -100
    weight: Sequence[float] | None = None
    label_smoothing: float = 0.0

    def _build(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        builder, axis, smoothing = prediction.builder, self.axis, self.label_smoothing
        if not 0 <= smoothing <= 1:
            raise OnnxTrainError(f"`label_smoothing` must be from 0 to 1, not {smoothing}.")
        prediction = logits_of(prediction, "Softmax", axis)
        if (dims := prediction.dims) and not -len(dims) <= axis < len(dims):
            raise OnnxTrainError(f"`axis` is {axis}, and the output has {len(dims)} dimensions.")
        classes = prediction.size(axis)
        if self.weight is not None and isinstance(classes, int) and len(self.weight) != classes:
            raise OnnxTrainError(f"`weight` has {len(self.weight)} numbers for {classes} classes.")
        others = dims and tuple(d for i, d in enumerate(dims) if i != axis % len(dims))
        given = _truth(builder, "labels", INT64, others)
        labels, counted = weighed(prediction, given, self.ignore_index, axis)
        if self.weight is None:
            spread = prediction.like(smoothing) if smoothing else None
            loss, count = cross_entropy(prediction, labels, counted, spread, axis), counted.total()
        else:
            table = builder.constant(self.weight, prediction.dtype)
            weights = counted * table.op("Gather", labels)
            loss, count = cross_entropy(prediction, labels, weights, None, axis), weights.total()
            if smoothing:  # What is spread over the classes takes each one's own weight.
                places = builder.arange(prediction.shape.op("Size"))
                along = places.equals(places.op("Gather", axis)).where(builder.sizes(classes), 1)
                each = (prediction.op("LogSoftmax", axis=axis) * table.reshape(along)).mean(axis)
                loss = (1 - smoothing) * loss - smoothing * (each.flat() * counted.flat()).total()
        return given, loss / count.equals(0).where(1, count)


class _Elementwise(Loss):
    def _build(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        target = _truth(prediction.builder, "target", prediction.dtype, prediction.dims)
        # Reshaping refuses a target that would only fit by broadcasting.
        losses = self._each(prediction, target.reshape(prediction.shape))
        return target, losses.op("ReduceMean", keepdims=0)

    @abc.abstractmethod
    def _each(self, prediction: Tensor, target: Tensor) -> Tensor: ...


class MSE(_Elementwise):
    """The squared difference from an input `target` of the output's shape."""

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target) * (prediction - target)


class L1(_Elementwise):
    """The absolute difference from an input `target` of the output's shape."""

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).op("Abs")


@dataclass(frozen=True, kw_only=True)
class BCEWithLogits(_Elementwise):
    """For logits and an input `target` of probabilities. `pos_weight` runs along the last axis."""

    pos_weight: float | Sequence[float] = 1.0

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        prediction = logits_of(prediction, "Sigmoid")
        weight = prediction.builder.constant(self.pos_weight, prediction.dtype)
        return binary_cross_entropies(prediction, target, weight)


def binary_cross_entropies(logits: Tensor, target: Tensor, weight: Tensor | float = 1) -> Tensor:
    if_true, if_false = (-logits).op("Softplus"), logits.op("Softplus")
    return weight * target * if_true + (1 - target) * if_false


def with_loss(loss: Loss | ModelLike, model: ir.Model, variables: Collection[str] = ()) -> ir.Model:
    """A prepared copy with the loss as its first output, and the inputs that the loss needs."""
    model = prepare(model, variables)
    graph = model.graph
    outputs = {name_of(value): value for value in graph.outputs}
    if LOSS in outputs:
        raise OnnxTrainError(f'The model already has an output "{LOSS}". Leave out `loss`.')
    result = _built_in(model, loss, outputs) if isinstance(loss, Loss) else _spliced(model, loss)
    name_as_loss(graph, result)
    return model


def _built_in(model: ir.Model, loss: Loss, outputs: dict[str, ir.Value]) -> ir.Value:
    floats = [name for name, value in outputs.items() if is_float(value)]
    name = loss.output or next(iter(floats), "")
    if name not in floats:
        raise OnnxTrainError(f'The model has no float output "{name}". {suggestion(name, floats)}')
    builder = Builder(editing.opset_of(model))
    truth, result = loss._build(Tensor(builder, outputs[name]))
    if any(value.name == truth.value.name for value in model.graph.inputs):
        raise OnnxTrainError(
            f'The model already has an input "{truth.value.name}". Give the loss as a graph.'
        )
    truth.value.meta[SHAPED_LIKE] = name, loss.axis if isinstance(loss, CrossEntropy) else None
    model.graph.inputs.append(truth.value)
    editing.insert(builder.nodes, model.graph)
    return result.value


def _spliced(model: ir.Model, source: ModelLike) -> ir.Value:
    """The loss graph's inputs are joined by name to the model's outputs and inputs."""
    graph, loss = model.graph, prepare(storage.load(source))
    ours = {value.name: value for value in [*graph.inputs, *graph.outputs]}
    if not {value.name for value in loss.graph.inputs} & {value.name for value in graph.outputs}:
        raise OnnxTrainError(
            "The loss graph reads none of the model's outputs. Name one of its inputs after: "
            f"{listing(map(name_of, graph.outputs))}."
        )
    result, nodes, inputs = loss.graph.outputs[0], list(loss.graph), list(loss.graph.inputs)
    weights = list(loss.graph.initializers.values())
    for values in (loss.graph.inputs, loss.graph.outputs, loss.graph.initializers):
        values.clear()
    loss.graph.remove(nodes)
    for value in [*weights, *(output for node in nodes for output in node.outputs)]:
        value.name = value.name and f"{LOSS}/{value.name}"
    for value in inputs:
        if value.name in ours:
            value.replace_all_uses_with(ours[value.name])
        else:
            graph.inputs.append(value)
    for domain, version in loss.opset_imports.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, 0))
    editing.insert(nodes, graph)
    annotate(nodes, editing.opset_of(model))
    builder = Builder(editing.opset_of(model))
    mean = Tensor(builder, result).op("ReduceMean", keepdims=0)
    editing.insert(builder.nodes, graph)
    return mean.value


def _truth(builder: Builder, name: str, dtype: ir.DataType, dims: Dims | None) -> Tensor:
    shape = dims and [dim if isinstance(dim, int) else fresh_symbol() for dim in dims]
    return Tensor(builder, ir.val(name, dtype, shape))
