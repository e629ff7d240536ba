"""Train ONNX models as they were shipped, on the stock onnxruntime.

The names in `__all__` are the public interface. The submodules are private.
"""

from importlib.metadata import version as _version

from onnxtrain import versions as _versions

# First, since a wrong version may break the imports. Not an error, so that `doctor` can run.
_versions.warn_about("onnx")
_versions.warn_about("onnxruntime")

from onnxtrain.autodiff.custom import register_gradient
from onnxtrain.errors import GradientError, OnnxTrainError
from onnxtrain.runtime.differentiate import differentiate
from onnxtrain.runtime.module import Module
from onnxtrain.runtime.vjp import vjp
from onnxtrain.training.fit import fit
from onnxtrain.training.optimizers import SGD, AdamW, clip_grad_norm
from onnxtrain.training.schedules import Schedule
from onnxtrain.transforms.joining import join
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.objectives import L1, MSE, BCEWithLogits, CrossEntropy
from onnxtrain.transforms.splitting import split

__version__ = _version("onnxtrain")

__all__ = [
    "L1",
    "MSE",
    "SGD",
    "AdamW",
    "BCEWithLogits",
    "CrossEntropy",
    "GradientError",
    "LoRA",
    "Module",
    "OnnxTrainError",
    "Schedule",
    "clip_grad_norm",
    "differentiate",
    "fit",
    "join",
    "register_gradient",
    "split",
    "vjp",
]
