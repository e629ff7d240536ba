"""What is trained in a model, and the graphs for training it and for shipping the result."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import flat_zeros
from onnxtrain.errors import listing
from onnxtrain.graph import editing, mapping
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.transforms import lora as adapting
from onnxtrain.transforms.integers import layer_weights
from onnxtrain.transforms.linears import linears_of
from onnxtrain.transforms.precision import HALF, widen
from onnxtrain.transforms.unpack import unpack
from onnxtrain.transforms.weights import choose, expose_weights


class Tuning:
    """Takes over `model`, which should be a private copy.

    `trainable` holds patterns for `choose`. None stands for every float weight, or for no weight
    when there is LoRA.
    """

    def __init__(
        self, model: ir.Model, trainable: Sequence[str] | None, lora: adapting.LoRA | None
    ) -> None:
        self._base = model
        graph = model.graph
        expose_weights(model)
        weights = layer_weights(graph)
        if trainable is None:
            chosen = [] if lora else [weight for weight in weights if not weight.packed]
        else:
            chosen = choose(graph, weights, trainable)
        self.unpacked = [weight.name for weight in chosen if weight.packed]
        values = [unpack(graph, weight) if weight.packed else weight.value for weight in chosen]
        editing.prune(graph)
        self.weights = {name_of(v): w.name for v, w in zip(values, chosen, strict=True)}
        """The readable name of each trained weight, by its name in the graph."""
        self.adapters = adapting.choose_adapters(graph, lora) if lora else {}
        fused = [w.name for w in weights if w.packed and w.users[0].op_type == "QAttention"]
        self._passed_over = fused if lora else []

    def notice(self) -> str | None:
        """What the user would not expect of this choice of weights."""
        notices = []
        if self.unpacked:
            notices.append(
                f"Training turns {len(self.unpacked)} packed weights into float ones, which stay "
                f"float in the exported model: {listing(self.unpacked, 3)}."
            )
        if self._passed_over:
            notices.append(
                f"QAttention takes no LoRA, so these get none: {listing(self._passed_over, 3)}."
            )
        return " ".join(notices) or None

    def initial_parameters(self, seed: int) -> dict[str, Array]:
        """In one flat buffer, so that an optimizer can sweep them all."""
        stored = {n: tensor_of(self._base.graph.initializers[n]) for n in self.weights}
        initial = {name: tensor.numpy() for name, tensor in stored.items()}
        for adapter in self.adapters.values():
            initial |= adapter.initial(seed)
        halves = [name for name, tensor in stored.items() if tensor.dtype in HALF]
        wide = {name: np.broadcast_to(np.float32(0), initial[name].shape) for name in halves}
        parameters = flat_zeros(initial | wide)
        for name, parameter in parameters.items():
            parameter[...] = initial[name]
            if name in stored:
                mapping.release()
                if name not in halves:  # The model need not hold a second copy.
                    self._base.graph.initializers[name].const_value = ir.Tensor(
                        parameter, name=name
                    )
        return parameters

    def training_model(self, parameters: Mapping[str, Array]) -> ir.Model:
        """The model in float32, with an initializer for each parameter."""
        model = self._base.clone()
        model.meta["origin"] = self._base.meta.get("origin")
        widen(model, self.weights)
        adapting.attach_trainable(model.graph, self.adapters, parameters)
        return model

    def with_weights(self, parameters: Mapping[str, Array]) -> ir.Model:
        """The model as it was shipped, with the trained weights and no adapters."""
        model = self._base.clone()
        for name in self.weights:
            value = model.graph.initializers[name]
            stored = tensor_of(value).dtype.numpy()
            value.const_value = ir.Tensor(np.asarray(parameters[name], stored), name=name)
        return model

    def adapter_matrices(self, parameters: Mapping[str, Array]) -> dict[str, Array]:
        """Each adapter's matrices as a deployed graph reads them, in its layer's precision."""
        matrices = {}
        for linear in linears_of(self._base.graph):
            for part in linear.parts:
                if part.name in self.adapters:
                    for name, matrix in self.adapters[part.name].deployed(parameters).items():
                        matrices[name] = matrix.astype(linear.precision.numpy(), copy=False)
        return matrices

    def deployed(self, parameters: Mapping[str, Array]) -> ir.Model:
        """The trained model, with LoRA as unmerged branches."""
        model = self.with_weights(parameters)
        adapting.attach_deployed(model.graph, self.adapters, self.adapter_matrices(parameters))
        return model
