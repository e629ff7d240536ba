"""What is trained in a model, and the graphs for training it and for shipping the result."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import flat_zeros
from onnxtrain.errors import listing
from onnxtrain.graph import editing, mapping
from onnxtrain.graph.stage_record import record_of
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import reads
from onnxtrain.lora import adapters as adapting
from onnxtrain.lora.linears import linears_of, mixtures_of, routers_of
from onnxtrain.passes.widening import HALF, widen
from onnxtrain.quantization.dequantize import dequantize
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.weights.selection import choose, doubtful, expose_weights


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
        self.stage = stage = record_of(model)
        weights = layer_weights(graph)
        if trainable is None:
            chosen = [] if lora else [weight for weight in weights if not weight.is_quantized]
        else:
            chosen = choose(graph, weights, trainable, stage.weights if stage else None)
        self._stored_names = {name_of(weight.value) for weight in chosen}
        unnamed = (each for each in chosen if {*each.aliases}.isdisjoint(trainable or ()))
        self._doubtful = [weight.name for weight in doubtful(unnamed)]
        values = [
            dequantize(graph, weight) if weight.is_quantized else weight.value for weight in chosen
        ]
        editing.prune(graph)
        gone = (w for w in weights if w in chosen or not w.value.is_initializer())
        self.dequantized = [weight.name for weight in gone if weight.is_quantized]
        self.weights = {name_of(v): w.name for v, w in zip(values, chosen, strict=True)}
        """The readable name of each trained weight, by its name in the graph."""
        layers = stage.layers if stage else None
        self.adapters = adapting.choose_adapters(graph, lora, layers) if lora else {}
        self.dropout = lora.dropout if isinstance(lora, adapting.RunLoRA) else 0.0
        fused = [w.name for w in weights if w.is_quantized and w.users[0].op_type == "QAttention"]
        self._passed_over = fused if lora else []
        mixtures = mixtures_of(graph) if lora else []
        routers = routers_of(graph, linears_of(graph)) if mixtures else set()
        self._routers = routers - self.adapters.keys()
        self._fixed_mixtures = sum(reads(node)[2].name not in self.weights for node in mixtures)

    def notice(self) -> str | None:
        """What the user would not expect of this choice of weights."""
        notices = []
        if self.dequantized:
            notices.append(
                f"Training turns {len(self.dequantized)} quantized weights into float ones, which "
                f"stay float in the exported model: {listing(self.dequantized, 3)}."
            )
        if self._doubtful:
            notices.append(
                f"These are trained, and may be fixed tables: {listing(self._doubtful)}. "
                'To leave one out, train "all" and "!NAME". Naming it ends this notice.'
            )
        if self._passed_over:
            notices.append(
                f"QAttention takes no LoRA, so these get none: {listing(self._passed_over, 3)}."
            )
        if self._fixed_mixtures:
            routers = f", and {len(self._routers)} routers" if self._routers else ""
            notices.append(
                f"LoRA leaves out the experts of {self._fixed_mixtures} layers{routers}. "
                "These stay as they are."
            )
        if self.stage and (copies := [n for n in self.stage.copied if n in self._stored_names]):
            notices.append(
                f"Another stage has a copy of {listing(copies, 3)}. Add up the copies' gradients "
                "before each update, or they will drift apart."
            )
        return " ".join(notices) or None

    def initial_parameters(self, seed: int) -> dict[str, Array]:
        """For reading only: a stored weight is not copied until `hold`."""
        initial = {}
        for name in self.weights:
            tensor = tensor_of(self._base.graph.initializers[name])
            array = tensor.numpy()
            initial[name] = array.astype(np.float32) if tensor.dtype in HALF else array
        for adapter in self.adapters.values():
            initial |= adapter.initial(seed)
        return initial

    def hold(self, parameters: dict[str, Array], names: Collection[str] | None = None) -> None:
        """Move these parameters, or all, into one flat buffer, and let go of the others."""
        held = flat_zeros({n: a for n, a in parameters.items() if names is None or n in names})
        for name in list(parameters):
            initial = parameters.pop(name)
            if name in held:
                parameters[name] = held[name]
                held[name][...] = initial
            if name in self.weights:
                mapping.release()
                value = self._base.graph.initializers[name]
                stored = tensor_of(value)
                if name in held and stored.dtype not in HALF:  # No second copy is needed.
                    value.const_value = ir.Tensor(held[name], name=name)
                elif name not in held and not mapping.mapped_bytes(stored):
                    blank = np.broadcast_to(np.zeros((), stored.dtype.numpy()), initial.shape)
                    value.const_value = ir.Tensor(blank, name=name)

    def training_model(self, parameters: Mapping[str, Array]) -> ir.Model:
        """The model in float32, with an initializer for each parameter."""
        model = self._base.clone()
        model.meta["origin"] = self._base.meta.get("origin")
        widen(model, self.weights)
        adapting.attach_trainable(model.graph, self.adapters, parameters, self.dropout)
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
        for linear in linears_of(self.with_weights(parameters).graph):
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
