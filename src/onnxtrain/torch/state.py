"""Everything outside its weights that a module's code may read or write.

A trace takes all that for granted. So it is compared before each call, to tell when the trace no
longer holds, and around a trial call, to find writes that a graph would not make.
"""

import collections
import contextlib
import enum
import functools
import json
import logging
import random
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from onnxtrain.errors import OnnxTrainError
from onnxtrain.torch.meta_copy import FORWARD_HOOKS, is_an_engines, matters, shape_of, widened
from onnxtrain.torch.user_code import is_users_code, is_users_module, names_in

_SIMPLE = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum, range)
_SIMPLE += (torch.dtype, torch.device)  # type: ignore[assignment]
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_ENGINES_COUNTS = ("ds_", "applied_pre_backward", "_z3_")
_NOT_READ = {*vars(Module()), "generation_config"} - {"training"}
_CHANGED_BY_SAVING = {"architectures", "transformers_version", "dtype", "_name_or_path"}
_CALLED_UNNAMED = {"forward", "backward", "__call__", "__getattr__", "__getitem__", "__iter__"}
_MOST_BYTES, _MOST_FACTS = 1 << 22, 200_000


@dataclass(frozen=True, eq=False)
class _Itself:
    """Equal only for one object, which it keeps alive so that no other takes its place."""

    thing: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.thing is self.thing


def settings_of(root: Module) -> list[object]:
    """Modes, ratios, switches, and which tensors there are: what makes a call one of a kind."""
    return [
        (
            path,
            *((name, value) for name, value in _attributes(module) if isinstance(value, _SIMPLE)),
            *((n, shape_of(t), widened(t.dtype)) for n, t in _own_tensors(module)),
        )
        for path, module in root.named_modules()
    ]


def version_of(tensor: torch.Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):  # One made in inference mode has none.
        return tensor._version
    return None


class State:
    """Attributes, hooks and ties, and the globals, closures and class attributes of users' code.

    Objects are looked into only if that code names them, since many lead to a whole program.
    Tensors are known `by_contents`, or else by identity. `also` is anything more that is read.
    """

    def __init__(
        self, root: Module, also: object = None, *, by_contents: bool, undoable: bool = False
    ) -> None:
        self.facts: dict[str, object] = {}
        self._by_contents, self._undoable = by_contents, undoable
        self._undo: list[Callable[[], object]] = []
        self._may_be_filled_in: set[str] = set()
        self._named, self._waiting = set(_CALLED_UNNAMED), list[tuple[str, Any, str]]()
        modules = dict(root.named_modules())
        self._seen: dict[int, tuple[str, object]] = {id(m): (p, m) for p, m in modules.items()}
        for path, tensor in [*root.named_parameters(), *root.named_buffers()]:
            self._seen.setdefault(id(tensor), (path, tensor))
        for path, module in modules.items():
            self._module(path and f"{path}.", module, is_root=module is root)
        self._visit("the loss", also, None)
        while ready := [each for each in self._waiting if each[2] in self._named]:
            self._waiting = [each for each in self._waiting if each[2] not in self._named]
            for path, value, _ in ready:
                self._visit(path, value, None)

    def first_change(self, later: "State") -> str | None:
        ignored = self._may_be_filled_in | later._may_be_filled_in
        paths = (path for path in self.facts | later.facts if path not in ignored)
        return next((p for p in paths if [self.facts.get(p)] != [later.facts.get(p)]), None)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _module(self, prefix: str, module: Module, *, is_root: bool) -> None:
        own = vars(module)
        self._keep(own)
        is_users = self._class(f"{prefix}__class__", type(module))
        for name, value in _attributes(module):
            # A hook, such as `weight_norm`, makes its tensor anew for each call.
            if not (isinstance(value, torch.Tensor) and _has_librarys_hook(module)):
                is_open = name == "config" or not (is_users or name.startswith("_"))
                self._visit(prefix + name, value, None if is_open else name)
        for name, member in (own["_parameters"] | own["_buffers"] | own["_modules"]).items():
            self._visit(prefix + name, member, None)
        for kind in () if is_root else FORWARD_HOOKS:  # The root's run outside the graph.
            for key, hook in own[kind].items():
                if matters(hook):
                    self._visit(f"{prefix}{kind}[{key}]", hook, None)

    def _visit(self, path: str, value: Any, name: str | None) -> None:
        """`name` is one that code must use to get inside an object here, if there is one."""
        facts = self.facts
        if len(facts) > _MOST_FACTS:
            raise OnnxTrainError(f"it holds too much to compare from call to call, as in {path}")
        if isinstance(value, _SIMPLE):
            facts[path] = type(value), value
        elif id(value) in self._seen:
            facts[path] = self._seen[id(value)][0]
        elif isinstance(value, torch.Tensor | np.ndarray):
            facts[path] = self._numbers(value)
        elif isinstance(value, (dict, *_COLLECTIONS)):
            self._collection(path, value, name)
        elif is_an_engines(value) or isinstance(value, logging.Logger):
            pass
        elif name is not None and name not in self._named:
            facts[path] = type(value)
            self._waiting.append((path, value, name))
        else:
            self._seen[id(value)] = path, value
            self._object(path, value)

    def _collection(self, path: str, value: Any, name: str | None) -> None:
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = path, value
            self._keep(value)
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        self.facts[path] = type(value), [k if isinstance(k, _SIMPLE) else id(k) for k, _ in items]
        if all(isinstance(item, _SIMPLE) for _, item in items):
            self.facts[path] = self.facts[path], [item for _, item in items]
            return
        for index, (key, item) in enumerate(items):
            self._visit(f"{path}[{key if isinstance(key, _SIMPLE) else index!r}]", item, name)

    def _numbers(self, value: Any) -> object:
        if isinstance(value, np.ndarray):
            step = 1 + value.nbytes // _MOST_BYTES
            if self._undoable and step == 1 and value.flags.writeable:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
            return value.shape, value.dtype, zlib.crc32(value.flat[::step].tobytes())
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta
        is_small = is_plain and value.layout == torch.strided and value.nbytes <= _MOST_BYTES
        if self._undoable and is_small:
            self._undo.append(functools.partial(put_back, value, value.detach().clone()))
        if not (self._by_contents and is_small):
            return _Itself(value), version_of(value), value.requires_grad
        # Writes through `.data` or NumPy leave the version as it is.
        stored = value.detach().cpu().flatten().contiguous().view(torch.uint8)
        return (
            value.shape,
            value.dtype,
            value.requires_grad,
            zlib.crc32(np.from_dlpack(stored).data),
        )

    def _object(self, path: str, value: Any) -> None:
        inner: Mapping[str, Any] = {}
        self.facts[path] = type(value)
        if isinstance(value, types.FunctionType):
            self._function(path, value)
        elif isinstance(value, types.MethodType):
            inner = {"__func__": value.__func__, "__self__": value.__self__}
        elif isinstance(value, functools.partial):
            inner = {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif isinstance(value, property | staticmethod | classmethod):
            inner = {"__func__": value.fget if isinstance(value, property) else value.__func__}
        elif isinstance(value, type):
            self._class(path, value)
        elif isinstance(value, types.ModuleType):
            if is_users_module(value.__name__):
                self._wait_for_names(path, vars(value))
        elif isinstance(value, Module):
            self._module(f"{path}.", value, is_root=False)
        elif (draws := self._generator(value)) is not None:
            self.facts[path] = draws
        elif isinstance(value, Iterator):
            raise OnnxTrainError(f"{path} is an iterator, whose next item a graph cannot know")
        else:
            self._fields(path, value)
        for name, each in inner.items():
            self._visit(f"{path}.{name}", each, None)

    def _fields(self, path: str, value: Any) -> None:
        self._class(f"{path}.__class__", kind := type(value))
        slots = [name for each in kind.__mro__ for name in vars(each).get("__slots__", ())]
        fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        if self._undoable:
            self._undo += [functools.partial(_set_back, value, *each) for each in fields.items()]
        if isinstance(own := getattr(value, "__dict__", None), dict):
            fields |= own
            if kind.__module__.startswith("transformers."):  # A first call fills in its config.
                fields = {
                    name: each for name, each in own.items() if name not in _CHANGED_BY_SAVING
                }
                self._may_be_filled_in.update(f"{path}.{name}" for name in fields)
            else:
                self._keep(own)
        if not fields:
            self.facts[path] = _Itself(value)
        for name, each in fields.items():
            self._visit(f"{path}.{name}", each, name)

    def _function(self, path: str, function: types.FunctionType) -> None:
        self.facts[path] = _Itself(function)
        self._visit(f"{path}.__wrapped__", getattr(function, "__wrapped__", None), None)
        if not is_users_code(code := function.__code__):
            return
        names = names_in(code)
        self._named |= names.attributes
        self._visit(f"{path}.__defaults__", (function.__defaults__, function.__kwdefaults__), None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held = cell.cell_contents
                if self._undoable:
                    self._undo.append(functools.partial(_set_back, cell, "cell_contents", held))
                self._visit(f"{name} (seen from {path})", held, None)
        for name in sorted(names.globals & function.__globals__.keys()):
            held = function.__globals__[name]
            if self._undoable:
                self._undo.append(functools.partial(function.__globals__.update, {name: held}))
            self._visit(f"{name} (seen from {path})", held, None)

    def _class(self, path: str, kind: type) -> bool:
        """Returns whether it, or a class that it derives from, is the user's."""
        self.facts[path] = next(each for each in kind.__mro__ if not is_an_engines(each))
        own = [each for each in kind.__mro__ if is_users_module(each.__module__)]
        for each in own:
            if (key := -id(each)) not in self._seen:
                self._seen[key] = path, each
                self._wait_for_names(each.__name__, vars(each), each)
        return bool(own)

    def _wait_for_names(self, path: str, members: Mapping[str, Any], owner: Any = None) -> None:
        for name, value in members.items():
            if name in _CALLED_UNNAMED or not name.startswith(("__", "_abc_")):
                self._waiting.append((f"{path}.{name}", value, name))
                if self._undoable and owner and isinstance(value, _SIMPLE):
                    self._undo.append(functools.partial(_set_back, owner, name, value))

    def _generator(self, value: Any) -> object:
        """Where a source of random numbers stands, if that is what this is."""
        value = value.bit_generator if isinstance(value, np.random.Generator) else value
        state: Any
        if isinstance(value, np.random.BitGenerator):
            state, put = value.state, functools.partial(setattr, value, "state")
        elif isinstance(value, random.Random):
            state, put = value.getstate(), functools.partial(value.setstate)
        elif isinstance(value, np.random.RandomState):
            state, put = value.get_state(), functools.partial(value.set_state)
        elif isinstance(value, torch.Generator):
            raise OnnxTrainError("it draws from a torch.Generator of its own")
        else:
            return None
        self._undo.append(functools.partial(put, state))
        return zlib.crc32(json.dumps(state, default=np.ndarray.tolist).encode())

    def _keep(self, collection: Any) -> None:
        if self._undoable:
            items = list(collection.items() if isinstance(collection, dict) else collection)
            self._undo.append(functools.partial(_refill, collection, items))


def put_back(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    """Through `.data`, so that a backward pass that has saved the tensor sees no write."""
    if tensor.shape != contents.shape or not torch.equal(tensor, contents):
        tensor.data = tensor.data.copy_(contents) if tensor.shape == contents.shape else contents


def _set_back(owner: object, name: str, value: object) -> None:
    if getattr(owner, name, None) is not value:
        setattr(owner, name, value)


def _refill(collection: Any, items: list[Any]) -> None:
    is_dict = isinstance(collection, dict)
    now = list(collection.items() if is_dict else collection)
    ids = [[[*map(id, item)] if is_dict else id(item) for item in each] for each in (now, items)]
    if ids[0] != ids[1]:
        collection.clear()
        add = collection.update if isinstance(collection, dict | set) else collection.extend
        add(dict(items) if is_dict else items)


def _has_librarys_hook(module: Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return any(type(hook).__module__.startswith("torch.nn.utils") for hook in hooks)


def _attributes(module: Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        if name not in _NOT_READ and not name.startswith(_ENGINES_COUNTS):
            yield name, value


def _own_tensors(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(recurse=False)
    yield from module.named_buffers(recurse=False)
