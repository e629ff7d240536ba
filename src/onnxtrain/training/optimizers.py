"""Optimizers and clipping, with PyTorch's rules and defaults."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from onnxtrain.arguments import explained
from onnxtrain.arrays import flat_zeros, in_chunks
from onnxtrain.errors import GradientError, OnnxTrainError, listing, suggestion
from onnxtrain.graph.storage import Array
from onnxtrain.ops import adamw
from onnxtrain.runtime.module import Module, network_of
from onnxtrain.runtime.network import Network


@runtime_checkable
class Trainable(Protocol):
    @property
    def parameters(self) -> dict[str, Array]: ...

    @property
    def gradients(self) -> dict[str, Array]: ...


@explained
class Optimizer(abc.ABC):
    def __init__(
        self,
        module: Trainable,
        lr: float | Callable[[int], float],
        lr_scales: Mapping[str, float] | None,
        slots: list[str],
        **rates: float,
    ) -> None:
        for name, rate in {"lr": lr(0) if callable(lr) else lr, **rates}.items():
            if not 0 <= rate < math.inf:
                raise OnnxTrainError(f"`{name}` must be zero or positive, not {rate}.")
        # A stage may be one of those that hold nothing of what is trained.
        is_stage = isinstance(module, Module) and network_of(module).tuning.stage
        if not module.parameters and not is_stage:
            raise OnnxTrainError("The module has no parameters. Give it `trainable` or `lora`.")
        self._scales = dict(lr_scales or {})
        for name in self._scales.keys() - module.parameters.keys():
            raise OnnxTrainError(
                f'`lr_scales` names "{name}", which is not a parameter. '
                f"{suggestion(name, module.parameters)}"
            )
        for name, factor in self._scales.items():
            if not 0 <= factor < math.inf:
                raise OnnxTrainError(f'`lr_scales` gives "{name}" {factor}. Make it 0 or more.')
        self.lr = lr
        self._undecayed: Container[str] = ()
        self._network: Network | None = (
            network_of(module) if isinstance(module, Module) else getattr(module, "network", None)
        )
        self._scale = self._network.compute.scale if self._network else None
        self._module, self._slots, self._steps = module, slots, 0
        self._state = {
            f"{name}/{slot}": zeros
            for slot in slots
            for name, zeros in flat_zeros(module.parameters).items()
        }

    @property
    def _next_lr(self) -> float:
        return self.lr(self._steps) if callable(self.lr) else self.lr

    def step(self) -> bool:
        """Update the parameters from their gradients, which are not cleared.

        Returns False if fp16 overflowed. Then nothing changed but the loss scale.
        """
        gradients = self._module.gradients
        finite = math.isfinite(squared_norm(gradients))
        return self._step_if(finite or all(np.isfinite(a).all() for a in gradients.values()))

    def _step_if(self, finite: bool) -> bool:
        parameters, gradients = self._module.parameters, self._module.gradients
        _make_contiguous(parameters)
        if self._network:  # A refused batch leaves no trace.
            self._network.settle(keep=finite or self._scale is not None)
        if self._scale:
            self._scale.update(overflowed=not finite)
        elif not finite:
            broken = [name for name, array in gradients.items() if not np.isfinite(array).all()]
            raise GradientError(
                f"The gradient of {listing(broken, 3) or 'a weight on another rank'} is not "
                "finite, so nothing was updated. Lower the learning rate, or check the inputs."
            )
        if not finite:
            return False
        lr = self._next_lr
        self._steps += 1
        for (scale, decays), names in itertools.groupby(
            parameters, lambda name: (self._scales.get(name, 1), name not in self._undecayed)
        ):
            groups = (
                [parameters[n], gradients[n], *(self._state[f"{n}/{slot}"] for slot in self._slots)]
                for n in names
            )
            in_chunks(functools.partial(self._update, lr * scale, decays), groups)
        return True

    def state_dict(self) -> dict[str, Array]:
        """The optimizer's own arrays, not copies, in a form that safetensors can store."""
        scale = {"loss_scale": self._scale.state()} if self._scale else {}
        return {"steps": np.array(self._steps), **scale, **self._state}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        shapes = {name: array.shape for name, array in self.state_dict().items()}
        if {name: array.shape for name, array in state.items()} != shapes:
            raise OnnxTrainError("This state belongs to another optimizer, or to other parameters.")
        self._steps = int(state["steps"])
        if self._scale:
            self._scale.restore(state["loss_scale"])
        for name, array in self._state.items():
            array[...] = state[name]

    @abc.abstractmethod
    def _update(
        self, lr: float, decays: bool, parameter: Array, gradient: Array, *state: Array
    ) -> None: ...


@explained
class AdamW(Optimizer):
    """Adam with decoupled weight decay. `lr` is a number, or a `Schedule` or other function."""

    def __init__(
        self,
        module: Trainable,
        lr: float | Callable[[int], float] = 1e-3,
        *,
        lr_scales: Mapping[str, float] | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise OnnxTrainError(f"`betas` must be at least 0 and less than 1, not {betas}.")
        super().__init__(
            module, lr, lr_scales, ["mean", "square"], eps=eps, weight_decay=weight_decay
        )
        self._betas, self._eps, self._weight_decay = betas, eps, weight_decay

    def _update(
        self, lr: float, decays: bool, parameter: Array, gradient: Array, *state: Array
    ) -> None:
        k = adamw.factors(lr, *self._betas, self._eps, self._weight_decay * decays, self._steps)
        adamw.update(k, parameter, gradient, *state)


@explained
class SGD(Optimizer):
    """Gradient descent with optional momentum. `lr` is as for `AdamW`."""

    def __init__(
        self,
        module: Trainable,
        lr: float | Callable[[int], float] = 1e-3,
        *,
        lr_scales: Mapping[str, float] | None = None,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        slots = ["velocity"] if momentum else []
        super().__init__(module, lr, lr_scales, slots, momentum=momentum, weight_decay=weight_decay)
        self._momentum, self._weight_decay = momentum, weight_decay

    def _update(
        self, lr: float, decays: bool, parameter: Array, gradient: Array, *state: Array
    ) -> None:
        if self._weight_decay and decays:
            gradient = gradient + self._weight_decay * parameter
        for velocity in state:
            velocity *= self._momentum
            velocity += gradient
            gradient = velocity
        parameter -= lr * gradient


def spare_from_decay(optimizer: Optimizer, names: Container[str]) -> None:
    optimizer._undecayed = names


def step_by_norm(optimizer: Optimizer, norm: float) -> tuple[bool, float]:
    """A step on one of several ranks, which all know the whole norm. Also returns the rate."""
    lr = optimizer._next_lr
    return optimizer._step_if(math.isfinite(norm)), lr


@explained
def clip_grad_norm(module: Trainable, max_norm: float) -> float:
    """Scale all gradients so that their joint norm is at most `max_norm`. Returns the old norm."""
    if not max_norm > 0:
        raise OnnxTrainError(f"`max_norm` must be positive, not {max_norm}.")
    norm = math.sqrt(squared_norm(module.gradients))
    limit_norm(module.gradients, norm, max_norm)
    return norm


def limit_norm(gradients: dict[str, Array], norm: float, max_norm: float) -> None:
    """`norm` may be that of more gradients than these."""
    if max_norm < norm < math.inf:
        scale = max_norm / (norm + 1e-6)
        in_chunks(lambda chunk: chunk.__imul__(scale), zip(gradients.values()))


def squared_norm(arrays: dict[str, Array]) -> float:
    def of(chunk: Array) -> float:
        total = float(np.einsum("i,i", chunk, chunk))
        # Large but finite values overflow in their own precision.
        return total if total < math.inf else float(np.square(chunk, dtype=np.float64).sum())

    _make_contiguous(arrays)
    return sum(in_chunks(of, zip(arrays.values())))


def _make_contiguous(arrays: dict[str, Array]) -> None:
    """An array that the user put in may be a view that cannot be updated through a flat one."""
    for name, array in arrays.items():
        if not (array.flags.c_contiguous and array.flags.writeable):
            arrays[name] = np.array(array, order="C")
