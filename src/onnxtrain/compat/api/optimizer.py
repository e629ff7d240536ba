"""The old `Optimizer` and its scheduler."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxtrain.compat import odtc
from onnxtrain.compat.api.module import Module, store_behind
from onnxtrain.compat.rules import Rule, read_rule
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph.storage import Array
from onnxtrain.ops import adamw
from onnxtrain.training import optimizers

_FIRST_RATE = 1e-3


@dataclass(frozen=True)
class _Trained:
    parameters: dict[str, Array]
    gradients: dict[str, Array]


class _Update(optimizers.Optimizer):
    def __init__(self, trained: _Trained, rule: Rule) -> None:
        # The old runtime expects one moment in a checkpoint of SGD, and never uses it.
        super().__init__(trained, _FIRST_RATE, None, ["0", "1"] if rule.kind == "adamw" else ["0"])
        self._rule = rule

    def _update(
        self, lr: float, decays: bool, parameter: Array, gradient: Array, *state: Array
    ) -> None:
        if self._rule.kind == "sgd":
            parameter -= lr * gradient
        else:
            adamw.update(self._rule.factors(lr, self._steps), parameter, gradient, *state)


class Optimizer:
    """Goes on from the state's moments, step and learning rate, if it has them."""

    def __init__(self, optimizer_uri: StrPath, module: Module) -> None:
        self._store = store = store_behind(module)
        self._rule, trainable = read_rule(Path(optimizer_uri)), store.contents.trainable
        self._trained = _Trained(trainable, store.gradients)
        self._update = _Update(self._trained, self._rule)
        own = self._update.state_dict()
        moments = {n: [own[k] for k in (f"{n}/0", f"{n}/1") if k in own] for n in trainable}
        earlier = store.contents.optimizer or odtc.OptimizerState(0, _FIRST_RATE, {})
        if earlier.moments:
            stored = {
                f"{n}/{i}": a for n, each in earlier.moments.items() for i, a in enumerate(each)
            }
            try:
                self._update.load_state_dict(stored | {"steps": np.array(earlier.step)})
            except OnnxTrainError:
                raise OnnxTrainError(
                    f"{store.path} holds the state of another optimizer than {optimizer_uri}. "
                    "Use that one, or a checkpoint that was saved without optimizer state."
                ) from None
        self._state = odtc.OptimizerState(earlier.step, earlier.learning_rate, moments)
        store.contents.optimizer = self._state

    def step(self) -> None:
        self._store.require_filled()
        if self._rule.max_norm is not None:
            optimizers.clip_grad_norm(self._trained, self._rule.max_norm)
        self._update.lr = self.get_learning_rate()
        self._update.step()
        self._state.step += 1

    def set_learning_rate(self, learning_rate: float) -> None:
        if not 0 <= learning_rate < math.inf:
            raise OnnxTrainError(f"A learning rate must be zero or positive, not {learning_rate}.")
        self._state.learning_rate = learning_rate

    def get_learning_rate(self) -> float:
        return float(np.float32(self._state.learning_rate))


class LinearLRScheduler:
    """Follows the optimizer's count of steps.

    The old runtime mixed up the two counts, and programs were tuned to what it did. So here too
    the rate rises for `total_step_count` steps, and falls to zero at `warmup_step_count`.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        self._optimizer, self._peak = optimizer, initial_lr
        self._rise, self._end = total_step_count, warmup_step_count
        if self._end < self._rise:
            warnings.warn(
                f"As in onnxruntime-training 1.19.2, the rate will rise for {self._rise} steps and "
                "then be zero. For a warm-up and a decay, pass the two counts the other way round.",
                stacklevel=2,
            )
        self.step()

    def step(self) -> None:
        done, rise = self._optimizer._state.step, self._rise
        fraction = done / rise if done < rise else (self._end - done) / max(1, self._end - rise)
        self._optimizer.set_learning_rate(self._peak * max(0, fraction))
