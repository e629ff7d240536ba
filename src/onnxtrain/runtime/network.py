"""A model's parameters and its program for each mode: what a `Module` and a task both train."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import flat_zeros
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array, ModelLike, name_of, set_contents, tensor_of
from onnxtrain.runtime.checks import checked_inputs, differentiable, look_up
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.runtime.saved import Saved
from onnxtrain.transforms import modes, objectives
from onnxtrain.transforms.kernel_fusion import fuse_for_kernels
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.precision import HALF
from onnxtrain.transforms.prepare import prepare
from onnxtrain.transforms.tuning import Tuning
from onnxtrain.transforms.weights import expose_weights


@dataclass(frozen=True)
class Mode:
    model: ir.Model
    """Prepared, with the parameters and the buffers as inputs."""
    program: Program
    dropouts: int
    updates: dict[str, ir.Value]
    """The output that holds each running statistic's next value."""


class Network:
    """Takes over `model`, which should be a private copy. The options are `Module`'s.

    `rewrite` may edit each mode's prepared graph, given the parameters and buffers. The parameters
    can only be read, and have no gradients, until `hold`.
    """

    def __init__(
        self,
        model: ir.Model,
        trainable: Sequence[str] | None,
        lora: LoRA | None,
        loss: objectives.Loss | ModelLike | None = None,
        input_gradients: Sequence[str] = (),
        seed: int = 0,
        rewrite: Callable[[ir.Model, Mapping[str, Array]], None] | None = None,
        compute: Compute | None = None,
    ) -> None:
        self.compute = compute or Compute()
        expose_weights(model)
        statistics = modes.for_inference(model.graph)
        self.tuning = Tuning(model, trainable, lora)
        if trained := [name for name in statistics if name in self.tuning.weights]:
            raise OnnxTrainError(
                f"{listing(trained)}: a running statistic follows the data, and takes no "
                "gradient. Leave it out of what you train."
            )
        self.parameters = self.tuning.initial_parameters(seed)
        self.gradients: dict[str, Array] = {}
        self.buffers = {
            name: np.array(array, np.float32 if tensor_of(value).dtype in HALF else None)
            for name, array in statistics.items()
            if (value := model.graph.initializers.get(name)) is not None
        }
        self._loss, self._upstream, self._seed = loss, input_gradients, seed
        self._rewrite = rewrite
        self._has_modes = modes.has_modes(model.graph)
        self._modes: dict[bool, Mode] = {}
        self.mode(training=True)
        self.reseed(0)

    def hold(self, names: Collection[str] | None = None) -> None:
        """Make these parameters, or all, ready to train, and let go of the others."""
        self.tuning.hold(self.parameters, names)
        self.gradients.update(flat_zeros(self.parameters))

    def reseed(self, *draw: int) -> None:
        """Make the next dropout masks depend on the seed and these numbers alone."""
        self._random = np.random.PCG64([self._seed, *draw])

    def feeds(self, inputs: Mapping[str, Any], training: bool) -> dict[str, Array]:
        """All that the mode's program reads, but for the parameters."""
        mode, feeds = self.mode(training), checked_inputs(inputs, self.inputs)
        if mode.dropouts:
            feeds[modes.SEEDS] = self._random.random_raw(mode.dropouts).astype(np.int32)
        # Copies, so that this pass's backward is not touched by a later pass's update.
        return feeds | {name: array.copy() for name, array in self.buffers.items()}

    def take_statistics(self, outputs: dict[str, Array], training: bool) -> None:
        """Move the running statistics from the program's outputs to the buffers."""
        for name, output in self.mode(training).updates.items():
            self.buffers[name][...] = outputs.pop(name_of(output))

    def forward(self, inputs: Mapping[str, Any], training: bool) -> tuple[dict[str, Array], Saved]:
        saved = Saved(self.program(training), self.feeds(inputs, training), self.parameters)
        outputs = saved.take_outputs()
        self.take_statistics(outputs, training)
        return outputs, saved

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs in evaluation mode, keeping nothing."""
        feeds = self.feeds(inputs, training=False)
        return self.program(training=False).forward(feeds, self.parameters, Keep.NOTHING)[0]

    def program(self, training: bool) -> Program:
        return self.mode(training).program

    def owns(self, saved: Saved) -> bool:
        return any(mode.program is saved.program for mode in self._modes.values())

    def deployed(self, parameters: Mapping[str, Array]) -> ir.Model:
        """The trained model in evaluation mode, without the loss."""
        model = self.tuning.deployed(parameters)
        for name, array in self.buffers.items():
            value = model.graph.initializers[name]
            set_contents(value, ir.Tensor(array.astype(tensor_of(value).dtype.numpy()), name=name))
        return model

    def mode(self, training: bool) -> Mode:
        training = training and self._has_modes
        if training not in self._modes:
            self._modes[training] = self._compile(training)
        return self._modes[training]

    def _compile(self, training: bool) -> Mode:
        model = prepare(
            self.tuning.training_model(self.parameters), {*self.parameters, *self.buffers}
        )
        graph = model.graph
        if self._rewrite is not None:
            self._rewrite(model, self.parameters | self.buffers)
        if self._loss is not None:
            objectives.attach(model, self._loss)
        state = {*self.parameters, *self.buffers}
        self.inputs = [value for value in graph.inputs if value.name not in state]
        self.output_names = [name_of(value) for value in graph.outputs]
        dropouts, updates = modes.for_training(model, set(self.buffers)) if training else (0, {})
        wrt = [
            *look_up(self.parameters, graph.inputs, "weight"),
            *differentiable(self._upstream, self.inputs, "input"),
        ]
        if self.compute.fuses:
            fuse_for_kernels(model, wrt)
        fed = [value for value in graph.inputs if value.name not in self.parameters]
        program = Program(model, fed, [*graph.outputs, *updates.values()], wrt, self.compute)
        program.require_gradients(wrt)
        return Mode(model, program, dropouts, updates)
