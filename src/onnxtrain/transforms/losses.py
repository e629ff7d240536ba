"""Losses as part of the graph."""

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import INTERNAL

_CROSS_ENTROPY = f"{INTERNAL}.CrossEntropy"


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: Tensor) -> Tensor:
    """The loss of each label, with classes along the last axis of the logits."""
    losses = logits.op(_CROSS_ENTROPY, labels, smoothing)
    losses.value.shape = labels.value.shape
    return losses


@formula(_CROSS_ENTROPY, keep_kernel=True)
def _cross_entropy(node: Node) -> list[Tensor]:
    logits, labels, smoothing = node.inputs
    log_p = logits.op("LogSoftmax", axis=-1)
    picked = log_p.op("GatherElements", labels.unsqueeze(-1), axis=-1).reshape_like(labels)
    return [(smoothing - 1) * picked - smoothing * log_p.mean(-1, keepdims=False)]


@gradient(_CROSS_ENTROPY, settings=[2])
def _cross_entropy_gradient(node: Node, dy: Tensor) -> Gradients:
    logits, labels, smoothing = node.inputs
    classes = node.builder.sizes(logits.size(-1)).cast(logits.dtype)
    labels = labels.unsqueeze(-1)
    surplus = logits.op("Softmax", axis=-1) - smoothing / classes
    hit = (smoothing - 1).expand(labels.shape)
    return surplus.scatter(labels, hit, axis=-1) * dy.unsqueeze(-1)
