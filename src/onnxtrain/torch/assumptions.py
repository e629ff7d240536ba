"""What a trace takes for granted about a module, to tell when it no longer holds."""

import contextlib
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from onnxtrain.torch.meta_copy import FORWARD_HOOKS, is_an_engines, matters, shape_of, widened

_SIMPLE = (bool, int, float, str, type(None), np.generic)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_NOT_SETTINGS = ("ds_", "applied_pre_backward", "_z3_")
"""DeepSpeed counts in attributes with these prefixes."""
_EVERY_MODULES = vars(Module()).keys() - {"training"}
_DEPTH = 3


@dataclass(frozen=True, eq=False)
class _Itself:
    """Equal only for one object, which it keeps alive so that no other takes its place."""

    thing: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.thing is self.thing


def settings_of(root: Module) -> list[object]:
    """Modes, ratios, switches, and which tensors there are."""
    return [
        (
            path,
            *((name, value) for name, value in _attributes(module) if isinstance(value, _SIMPLE)),
            *((n, shape_of(t), widened(t.dtype)) for n, t in _own_tensors(module)),
        )
        for path, module in root.named_modules()
    ]


def details_of(root: Module) -> list[object]:
    """Classes, hooks, and what the other attributes hold. A run on PyTorch may change these."""
    return [
        (
            type(module),
            None if module is root else _hooks_of(module),  # The root's run outside the graph.
            [
                (name, _numbers_of(value) if name == "config" else _detail(value, _DEPTH))
                for name, value in _attributes(module)
                if not isinstance(value, _SIMPLE)
            ],
        )
        for module in root.modules()
    ]


def version_of(tensor: torch.Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):  # One made in inference mode has none.
        return tensor._version
    return None


class Writes:
    """Finds what a traced call leaves in attributes, which a graph would not."""

    def __init__(self, root: Module) -> None:
        self._root = root
        self._before = dict(self._held())

    def first(self) -> str | None:
        for name, value in self._held():
            old = self._before.get(name)
            if isinstance(value, torch.Tensor):
                # A new tensor that needs no gradient is taken for a cache.
                if value is not old and (value.requires_grad or isinstance(old, torch.Tensor)):
                    return name
            elif type(old) in (int, float) and value != old:
                return name
        return None

    def _held(self) -> Iterator[tuple[str, object]]:
        for path, module in self._root.named_modules():
            for name, value in _attributes(module):
                name = f"{path}.{name}".lstrip(".")
                if type(value) in (list, dict):
                    items = value.items() if isinstance(value, dict) else enumerate(value)
                    yield from ((f"{name}[{key!r}]", each) for key, each in items)
                # A hook, such as `weight_norm`, makes its tensor anew for each call.
                elif not (isinstance(value, torch.Tensor) and module._forward_pre_hooks):
                    yield name, value


def _hooks_of(module: Module) -> list[int]:
    hooks = (pair for kind in FORWARD_HOOKS for pair in vars(module)[kind].items())
    return [key for key, hook in hooks if matters(hook)]


def _detail(value: object, depth: int) -> object:
    if isinstance(value, _SIMPLE):
        return value
    if isinstance(value, torch.Tensor) and not isinstance(value, Parameter):
        return _Itself(value), version_of(value), value.requires_grad
    if isinstance(value, _FUNCTIONS):
        return None if is_an_engines(value) else _Itself(value)
    if depth and isinstance(value, dict):
        return [(_detail(key, 0), _detail(each, depth - 1)) for key, each in value.items()]
    if depth and isinstance(value, list | tuple | set):
        return [_detail(each, depth - 1) for each in value]
    return None


def _numbers_of(config: object) -> object:
    """Not its strings, since saving a Transformers model changes some."""
    fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return {name: value for name, value in fields.items() if type(value) in (bool, int, float)}


def _attributes(module: Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if name not in _EVERY_MODULES and not name.startswith(_NOT_SETTINGS):
            yield name, value


def _own_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
