"""Operators whose function body needs a remark. The others are expanded without being listed."""

import math
from collections.abc import Sequence

from onnxtrain.autodiff.registry import formula, function_body
from onnxtrain.autodiff.rules.attention import fused_attention, is_plain_standard
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import MATMUL, Trait


@formula("Attention", keep_kernel=True, settings=[3], traits=MATMUL | Trait.ATTENTION)
def attention(node: Node) -> Sequence[Tensor | None]:
    if is_plain_standard(node):
        return fused_attention(node)
    y, key, value, scores = function_body(node)
    # A masked score is minus infinity whatever the inputs are, so its gradient goes nowhere.
    return [y, key, value, scores and scores.equals(-math.inf).where(-math.inf, scores)]


@formula("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", settings=[2])
def weighted_loss(node: Node) -> list[Tensor | None]:
    """The weights of the classes are not there to be trained."""
    return function_body(node)
