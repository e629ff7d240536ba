"""A copy of a module to export: the same structure, with blank weights and no sharding."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module, Parameter

from onnxtrain.errors import OnnxTrainError

HALF = (torch.float16, torch.bfloat16)
_ENGINES = ("deepspeed", "torch.distributed")
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")


def meta_copy_of(root: Module) -> Module:
    """Half-precision tensors become float32."""

    def blank(original: torch.Tensor, is_parameter: bool) -> torch.Tensor:
        # Its memory is never touched, and so never taken.
        empty = torch.empty(shape_of(original), dtype=widened(original.dtype))
        return Parameter(empty, requires_grad=empty.is_floating_point()) if is_parameter else empty

    return copy_of(root, blank)


def copy_of(root: Module, stand_in: Callable[[torch.Tensor, bool], torch.Tensor]) -> Module:
    """`stand_in` replaces each parameter and buffer. The root's own hooks are left out."""
    made: dict[int, Any] = {}
    submodules = set(map(id, root.modules()))

    def tensor(original: torch.Tensor | None, *, is_parameter: bool) -> Any:
        if original is not None and id(original) not in made:
            made[id(original)] = stand_in(original, is_parameter)
        return None if original is None else made[id(original)]

    def attribute(value: Any) -> Any:
        """What leads to a submodule must lead to its copy, or its weights would be constants."""
        if id(value) in submodules:
            return module(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in submodules:
            return types.MethodType(value.__func__, module(value.__self__))
        if type(value) is torch.Tensor:  # The trace may write to it.
            return value.detach().clone().requires_grad_(value.requires_grad)
        if type(value) is dict:
            return {key: attribute(each) for key, each in value.items()}
        return type(value)(map(attribute, value)) if type(value) in (list, tuple, set) else value

    def module(original: Any) -> Any:
        if original is None or id(original) in made:
            return made.get(id(original))
        kind: Any = next(each for each in type(original).__mro__ if not is_an_engines(each))
        meta_copy = made[id(original)] = kind.__new__(kind)
        own = meta_copy.__dict__
        own.update({name: attribute(value) for name, value in vars(original).items()})
        parameters, kept = original._parameters.items(), original._buffers.items()
        own["_parameters"] = {name: tensor(each, is_parameter=True) for name, each in parameters}
        own["_buffers"] = {name: tensor(each, is_parameter=False) for name, each in kept}
        own["_modules"] = {name: module(each) for name, each in original._modules.items()}
        _keep_own_hooks(meta_copy, is_root=original is root)
        if own.get("gradient_checkpointing") is True:  # Stages are recomputed instead.
            own["gradient_checkpointing"] = False
        return meta_copy

    meta_copy: Module = module(root)
    # Accelerate's autocast wrapper calls the original module.
    if "_original_forward" in vars(meta_copy):
        vars(meta_copy)["forward"] = vars(meta_copy).pop("_original_forward")
    return meta_copy


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """DeepSpeed leaves a sharded parameter empty."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def is_gathered_by_hooks(module: Module) -> bool:
    return any(map(is_an_engines, module._forward_pre_hooks.values()))


def _keep_own_hooks(meta_copy: Module, *, is_root: bool) -> None:
    own = vars(meta_copy)
    for kind in (*FORWARD_HOOKS, *_BACKWARD_HOOKS):
        hooks = {key: hook for key, hook in own[kind].items() if not is_root and matters(hook)}
        if hooks and kind in _BACKWARD_HOOKS:
            raise OnnxTrainError(
                f"a {type(meta_copy).__name__} has a backward hook, which cannot run"
            )
        own[kind] = type(own[kind])(hooks)


def matters(hook: Callable[..., object]) -> bool:
    # Transformers adds the latter only to make PyTorch's own checkpointing work.
    name = getattr(hook, "__name__", "")
    return not is_an_engines(hook) and not name.startswith("make_inputs_require_grad")


def is_an_engines(thing: object) -> bool:
    while isinstance(thing, functools.partial):
        thing = thing.func
    return str(getattr(thing, "__module__", "")).startswith(_ENGINES)
