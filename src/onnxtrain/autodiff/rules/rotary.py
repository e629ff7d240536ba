"""Rotary position embedding."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT, operator_of


def _rotate_back(node: Node, dy: Tensor, sine: int) -> Tensor:
    """The transpose of a rotation is the same rotation with the sine negated."""
    others = [-tensor if index == sine else tensor for index, tensor in enumerate(node.inputs)][1:]
    return dy.op(operator_of(node.source), *others, **node.attributes)


@gradient(f"{MICROSOFT}.RotaryEmbedding", settings=[2, 3])
def fused_rotary(node: Node, dy: Tensor) -> Gradients:
    return _rotate_back(node, dy, sine=3)


@gradient("RotaryEmbedding", settings=[1, 2])
def rotary(node: Node, dy: Tensor) -> Gradients:
    return _rotate_back(node, dy, sine=2)
