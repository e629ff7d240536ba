"""A model's parameters and its program for each mode: what a `Module` and a task both train."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array, set_contents, tensor_of
from onnxtrain.lora.adapters import LoRA
from onnxtrain.lora.tuning import Tuning
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.passes.widening import HALF
from onnxtrain.runtime.checks import checked_inputs, differentiable, look_up, require_matching_truth
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.mode import Mode
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.saved import Saved
from onnxtrain.runtime.store import Store
from onnxtrain.weights.selection import expose_weights

Build = Callable[[ir.Model, Mapping[str, Array]], ir.Model]
"""Prepares a model, given its parameters and buffers, and perhaps adds a loss."""


class Network:
    """Takes over `model`, which should be a private copy. The options are `Module`'s.

    The parameters can only be read, and have no gradients, until `hold`. With
    `fixed_statistics`, batch norms use their stored ones in training too.
    """

    def __init__(
        self,
        model: ir.Model,
        trainable: Sequence[str] | None,
        lora: LoRA | None,
        build: Build = prepare,
        input_gradients: Sequence[str] = (),
        seed: int = 0,
        compute: Compute | None = None,
        *,
        fixed_statistics: bool = False,
    ) -> None:
        self.compute = compute or Compute()
        expose_weights(model)
        stored = model.graph.initializers.values()
        self._files = {*filter(None, (mapping.file_of(value.const_value) for value in stored))}
        self._unsettled: dict[str, Array] | None = None
        statistics = modes.for_inference(model.graph)
        self.tuning = Tuning(model, trainable, lora)
        if trained := [name for name in statistics if name in self.tuning.weights]:
            raise OnnxTrainError(
                f"{listing(trained)}: a running statistic follows the data, and takes no "
                "gradient. Leave it out of what you train."
            )
        self.weights, self.sums = Store(self.tuning.initial_parameters(seed)), Store({})
        """The parameters and their gradients, wherever they lie."""
        self.buffers = {
            name: np.array(array, np.float32 if tensor_of(value).dtype in HALF else None)
            for name, array in statistics.items()
            if (value := model.graph.initializers.get(name)) is not None and not fixed_statistics
        }
        self._build, self._upstream, self._seed = build, input_gradients, seed
        self._has_modes = modes.has_modes(model.graph) or bool(self.tuning.dropout)
        self._modes: dict[bool, Mode] = {}
        self.inputs = self.mode(training=True).inputs
        self.reseed(0)

    @property
    def parameters(self) -> dict[str, Array]:
        """On the host, until the next pass."""
        return self.weights.on_host()

    @property
    def gradients(self) -> dict[str, Array]:
        return self.sums.on_host()

    def hold(self, names: Collection[str] | None = None) -> None:
        """Make these parameters, or all, ready to train, and let go of the others."""
        self.tuning.hold(self.parameters, names)
        self.sums = self.weights.zeros_like()

    def stay_on_devices(self) -> None:
        """From now on a parameter and its gradient live with the first stage that reads them."""
        arrays, stages = self.parameters, reversed(self.program(training=True).stages)
        devices = {name: stage.device for stage in stages for name in stage.parameter_names}
        self.weights.homes = {
            name: devices[name]
            for name, array in arrays.items()
            if name in devices and devices[name].is_gpu and array.size and array.dtype == np.float32
        }
        self.sums = self.weights.zeros_like()

    def move(self, compute: Compute) -> None:
        """Before the parameters stay on any device."""
        self.compute = compute
        for mode in self._modes.values():
            mode.program.move(compute)

    def reseed(self, *draw: int) -> None:
        """Make the next dropout masks depend on the seed and these numbers alone."""
        self._random = np.random.PCG64([self._seed, *draw])

    def feeds(self, inputs: Feeds, training: bool) -> Feeds:
        """All that the mode's program reads, but for the parameters."""
        self.require_unchanged()
        if training and self._unsettled is None:
            self._unsettled = {name: array.copy() for name, array in self.buffers.items()}
        return self.mode(training).feeds(inputs, self.buffers, self._random)

    def settle(self, *, keep: bool) -> None:
        """Keep what the last batches did to the running statistics, or undo it."""
        for name, before in (self._unsettled or {}).items() if not keep else ():
            self.buffers[name][...] = before
        self._unsettled = None

    def require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def forward(self, inputs: Mapping[str, Any], training: bool) -> tuple[dict[str, Array], Saved]:
        feeds = self.feeds(checked_inputs(inputs, self.inputs), training)
        saved = Saved(self.program(training), feeds, self.weights)
        outputs = saved.take_outputs()
        require_matching_truth(self.inputs, feeds, outputs)
        self.mode(training).take_statistics(outputs, self.buffers)
        return outputs, saved

    def program(self, training: bool) -> Program:
        return self.mode(training).program

    def owns(self, saved: Saved) -> bool:
        return any(mode.program is saved.program for mode in self._modes.values())

    def deployed(self, parameters: Mapping[str, Array], *, adapters: bool = True) -> ir.Model:
        """The trained model in evaluation mode, without the loss.

        `parameters` may hold the buffers too, as a checkpoint's do.
        """
        self.require_unchanged()
        model = (self.tuning.deployed if adapters else self.tuning.with_weights)(parameters)
        for name, own in self.buffers.items():
            value, array = model.graph.initializers[name], parameters.get(name, own)
            set_contents(value, ir.Tensor(array.astype(tensor_of(value).dtype.numpy()), name=name))
        return model

    def mode(self, training: bool) -> Mode:
        training = training and self._has_modes
        if training not in self._modes:
            self._modes[training] = self._compile(training)
        return self._modes[training]

    def _compile(self, training: bool) -> Mode:
        state = self.parameters | self.buffers
        model = self._build(self.tuning.training_model(self.parameters), state)
        look_up(self.parameters, model.graph.inputs, "weight")
        inputs = [value for value in model.graph.inputs if value.name not in state]
        differentiable(self._upstream, inputs, "input")
        wrt = {*self.parameters, *self._upstream}
        mode = Mode(model, self.parameters, self.buffers, wrt, self.compute, training=training)
        mode.program.require_gradients(mode.wrt)
        return mode
