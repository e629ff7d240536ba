"""Operators whose function body needs a remark. The others are expanded without being listed."""

import math

from onnxtrain.autodiff.registry import formula, function_body
from onnxtrain.graph.expression import Node, Tensor


@formula("Attention", keep_kernel=True, settings=[3])
def attention(node: Node) -> list[Tensor | None]:
    y, key, value, scores = function_body(node)
    # A masked score is minus infinity whatever the inputs are, so its gradient goes nowhere.
    return [y, key, value, scores and scores.equals(-math.inf).where(-math.inf, scores)]


@formula("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", settings=[2])
def weighted_loss(node: Node) -> list[Tensor | None]:
    """The weights of the classes are not there to be trained."""
    return function_body(node)
