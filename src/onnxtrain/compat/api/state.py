"""What a checkpoint holds, for a module and its optimizer to share."""

import dataclasses
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.arrays import flat_zeros
from onnxtrain.compat import odtc
from onnxtrain.errors import OnnxTrainError, suggestion
from onnxtrain.files import StrPath
from onnxtrain.graph.storage import Array


class Store:
    """The arrays behind a `CheckpointState`. Modules and optimizers change them in place."""

    def __init__(self, contents: odtc.Contents, path: Path) -> None:
        self.contents, self.path = contents, path
        self.gradients: dict[str, Array] = {}
        self.revision = 0
        """Counts the changes to parameters that a module takes for constants."""
        self.unfilled = set(self.arrays) if contents.is_nominal else set()
        self.flatten()

    @property
    def arrays(self) -> dict[str, Array]:
        return self.contents.trainable | self.contents.frozen

    def flatten(self) -> None:
        trainable = self.contents.trainable
        for name, place in flat_zeros(trainable).items():
            place[...] = trainable[name]
            trainable[name] = place

    def assign(self, name: str, value: Any) -> None:
        array, given = self.arrays[name], np.asarray(value)
        if given.shape != array.shape or not np.can_cast(given.dtype, array.dtype, "same_kind"):
            raise OnnxTrainError(
                f'The parameter "{name}" holds {array.dtype} of shape {array.shape}, not '
                f"{given.dtype} of shape {given.shape}."
            )
        if not is_variable(array):
            self.revision += not np.array_equal(array, given)
        array[...] = given
        self.unfilled.discard(name)

    def require_filled(self) -> None:
        if self.unfilled:
            raise OnnxTrainError(
                f"{self.path} is a nominal checkpoint, which has no values. Set them first, as "
                "with Module.copy_buffer_to_parameters(buffer, trainable_only=False)."
            )


def is_variable(array: Array) -> bool:
    """Quantized weights, sizes and half-precision weights are constants of the graph instead."""
    return array.dtype in (np.float32, np.float64)


class Parameter:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name

    @property
    def data(self) -> Array:
        """The array itself, which later steps change."""
        return self._store.arrays[self.name]

    @data.setter
    def data(self, value: Array) -> None:
        self._store.assign(self.name, value)

    @property
    def grad(self) -> Array | None:
        return self._store.gradients.get(self.name)

    @property
    def requires_grad(self) -> bool:
        return self.name in self._store.contents.trainable

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class _Parameters:
    def __init__(self, store: Store) -> None:
        self._store, self._names = store, dict.fromkeys(sorted(store.arrays))

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise KeyError(f'There is no parameter "{name}". {suggestion(name, self._names)}')
        return Parameter(self._store, name)

    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, self[name]) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(list(self._names))


class _Properties:
    def __init__(self, values: dict[str, odtc.Property]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> odtc.Property:
        if name not in self:
            raise KeyError(f'There is no property "{name}". {suggestion(name, self._values)}')
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic) and not value.ndim:
            value = value.item()
        if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**63:
            self._values[name] = int(value)
        elif isinstance(value, float | str):
            # As the file will hold it.
            self._values[name] = value if isinstance(value, str) else float(np.float32(value))
        else:
            raise OnnxTrainError(
                f'The property "{name}" must be a str, a float or a 64-bit int, not {value!r}.'
            )

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[tuple[str, odtc.Property]]:
        return iter(sorted(self._values.items()))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class CheckpointState:
    """Made by `load_checkpoint`. Iterating `parameters` or `properties` gives names with values."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.parameters = _Parameters(store)
        self.properties = _Properties(store.contents.properties)

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: StrPath) -> "CheckpointState":
        return cls(Store(odtc.read(Path(checkpoint_uri)), Path(checkpoint_uri)))

    @classmethod
    def save_checkpoint(
        cls,
        state: "CheckpointState",
        checkpoint_uri: StrPath,
        include_optimizer_state: bool = False,
    ) -> None:
        store = store_of(state)
        store.require_filled()
        optimizer = store.contents.optimizer if include_optimizer_state else None
        contents = dataclasses.replace(store.contents, optimizer=optimizer, is_nominal=False)
        odtc.write(Path(checkpoint_uri), contents)


def store_of(state: CheckpointState) -> Store:
    if not isinstance(state, CheckpointState):
        raise OnnxTrainError(f"Pass what CheckpointState.load_checkpoint gave, not {type(state)}.")
    return state._store
