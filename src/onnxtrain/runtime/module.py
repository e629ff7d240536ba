"""A model with trainable weights, and separate forward and backward passes."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph import storage
from onnxtrain.graph.storage import Array, ModelLike, name_of
from onnxtrain.runtime.checks import Names, as_names, checked_inputs, differentiable, look_up
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.saved import Saved
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.prepare import prepare
from onnxtrain.transforms.tuning import Tuning


class Module:
    """An ONNX model that can be trained. The model that it is made from is never modified.

    Args:
        trainable: Names or patterns of the weights to train, `"all"` or `"last:N"`. A packed
            weight that is named becomes a float one, with a warning. The default is every float
            weight, or none if `lora` is given.
        lora: Adapters to add and train.
        input_gradients: The inputs whose gradients `backward` returns.
        seed: Seeds the adapters' initial values.

    Attributes:
        parameters: The trainable arrays by name. A change shows in the next `forward`.
        gradients: What `backward` has added up for each parameter.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        trainable: Names | None = None,
        lora: LoRA | None = None,
        input_gradients: Names = (),
        seed: int = 0,
    ) -> None:
        patterns = None if trainable is None else as_names(trainable)
        self._tuning = Tuning(storage.load(model), patterns, lora)
        if notice := self._tuning.notice():
            warnings.warn(notice, stacklevel=2)
        self.parameters = self._tuning.initial_parameters(seed)
        self.gradients = {name: np.zeros_like(array) for name, array in self.parameters.items()}
        prepared = prepare(self._tuning.training_model(self.parameters), self.parameters)
        graph = prepared.graph
        self._inputs = [value for value in graph.inputs if value.name not in self.parameters]
        self._upstream = as_names(input_gradients)
        wrt = [
            *look_up(self.parameters, graph.inputs, "weight"),
            *differentiable(self._upstream, self._inputs, "input"),
        ]
        self._program = Program(prepared, self._inputs, graph.outputs, wrt)
        self._program.require_gradients(wrt)
        self.input_names = [name_of(value) for value in self._inputs]
        self.output_names = list(self._program.output_names)
        self.training = True

    def forward(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], Saved]:
        """The outputs, and the saved values for one call of `backward`."""
        saved = Saved(self._program, checked_inputs(inputs, self._inputs), self.parameters)
        return saved.take_outputs(), saved

    def backward(self, saved: Saved, output_gradients: Mapping[str, Any]) -> dict[str, Array]:
        """Add to `gradients`, and return the gradients of the `input_gradients` inputs.

        Outputs left out of `output_gradients` get no gradient, and cost nothing.
        """
        if not isinstance(saved, Saved) or saved.program is not self._program:
            raise OnnxTrainError("Pass the saved values that this module's forward returned.")
        found = saved.backward(output_gradients, self.parameters, self.gradients)
        return {
            name: found[name] if name in found else saved.zeros(name) for name in self._upstream
        }

    def zero_grad(self) -> None:
        for gradient in self.gradients.values():
            gradient.fill(0)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def export(self, path: StrPath) -> None:
        """Write the trained model for inference, with LoRA as unmerged branches."""
        storage.save(self._tuning.deployed(self.parameters), path)
