"""Building losses and artifacts from blocks. The names in `__all__` are public."""

from onnxtrain.compat.onnxblock import blocks, loss, optim
from onnxtrain.compat.onnxblock.blocks import Block
from onnxtrain.compat.onnxblock.context import base, custom_op_library, empty_base
from onnxtrain.compat.onnxblock.models import (
    ForwardBlock,
    TrainingBlock,
    load_checkpoint_to_model,
    save_checkpoint,
)

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
