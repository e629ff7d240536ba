"""A model with trainable weights, and separate forward and backward passes."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.choices import Precision
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph import storage
from onnxtrain.graph.stage_record import record_of
from onnxtrain.graph.storage import Array, ModelLike, name_of
from onnxtrain.lora.adapters import LoRA
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.losses.objectives import Loss, with_loss
from onnxtrain.passes import merged_decoder
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime.checks import Names, as_names
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.invalid_models import explained_if_invalid
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.saved import Saved


@explained
class Module:
    """An ONNX model that can be trained. The model that it is made from is never modified.

    Args:
        trainable: Names or patterns of the weights to train, `"all"` or `"last:N"`. A quantized
            weight that is named becomes a float one, with a warning. The default is every float
            weight, or none if `lora` is given.
        lora: Adapters to add and train.
        loss: A loss such as `CrossEntropy()`, or a model that computes one from inputs named
            after this model's outputs. It becomes the output `"loss"`.
        input_gradients: The inputs whose gradients `backward` returns. The default is none, but
            for the activations that enter a stage.
        seed: Seeds the adapters' initial values, and dropout.
        device: `"cpu"`, `"cuda"`, `"cuda:1"`, `"webgpu"` or another provider. Several, in a list,
            take equal parts of the model in order.
        precision: `"int8"` for integer matmuls on the CPU, or `"fp16"` or `"bf16"` for mixed
            precision. Arrays and parameters stay float32.

    Attributes:
        parameters: The trainable arrays by name. A change shows in the next `forward`.
            On a GPU, reading these or the gradients makes them travel for each later pass.
        gradients: What `backward` has added up for each parameter.
        buffers: Running statistics, which `forward` updates in training mode.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        trainable: Names | None = None,
        lora: LoRA | None = None,
        loss: Loss | ModelLike | None = None,
        input_gradients: Names | None = None,
        seed: int = 0,
        device: Names = "cpu",
        precision: Precision = "fp32",
    ) -> None:
        compute = Compute.named(device if isinstance(device, str) else list(device), precision)
        patterns = None if trainable is None else as_names(trainable)
        source = storage.load(model)
        stage = record_of(source)
        entering = stage.activations if stage else []
        self._upstream = entering if input_gradients is None else as_names(input_gradients)
        finish = prepare if loss is None else functools.partial(with_loss, loss)

        def build(lifted: ir.Model, state: Mapping[str, Array]) -> ir.Model:
            return finish(merged_decoder.restored(lifted), state)

        with explained_if_invalid(model):
            merged_decoder.lift(source.graph)
            if lora or patterns != []:
                merged_decoder.require_shared_weights(source.graph, source.meta.get("origin"))
            self._network = Network(source, patterns, lora, build, self._upstream, seed, compute)
        self._network.hold()
        self._network.stay_on_devices()
        notices = self._network.tuning.notice(), *self._network.program(training=True).notices
        for notice in filter(None, notices):
            warnings.warn(notice, stacklevel=3)
        self.input_names = [name_of(value) for value in self._network.inputs]
        self.output_names = list(self._network.mode(training=True).output_names)
        self.training = True

    @property
    def parameters(self) -> dict[str, Array]:
        return self._network.weights.shared()

    @property
    def gradients(self) -> dict[str, Array]:
        return self._network.sums.shared()

    @property
    def buffers(self) -> dict[str, Array]:
        return self._network.buffers

    @property
    def loss_scale(self) -> float:
        """What fp16 multiplies gradients by inside `backward`. An optimizer's step adjusts it."""
        scale = self._network.compute.scale
        return scale.value if scale else 1.0

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        if (scale := self._network.compute.scale) is None or not 0 < value < math.inf:
            raise OnnxTrainError('A loss scale is a positive number, and needs precision="fp16".')
        scale.value = float(value)

    def forward(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], Saved]:
        """The outputs, and the saved values for one call of `backward`."""
        return self._network.forward(inputs, self.training)

    def backward(
        self, saved: Saved, output_gradients: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """Add to `gradients`, and return the gradients of the `input_gradients` inputs.

        Outputs left out of `output_gradients` get no gradient, and cost nothing. The default is
        a gradient of 1 for the output `"loss"`.
        """
        if not isinstance(saved, Saved) or not self._network.owns(saved):
            raise OnnxTrainError("Pass the saved values that this module's forward returned.")
        if output_gradients is None:
            if LOSS not in self.output_names:
                raise OnnxTrainError("Pass the outputs' gradients, or give the module a `loss`.")
            output_gradients = {LOSS: saved.zeros(LOSS) + 1}
        self._network.require_unchanged()
        found = saved.backward(output_gradients, self._network.weights, self._network.sums)
        return saved.gradients_of(self._upstream, found)

    def zero_grad(self) -> None:
        self._network.sums.clear()
        self._network.settle(keep=True)

    def train(self, mode: bool = True) -> Self:
        """In training mode dropout is on, and batch normalisation uses each batch's statistics."""
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def export(self, path: StrPath) -> None:
        """Write the trained model for inference, with LoRA as unmerged branches and no loss."""
        deployed = self._network.deployed(self._network.parameters)
        storage.save(merged_decoder.restored(deployed), path)


def network_of(module: Module) -> Network:
    """For the rest of this package. Users see only the module."""
    return module._network
