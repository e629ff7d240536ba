"""The cross-entropy that every task, `Module` and `ORTModule` train with."""

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph import editing
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import INT64, Builder, Node, Tensor
from onnxtrain.graph.inference import SHAPE_FUNCTIONS
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import INTERNAL, made_by
from onnxtrain.ops.forms import for_gpu
from onnxtrain.ops.registry import FLOAT, view_of

CROSS_ENTROPY = f"{INTERNAL}.CrossEntropy"
LOSS, LABELS, WEIGHTS, SMOOTHING = "loss", "loss/labels", "loss/weights", "loss/smoothing"
GROUPS = "loss/groups"
"""If fed to a language model's loss: each label's group, in order. `LOSS` has a sum for each."""


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, smoothing: Tensor | None, axis: int = -1
) -> Tensor:
    """The weighted sum of the labels' losses. The classes lie along `axis` of the logits."""
    return logits.op(CROSS_ENTROPY, labels, weights, smoothing, axis=axis)


def attach_cross_entropy(model: ir.Model, logits: ir.Value) -> None:
    """Put `LOSS` first among a prepared model's outputs. `targets` feeds its new inputs."""
    builder, count = Builder(editing.opset_of(model)), fresh_symbol()
    scores = Tensor(builder, logits)
    labels, weights = builder.input(LABELS, INT64, count), builder.input(WEIGHTS, FLOAT, count)
    smoothing = builder.input(SMOOTHING, FLOAT)
    model.graph.inputs.extend(each.value for each in (labels, weights, smoothing))
    loss = cross_entropy(scores, labels, weights.cast(scores.dtype), smoothing.cast(scores.dtype))
    editing.insert(builder.nodes, model.graph)
    name_as_loss(model.graph, loss.value)


def name_as_loss(graph: ir.Graph, loss: ir.Value) -> None:
    for value in [*graph.inputs, *made_by(graph)]:
        if value.name == LOSS:
            value.name = f"{LOSS}/of_the_model"
    loss.name = LOSS
    graph.outputs.insert(0, loss)


def targets(labels: Array, weights: Array, smoothing: float) -> Feeds:
    return {
        LABELS: labels.astype(np.int64),
        WEIGHTS: weights.astype(np.float32),
        SMOOTHING: np.array(smoothing, np.float32),
    }


def weighed(logits: Tensor, labels: Tensor, ignored: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Labels that all name a class, and weights that are zero where one was `ignored`."""
    is_ignored, classes = labels.equals(ignored), logits.builder.sizes(logits.size(axis))
    # A negative label would count from the end. One past the last class is refused instead.
    return is_ignored.where(0, (labels < 0).where(classes, labels)), (~is_ignored).cast(
        logits.dtype
    )


def _operands(node: Node) -> tuple[Tensor, Tensor, Tensor, Tensor | None, int]:
    """With labels and weights in the logits' rank. The reshape refuses a wrong number of them."""
    logits, labels, weights = node.inputs[:3]
    axis = node.attribute("axis", -1)
    shape = logits.slice(axis, 0, 1).shape
    return logits, labels.reshape(shape), weights.reshape(shape), node.optional(3), axis


def summed_losses(
    logits: Tensor, labels: Tensor, weights: Tensor, smoothing: Tensor | None, axis: int
) -> Tensor:
    """In stock operators, for labels and weights in the logits' rank."""
    if for_gpu():  # WebGPU has no LogSoftmax.
        largest = logits.op("Softmax", axis=axis).reduce("ReduceMax", axis).op("Log")
        log_p = logits - logits.reduce("ReduceMax", axis) + largest
    else:
        log_p = logits.op("LogSoftmax", axis=axis)
    losses = -log_p.op("GatherElements", labels, axis=axis)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(axis)
    return (losses * weights).total()


@formula(CROSS_ENTROPY, keep_kernel=True)
def _formula(node: Node) -> list[Tensor]:
    return [summed_losses(*_operands(node))]


@gradient(CROSS_ENTROPY, settings=[2, 3])
def _gradient(node: Node, dy: Tensor) -> Gradients:
    logits, labels, weights, smoothing, axis = _operands(node)
    surplus, hit = logits.op("Softmax", axis=axis), logits.like(-1)
    if smoothing:
        surplus -= smoothing / node.builder.sizes(logits.size(axis)).cast(logits.dtype)
        hit += smoothing
    return surplus.scatter(labels, hit.expand(labels.shape), axis=axis) * (dy * weights)


SHAPE_FUNCTIONS[CROSS_ENTROPY] = lambda node: [(view_of(node).input(0).dtype, ())]
