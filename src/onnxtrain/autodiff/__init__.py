"""Reverse-mode differentiation from ONNX graph to ONNX graph."""

from onnxtrain.autodiff import rules

__all__ = ["rules"]  # Importing the rules registers them.
