"""Optimizers and clipping, with PyTorch's rules and defaults."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from onnxtrain.arguments import explained
from onnxtrain.arrays import in_chunks
from onnxtrain.errors import GradientError, OnnxTrainError, listing, suggestion
from onnxtrain.graph.expression import Tensor, concat
from onnxtrain.graph.storage import Array
from onnxtrain.ops import adamw
from onnxtrain.runtime.device_math import Formula, mapped
from onnxtrain.runtime.devices import OutOfDeviceMemoryError, on_host
from onnxtrain.runtime.module import Module, network_of
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.store import Store, rewrite


@runtime_checkable
class Trainable(Protocol):
    @property
    def parameters(self) -> dict[str, Array]: ...

    @property
    def gradients(self) -> dict[str, Array]: ...


def stores_of(module: Trainable) -> tuple[Store, Store]:
    """The parameters and the gradients, without taking them off their devices."""
    if isinstance(module, Module):
        return network_of(module).weights, network_of(module).sums
    return getattr(module, "stores", None) or (Store(module.parameters), Store(module.gradients))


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
        parameters, _ = stores_of(module)
        if not parameters and not is_stage:
            raise OnnxTrainError("The module has no parameters. Give it `trainable` or `lora`.")
        self._scales = dict(lr_scales or {})
        for name in self._scales.keys() - parameters.keys():
            raise OnnxTrainError(
                f'`lr_scales` names "{name}", which is not a parameter. '
                f"{suggestion(name, parameters)}"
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
        self._module, self._steps = module, 0
        self._slots = {slot: parameters.zeros_like() for slot in slots}

    @property
    def _next_lr(self) -> float:
        return self.lr(self._steps) if callable(self.lr) else self.lr

    def step(self) -> bool:
        """Update the parameters from their gradients, which are not cleared.

        Returns False if fp16 overflowed. Then nothing changed but the loss scale.
        """
        _, gradients = stores_of(self._module)
        return self._step_if(math.isfinite(squared_norm(gradients)) or not _broken(gradients))

    def _step_if(self, finite: bool) -> bool:
        parameters, gradients = stores_of(self._module)
        _make_contiguous(parameters)
        if self._network:  # A refused batch leaves no trace.
            self._network.settle(keep=finite or self._scale is not None)
        if self._scale:
            self._scale.update(overflowed=not finite)
        elif not finite:
            broken = _broken(gradients)
            raise GradientError(
                f"The gradient of {listing(broken, 3) or 'a weight on another rank'} is not "
                "finite, so nothing was updated. Lower the learning rate, or check the inputs."
            )
        if not finite:
            return False
        lr = self._next_lr
        self._steps += 1
        stores = [parameters, gradients, *self._slots.values()]
        for (scale, decays), alike in itertools.groupby(
            parameters, lambda name: (self._scales.get(name, 1), name not in self._undecayed)
        ):
            names = list(alike)
            groups = ([each[n] for each in stores] for n in names if n not in parameters.homes)
            in_chunks(functools.partial(self._update, lr * scale, decays), groups)
            if parameters.homes:
                self._update_on_devices(lr * scale, decays, names)
        return True

    def _update_on_devices(self, lr: float, decays: bool, names: list[str]) -> None:
        (parameters, gradients), (formula, numbers) = (
            stores_of(self._module),
            self._formula(lr, decays),
        )
        try:
            rewrite(formula, [parameters, *self._slots.values()], [gradients], names, *numbers)
        except OutOfDeviceMemoryError as error:  # Half an update is not to be saved.
            raise OnnxTrainError(f"{error}\nThe last update was cut short.") from error

    def state_dict(self) -> dict[str, Array]:
        """The optimizer's own arrays, not copies, in a form that safetensors can store."""
        for store in self._slots.values():
            store.shared()
        return state_of(self)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        own = state_of(self)
        if {n: a.shape for n, a in state.items()} != {n: a.shape for n, a in own.items()}:
            raise OnnxTrainError("This state belongs to another optimizer, or to other parameters.")
        self._steps = int(state["steps"])
        if self._scale:
            self._scale.restore(state["loss_scale"])
        for name, array in own.items():
            array[...] = state[name]

    def _formula(self, lr: float, decays: bool) -> tuple[Formula, Sequence[float]]:
        """`_update` for a device. It takes the parameter, the state and then the gradient."""
        raise NotImplementedError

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
        self._betas = float(betas[0]), float(betas[1])
        self._eps, self._weight_decay = float(eps), float(weight_decay)

    def _update(
        self, lr: float, decays: bool, parameter: Array, gradient: Array, *state: Array
    ) -> None:
        adamw.update(self._formula(lr, decays)[1], parameter, gradient, *state)

    def _formula(self, lr: float, decays: bool) -> tuple[Formula, adamw.Factors]:
        decay = self._weight_decay * decays
        return _adamw, adamw.factors(lr, *self._betas, self._eps, decay, self._steps)


def _adamw(
    k: Sequence[Tensor], parameter: Tensor, mean: Tensor, square: Tensor, gradient: Tensor
) -> list[Tensor]:
    return adamw.formula(adamw.Factors(*k), parameter, gradient, mean, square)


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

    def _formula(self, lr: float, decays: bool) -> tuple[Formula, Sequence[float]]:
        return _sgd, [float(lr), float(self._momentum), float(self._weight_decay * decays)]


def _sgd(numbers: Sequence[Tensor], parameter: Tensor, *others: Tensor) -> list[Tensor]:
    (lr, momentum, decay), (*state, gradient) = (n.cast(parameter.dtype) for n in numbers), others
    change = gradient + parameter * decay
    velocities = [velocity * momentum + change for velocity in state]
    return [parameter - (velocities or [change])[0] * lr, *velocities]


def state_of(optimizer: Optimizer) -> dict[str, Array]:
    """As `state_dict`, but the arrays are the optimizer's own only until its next step."""
    scale = {"loss_scale": optimizer._scale.state()} if optimizer._scale else {}
    slots = optimizer._slots.items()
    state = {f"{name}/{slot}": a for slot, store in slots for name, a in store.on_host().items()}
    return {"steps": np.array(optimizer._steps), **scale, **state}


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
    _, gradients = stores_of(module)
    norm = math.sqrt(squared_norm(gradients))
    limit_norm(gradients, norm, max_norm)
    return norm


def limit_norm(gradients: Store, norm: float, max_norm: float) -> None:
    """`norm` may be that of more gradients than these."""
    if max_norm < norm < math.inf:
        gradients.scale(max_norm / (norm + 1e-6))


def squared_norm(gradients: Store) -> float:
    def of(chunk: Array) -> float:
        total = float(np.einsum("i,i", chunk, chunk))
        # Large but finite values overflow in their own precision.
        return total if total < math.inf else float(np.square(chunk, dtype=np.float64).sum())

    _make_contiguous(gradients)
    total = sum(in_chunks(of, zip(gradients.elsewhere().values())))
    for device, names in gradients.at_home().items():
        there = [gradients[name] for name in names]
        ((found,),) = mapped(_squared_norm, device, [there])
        square = float(on_host(found))
        total += (
            sum(of(on_host(each).reshape(-1)) for each in there) if square == math.inf else square
        )
    return total


def _squared_norm(shared: Sequence[Tensor], *tensors: Tensor) -> list[Tensor]:
    return [concat([(x * x).total().unsqueeze(0) for x in tensors], 0).total()]


def _broken(gradients: Store) -> list[str]:
    return [name for name, array in gradients.on_host().items() if not np.isfinite(array).all()]


def _make_contiguous(store: Store) -> None:
    """An array that the user put in may be a view that cannot be updated through a flat one."""
    for name, array in store.arrays.items():
        if not (array.flags.c_contiguous and array.flags.writeable):
            store.arrays[name] = np.array(array, order="C")
