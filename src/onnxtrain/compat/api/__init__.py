"""Training from artifacts. The names in `__all__` are public."""

from onnxtrain.compat.api.module import Module
from onnxtrain.compat.api.optimizer import LinearLRScheduler, Optimizer
from onnxtrain.compat.api.state import CheckpointState, Parameter

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer", "Parameter"]
