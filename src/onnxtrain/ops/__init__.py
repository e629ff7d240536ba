"""Named operators. Each has an expansion in stock operators, and a native kernel."""

from onnxtrain.ops import (
    activation,
    attention,
    cross_entropy,
    dense_attention,
    linear,
    narrow,
    norm,
)

__all__ = [
    "activation",
    "attention",
    "cross_entropy",
    "dense_attention",
    "linear",
    "narrow",
    "norm",
]
