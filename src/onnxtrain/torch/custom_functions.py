"""Users' own autograd functions. A graph holds only their forward pass, and differentiates that."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionCtx

from onnxtrain.errors import OnnxTrainError

_AGREEMENT = 1e-3
_SCALES = ((1, 1), (1, 1e-12), (1, 1e6), (20, 1))
"""Of the inputs and of the gradients, since a backward pass may clip either."""


@dataclass(frozen=True)
class _Sample:
    shape: tuple[int, ...]
    dtype: torch.dtype

    def drawn(self, scale: float) -> torch.Tensor:
        if not self.dtype.is_floating_point:
            return torch.randint(2, self.shape).to(self.dtype)
        return (scale * torch.randn(self.shape, dtype=self.dtype)).requires_grad_()


@contextlib.contextmanager
def traced_through() -> Iterator[None]:
    """Afterwards, requires each function's own backward pass to be its forward's derivative."""
    met: dict[tuple[Any, str], list[Any]] = {}
    usual = vars(Function)["apply"].__func__

    def apply(function: Any, *arguments: Any, **keywords: Any) -> Any:
        if function.__module__.startswith("torch.") or not torch.is_grad_enabled():
            return usual(function, *arguments, **keywords)
        if keywords:
            raise OnnxTrainError(f"{function.__name__}.apply is given keywords")
        samples = list(map(_described, arguments))
        met[function, repr(samples)] = samples
        return _forward(function, arguments)

    with mock.patch.object(Function, "apply", classmethod(apply)):
        yield
    for (function, _), samples in met.items():
        if not all(_is_derivative(function, samples, *scales) for scales in _SCALES):
            raise OnnxTrainError(f"{function.__name__}.backward is not its forward's derivative")


def _described(argument: Any) -> Any:
    """Reads sizes from their hints, since `int` would fix them in the trace."""
    if isinstance(argument, torch.Tensor):
        return _Sample(tuple(map(_described, argument.shape)), argument.dtype)
    return argument.node.hint if isinstance(argument, torch.SymInt) else argument


def _forward(function: Any, arguments: Sequence[Any]) -> Any:
    if function.setup_context is not Function.setup_context:
        return function.forward(*arguments)
    context: Any = FunctionCtx()
    context.needs_input_grad = tuple(isinstance(each, torch.Tensor) for each in arguments)
    return function.forward(context, *arguments)


def _is_derivative(function: Any, samples: Sequence[Any], size: float, pull: float) -> bool:
    def gradients(call: Any) -> list[torch.Tensor]:
        torch.default_generator.manual_seed(0)
        arguments = [each.drawn(size) if isinstance(each, _Sample) else each for each in samples]
        leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
        results = call([a.clone() if isinstance(a, torch.Tensor) else a for a in arguments])
        total = sum((leaf.sum() * 0 for leaf in leaves), torch.zeros(()))
        for result in results if isinstance(results, tuple) else [results]:
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                total = total + (result * pull * torch.randn_like(result)).sum()
        found = torch.autograd.grad(total, leaves) if leaves else ()
        return [each.nan_to_num(0, 0, 0).double() for each in found]

    with torch.random.fork_rng(devices=()):
        own = gradients(lambda arguments: function.apply(*arguments))
        derived = gradients(lambda arguments: _forward(function, arguments))
    pairs = zip(own, derived, strict=True)
    return all((a - b).norm() <= _AGREEMENT * a.norm() for a, b in pairs)
