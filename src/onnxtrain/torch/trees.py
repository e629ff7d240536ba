"""Nested arguments and results as a list of tensors, and a skeleton to rebuild them from.

PyTorch's own pytrees know only registered classes, which leaves out Transformers' caches.
"""

import copy
import dataclasses
import enum
import types
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from onnxtrain.errors import OnnxTrainError

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DEEPEST = 32


@dataclass(frozen=True)
class _Slot:
    index: int
    is_number: bool = False
    """A Python number that follows from the inputs' sizes."""


@dataclass(frozen=True)
class _Constant:
    kind: type
    """Because 1, 1.0 and True are equal."""
    value: Any


@dataclass(frozen=True)
class _Branch:
    kind: type
    items: tuple[tuple[Hashable, "Skeleton"], ...]
    attributes: tuple[tuple[str, "Skeleton"], ...]


Skeleton = _Slot | _Constant | _Branch


def flatten(tree: Any) -> tuple[list[torch.Tensor], Skeleton]:
    """Skeletons are equal if the trees differ only in their tensors' contents."""
    tensors: list[torch.Tensor] = []
    slots: dict[int, _Slot] = {}

    def visit(part: Any, depth: int) -> Skeleton:
        if isinstance(part, torch.Tensor):
            if id(part) not in slots:
                slots[id(part)] = _Slot(len(tensors))
                tensors.append(part)
            return slots[id(part)]
        if isinstance(part, _NUMBERS):
            tensors.append(torch.full((), part))  # type: ignore[call-overload]
            return _Slot(len(tensors) - 1, is_number=True)
        if depth > _DEEPEST or isinstance(part, np.ndarray):
            raise OnnxTrainError(f"a {type(part).__name__} cannot be an argument or a result")
        items: Any = ()
        attributes = {} if isinstance(part, _OPAQUE) else getattr(part, "__dict__", {})
        if isinstance(part, dict):
            items = part.items()
        elif isinstance(part, tuple | list):
            items = enumerate(part)
        elif dataclasses.is_dataclass(part) and not isinstance(part, type):
            attributes = {f.name: getattr(part, f.name) for f in dataclasses.fields(part)}
        elif not attributes:
            return _Constant(type(part), copy.copy(part) if isinstance(part, set) else part)
        return _Branch(
            type(part),
            tuple((key, visit(item, depth + 1)) for key, item in items),
            tuple((name, visit(item, depth + 1)) for name, item in attributes.items()),
        )

    return tensors, visit(tree, 0)


def rebuild(skeleton: Skeleton, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(skeleton, _Slot):
        return tensors[skeleton.index].item() if skeleton.is_number else tensors[skeleton.index]
    if isinstance(skeleton, _Constant):
        return skeleton.value
    kind: Any = skeleton.kind
    items = {key: rebuild(item, tensors) for key, item in skeleton.items}
    if issubclass(kind, tuple):
        return kind(*items.values()) if hasattr(kind, "_make") else kind(items.values())
    made = kind.__new__(kind)
    if issubclass(kind, list):
        made.extend(items.values())
    elif issubclass(kind, Mapping):
        for key, item in items.items():
            made[key] = item
    for name, item in skeleton.attributes:
        object.__setattr__(made, name, rebuild(item, tensors))
    return made
