"""Dropout, as a graph has it written, and the other operators that draw random numbers."""

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import Trait, declare
from onnxtrain.ops.dropout import SEEDED_DROPOUT

declare("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform", traits=Trait.RANDOM)
declare("RandomNormalLike", "RandomUniformLike", traits=Trait.RANDOM)


@formula("Dropout", settings=[1], traits=Trait.RANDOM | Trait.ACTIVATION | Trait.TOLERANT)
def with_mask(node: Node) -> list[Tensor]:
    """The gradient needs the mask, which is an optional output."""
    if len(node.outputs) > 1 and node.source.outputs[1].name:
        raise UnsupportedError("already has its mask")
    inputs = [node.optional(index) for index in range(3)]
    return node.builder.emit("Dropout", inputs, 2, seed=node.attribute("seed"))


@gradient("Dropout", settings=[1])
def dropout(node: Node, dy: Tensor) -> Gradients:
    ratio, training = node.optional(1), node.optional(2)
    if training is None:
        return dy, ratio and ratio.zeros_like()
    if len(node.outputs) < 2 or not node.source.outputs[1].name:
        raise UnsupportedError("has no gradient rule without its mask")
    kept = training.where(1 - (ratio.cast(dy.dtype) if ratio else dy.like(0.5)), 1)
    # The ratio also decides the mask, but only through steps.
    dratio = ratio and training.where((dy * node.output).op("ReduceSum", keepdims=0) / kept, 0)
    return dy * node.outputs[1].cast(dy.dtype) / kept, ratio and dratio and dratio.cast(ratio.dtype)


@gradient(SEEDED_DROPOUT, traits=Trait.CHEAP | Trait.TOLERANT | Trait.LINEAR)
def seeded_dropout(node: Node, dy: Tensor) -> Gradients:
    return dy.op(SEEDED_DROPOUT, node.input(1), **node.attributes)
