"""Weights, gradients or optimizer state, which stay on their devices until the host asks."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnxtrain.arrays import clear, flat_zeros, in_chunks
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.device_math import Formula, mapped, scaled, scaled_sum
from onnxtrain.runtime.devices import Device, Resident, on_host, upload


class Store(Mapping[str, Any]):
    """Gives each array as sessions should be fed it. `homes` names those that have a device.

    There is one truth at a time. `on_host` moves it to the arrays, until the store is next read.
    """

    def __init__(self, arrays: dict[str, Array], homes: Mapping[str, Device] | None = None) -> None:
        self.arrays, self.homes = arrays, dict(homes or {})
        """An array that has a home may be out of date."""
        self._there: dict[str, Resident] = {}
        self._zeros: set[str] = set()
        """These are zero, whatever their arrays hold, and take no room on the device."""
        self._is_shared = False

    def __getitem__(self, name: str) -> Any:
        if name not in self._there and self._stays(name):
            self._settle([name])
            self._there[name] = upload(self.arrays[name], self.homes[name])
        return self._there.get(name) or self.arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def on_host(self) -> dict[str, Array]:
        """The arrays, to be read or written before the next pass."""
        self._settle([*self._there, *self._zeros])
        return self.arrays

    def shared(self) -> dict[str, Array]:
        """The arrays, for a caller who may keep them. From now on they travel for each use."""
        self._is_shared = True
        return self.on_host()

    def zeros_like(self) -> "Store":
        zeros = Store(flat_zeros(self.arrays), self.homes)
        zeros._zeros.update(self.homes)
        return zeros

    def discard(self) -> None:
        for each in (self.arrays, self._there, self._zeros, self.homes):
            each.clear()

    def at_home(self, names: Iterable[str] | None = None) -> dict[Device, list[str]]:
        """Those of the names that are worked on by a device."""
        found = defaultdict(list)
        for name in self.homes if names is None else filter(self.homes.__contains__, names):
            found[self.homes[name]].append(name)
        return found

    def elsewhere(self) -> dict[str, Array]:
        """The arrays that are worked on by the host."""
        return {name: array for name, array in self.arrays.items() if name not in self.homes}

    def put(self, name: str, value: Any) -> None:
        self._zeros.discard(name)
        if isinstance(value, Resident) and self._stays(name):
            self._there[name] = value
        else:
            self._there.pop(name, None)
            self.arrays[name][...] = on_host(value)

    def clear(self) -> None:
        """Make all zero."""
        self._there.clear()
        self._zeros = set(filter(self._stays, self.arrays))
        clear(array for name, array in self.arrays.items() if name not in self._zeros)

    def add(self, partials: Mapping[str, Any], factor: float) -> None:
        """Add `factor` times each to the array of its name."""
        sums = [(self.arrays[n], on_host(p)) for n, p in partials.items() if not self._stays(n)]
        in_chunks(operator.iadd if factor == 1 else lambda a, b: a.__iadd__(factor * b), sums)
        for device, names in self.at_home(filter(self._stays, partials)).items():
            first = [name for name in names if name in self._zeros]
            later = [name for name in names if name not in first]
            totals = mapped(scaled_sum, device, ([self[n], partials[n]] for n in later), factor)
            starts: Iterable[list[Any]] = ([partials[name]] for name in first)
            starts = starts if factor == 1 else mapped(scaled, device, starts, factor)
            for name, (value,) in [
                *zip(first, starts, strict=True),
                *zip(later, totals, strict=True),
            ]:
                self.put(name, value)

    def scale(self, factor: float) -> None:
        in_chunks(lambda chunk: chunk.__imul__(factor), zip(self.elsewhere().values()))
        rewrite(scaled, [self], [], self.homes, factor)

    def _stays(self, name: str) -> bool:
        return name in self.homes and not self._is_shared

    def _settle(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._there:
                self.arrays[name][...] = on_host(self._there.pop(name))
            elif name in self._zeros:
                self.arrays[name].fill(0)
                self._zeros.remove(name)


def rewrite(
    formula: Formula,
    written: Sequence[Store],
    read: Sequence[Store],
    names: Iterable[str],
    *shared: Any,
) -> None:
    """Give new values in the `written` stores to those of the names that have a device."""
    for device, own in written[0].at_home(names).items():
        groups = ([store[name] for store in (*written, *read)] for name in own)
        for name, results in zip(own, mapped(formula, device, groups, *shared), strict=True):
            for store, result in zip(written, results, strict=True):
                store.put(name, result)
