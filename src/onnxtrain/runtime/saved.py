"""What callers hold between a forward pass and its backward pass."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.checks import checked_gradients
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.runtime.store import Store


class Saved:
    """Runs a program's forward pass, and holds what its backward pass needs."""

    def __init__(
        self, program: Program, inputs: dict[str, Array], parameters: Mapping[str, Array]
    ) -> None:
        self.program = program
        outputs, self._tape = program.forward(inputs, parameters, Keep.ACTIVATIONS)
        kept = {id(array) for stage in self._tape.stages for array in stage.values()}
        # The caller may write to an output, which must not change what was saved.
        self._outputs = {n: a.copy() if id(a) in kept else a for n, a in outputs.items()}
        self._blanks = {n: _blank(a) for n, a in [*inputs.items(), *outputs.items()]}

    def take_outputs(self) -> dict[str, Array]:
        outputs, self._outputs = self._outputs, {}
        return outputs

    def backward(
        self,
        output_gradients: Mapping[str, Any],
        parameters: Mapping[str, Array],
        into: Store | dict[str, Array],
        *,
        again: bool = False,
    ) -> dict[str, Array]:
        """With `again`, the saved values survive for another call."""
        if not self._tape.stages:
            raise OnnxTrainError("These saved values have been used. Call forward again.")
        outputs = {name: self._blanks[name] for name in self.program.output_names}
        gradients = checked_gradients(output_gradients, outputs)
        return self.program.backward(self._tape, gradients, parameters, into, again=again)

    def gradients_of(self, names: Iterable[str], found: Mapping[str, Array]) -> dict[str, Array]:
        """An input that none of the given gradients reached gets zeros."""
        return {name: found[name] if name in found else self.zeros(name) for name in names}

    def zeros(self, name: str) -> Array:
        return np.zeros_like(self._blanks[name])


def _blank(array: Any) -> Array:
    """The array's shape and type, in no memory."""
    if not isinstance(array, np.ndarray):
        return np.zeros((), object)
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)
