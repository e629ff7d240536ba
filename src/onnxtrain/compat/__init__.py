"""The interface of the discontinued `onnxruntime.training`, on this engine."""

from onnxtrain.compat import api, artifacts, onnxblock

__all__ = ["api", "artifacts", "onnxblock"]
