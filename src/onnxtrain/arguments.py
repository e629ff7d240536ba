"""Naming the argument of a wrong type, when a call of the public interface fails.

Types are looked at only after a failure. So a call costs nothing more, and one that works with an
unusual type, such as a NumPy integer, goes on working.
"""

import dataclasses
import functools
import inspect
import re
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from onnxtrain.errors import OnnxTrainError

Public = TypeVar("Public", bound=Callable[..., Any])


def explained(public: Public) -> Public:
    """Decorates a function, or a class's constructor and public methods."""
    if inspect.isclass(public):
        for name, method in list(vars(public).items()):
            if inspect.isfunction(method) and (name == "__init__" or name[0] != "_"):
                setattr(public, name, explained(method))
        return public

    @functools.wraps(public)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return public(*arguments, **keywords)
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            try:
                given = inspect.signature(public).bind(*arguments, **keywords).arguments
            except TypeError:
                raise error from None  # Python's own message names what is missing or unknown.
            if mistake := _mistake_in(given, public):
                raise OnnxTrainError(mistake) from error
            raise

    return typing.cast(Public, call)


def _mistake_in(given: Mapping[str, Any], owner: Any) -> str | None:
    hints = typing.get_type_hints(owner)
    for name in [name for name in given if name in hints]:
        if not _fits(value := given[name], hints[name]):
            wanted = re.sub(r"[\w.]*\.(?=\w)", "", inspect.formatannotation(hints[name]))
            place = owner.__qualname__.removesuffix(".__init__").rpartition(">.")[2]
            return f"`{name}` of {place} is {reprlib.repr(value)}. It takes {wanted}."
        # Options such as a loss's are first read by the call that they are passed to.
        is_options = dataclasses.is_dataclass(value) and not inspect.isclass(value)
        if is_options and (inner := _mistake_in(vars(value), type(value))):
            return inner
    return None


def _fits(value: Any, hint: Any) -> bool:
    """typeguard looks neither into an `Iterable` nor at a protocol's properties."""
    import typeguard

    if typing.Protocol in getattr(hint, "__mro__", ()):
        return isinstance(value, hint)
    if isinstance(value, np.ndarray | np.generic) and not value.ndim:
        value = value.item()
    elif isinstance(value, list | tuple | np.ndarray):
        for member in (hint, *typing.get_args(hint)):
            if typing.get_origin(member) is Iterable:
                value, hint = list(value), list[*typing.get_args(member)]  # type: ignore[misc]
    try:
        every = typeguard.CollectionCheckStrategy.ALL_ITEMS
        typeguard.check_type(value, hint, collection_check_strategy=every)
    except typeguard.TypeCheckError:
        return False
    return True
