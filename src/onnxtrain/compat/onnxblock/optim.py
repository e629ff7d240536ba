"""Optimizers, built on an empty base from a training block's parameters."""

from dataclasses import dataclass
from typing import Any

from onnxtrain.compat.onnxblock.models import ForwardBlock
from onnxtrain.compat.rules import Rule
from onnxtrain.errors import OnnxTrainError

__all__ = ["SGD", "AdamW", "ClipGradNorm"]


@dataclass(frozen=True)
class ClipGradNorm:
    """For an optimizer's `clip_grad`."""

    max_norm: float


class _Optimizer(ForwardBlock):
    _rule: Rule

    def build(self, parameters: Any) -> tuple[str, ...]:
        self.base.CopyFrom(self._rule.model())
        return tuple(value.name for value in self.base.graph.output)


class AdamW(_Optimizer):
    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: ClipGradNorm | None = None,
    ) -> None:
        beta1, beta2, eps, decay = map(float, (*betas, eps, weight_decay))
        self._rule = Rule(
            "adamw", _norm(clip_grad), beta1, beta2, eps, decay, bool(bias_correction)
        )


class SGD(_Optimizer):
    def __init__(self, clip_grad: ClipGradNorm | None = None) -> None:
        self._rule = Rule("sgd", _norm(clip_grad))


def _norm(clip: ClipGradNorm | None) -> float | None:
    if clip is not None and not isinstance(clip, ClipGradNorm):
        raise OnnxTrainError(f"`clip_grad` must be a ClipGradNorm, not {type(clip)}.")
    return None if clip is None else float(clip.max_norm)
