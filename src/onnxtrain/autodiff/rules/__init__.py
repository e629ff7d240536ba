"""One file for each family of operators."""

from onnxtrain.autodiff.rules import (
    activations,
    arithmetic,
    attention,
    indexing,
    linear,
    norms,
    quantized,
    reductions,
    rotary,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "indexing",
    "linear",
    "norms",
    "quantized",
    "reductions",
    "rotary",
    "shapes",
]
