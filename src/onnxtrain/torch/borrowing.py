"""Reading a sharded module's parameters, by calling the submodules whose hooks gather them.

FSDP2 and DeepSpeed gather a submodule's parameters around its `forward`, and again around the
backward pass of whatever that returns. So a step runs as the `forward` of its parameters' owners.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

from onnxtrain.torch.meta_copy import is_gathered_by_hooks

Work = Callable[..., tuple[Tensor, ...]]


def is_sharded(root: Module) -> bool:
    return any(map(is_gathered_by_hooks, root.modules()))


def lenders(root: Module, paths: Iterable[str]) -> list[Module]:
    """For each parameter, the nearest module with hooks. The root's have run already."""
    found: dict[Module, None] = {}
    for path in paths:
        while path := path.rpartition(".")[0]:
            if is_gathered_by_hooks(owner := root.get_submodule(path)):
                found |= dict.fromkeys(_sharded_with(owner))
                break
    return list(found)


def through(modules: list[Module], work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
    if not modules:
        return work(*tensors)
    with replaced(modules[0], forward=functools.partial(through, modules[1:], work)):
        return tuple(modules[0](*tensors))


@contextlib.contextmanager
def replaced(module: Module, **methods: Any) -> Iterator[None]:
    """On this one object, for a while. None stands for the class's own method."""
    own = vars(module)
    before = {name: own.pop(name) for name in methods if name in own}
    own.update({name: method for name, method in methods.items() if method is not None})
    try:
        yield
    finally:
        for name in methods:
            own.pop(name, None)
        own.update(before)


def _sharded_with(module: Any) -> Iterable[Module]:
    """FSDP2 lets go of a group of modules only once all of them have run."""
    return module._get_fsdp_state()._modules if hasattr(module, "_get_fsdp_state") else [module]
