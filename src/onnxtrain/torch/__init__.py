"""PyTorch modules whose passes run on onnxruntime. The names in `__all__` are public."""

from onnxtrain import versions as _versions

_versions.require("torch")

from onnxtrain.torch.debugging import DebugOptions, LogLevel
from onnxtrain.torch.module import ORTModule

__all__ = ["DebugOptions", "LogLevel", "ORTModule"]
