from .autodiff.custom import register_gradient as register_gradient
from .errors import GradientError as GradientError
from .errors import OnnxTrainError as OnnxTrainError
from .jobs.finetuning import finetune as finetune
from .jobs.run import Run as Run
from .lora.adapters import LoRA as LoRA
from .losses.objectives import L1 as L1
from .losses.objectives import MSE as MSE
from .losses.objectives import BCEWithLogits as BCEWithLogits
from .losses.objectives import CrossEntropy as CrossEntropy
from .partition.joining import join as join
from .partition.splitting import split as split
from .runtime.differentiate import differentiate as differentiate
from .runtime.module import Module as Module
from .runtime.vjp import vjp as vjp
from .training.fit import fit as fit
from .training.optimizers import SGD as SGD
from .training.optimizers import AdamW as AdamW
from .training.optimizers import clip_grad_norm as clip_grad_norm
from .training.schedules import Schedule as Schedule

__version__: str
