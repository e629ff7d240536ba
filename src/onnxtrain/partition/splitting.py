"""One model as a chain of models, each of which trains alone."""

import hashlib
import itertools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.autodiff.driver import is_float, varying
from onnxtrain.choices import Tied
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing, storage
from onnxtrain.graph.stage_record import StageRecord, record_of
from onnxtrain.graph.storage import ModelLike, name_of
from onnxtrain.graph.walk import free_values, made_by, nodes_for
from onnxtrain.lora.adapters import layer_aliases
from onnxtrain.lora.linears import linears_of
from onnxtrain.partition.cuts import Cuts
from onnxtrain.passes.prepare import prepare
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.weights.naming import NAME
from onnxtrain.weights.selection import expose_weights


@explained
def split(
    model: ModelLike,
    stages: int | None = None,
    *,
    at: str | Sequence[str] | None = None,
    tied: Tied = "send",
) -> list[onnx.ModelProto]:
    """Cut a model into that many `stages` of like cost, or else after each tensor named in `at`.

    A float weight that several stages use belongs to the first, which sends it on like an
    activation, so that its gradient is whole. With `tied="copy"` each has a copy instead.
    """
    parts = split_model(storage.load(model), stages, at, tied)
    return [ir.serde.serialize_model(part) for part in parts]


def split_model(
    model: ir.Model, stages: int | None, at: str | Sequence[str] | None, tied: Tied
) -> list[ir.Model]:
    """Takes over `model`. The stages share its weights."""
    if (stages is None) == (at is None):
        raise OnnxTrainError("Give either the number of stages, or the tensors to cut at.")
    if stages is not None and (not isinstance(stages, int) or stages < 1):
        raise OnnxTrainError(f"The number of stages must be 1 or more, not {stages!r}.")
    if tied not in ("send", "copy"):
        raise OnnxTrainError(f'`tied` must be "send" or "copy", not {tied!r}.')
    if record_of(model):
        raise OnnxTrainError("This model is a stage already. Split the whole model instead.")
    expose_weights(model)
    cuts = Cuts(model)
    places = (
        cuts.balanced(stages) if stages else cuts.after([at] if isinstance(at, str) else at or ())
    )
    return _Chain(model, cuts, places, tied).stages()


class _Chain:
    def __init__(self, model: ir.Model, cuts: Cuts, places: list[int], tied: Tied) -> None:
        self._model, self._cuts, self._places = model, cuts, places
        graph = model.graph
        self._weights = layer_weights(graph)
        self._layers = layer_aliases(linears_of(graph))
        names = {weight.value: weight.name for weight in self._weights}
        for value in graph.initializers.values():
            if value in names or is_float(value):
                value.metadata_props[NAME] = names.get(value, "")
        spans = itertools.pairwise([0, *places, len(cuts.steps)])
        self._steps = [cuts.steps[start:end] for start, end in spans]
        made = [set(made_by(steps)) for steps in self._steps]
        self._results = [[value for value in graph.outputs if value in own] for own in made]
        self._results[-1] += [value for value in graph.outputs if value not in cuts.changing]
        self._reads = [
            set(free_values(nodes_for([*own, *results], cuts.changing - own), results))
            for own, results in zip(made, self._results, strict=True)
        ]
        unread = [value for value in graph.inputs if value in cuts.changing]
        self._own_inputs = []
        for read in self._reads:
            self._own_inputs.append([value for value in unread if value in read])
            unread = [value for value in unread if value not in read]
        self._own_inputs[0] += unread
        for inputs, results in zip(self._own_inputs, self._results, strict=True):
            results += [value for value in inputs if value.is_graph_output()]
        users = {
            weight.value: [index for index, read in enumerate(self._reads) if weight.value in read]
            for weight in self._weights
        }
        shared = {value: indices for value, indices in users.items() if len(indices) > 1}
        self._sent = {v: each for v, each in shared.items() if tied == "send" and is_float(v)}
        self._copied = [value for value in shared if value not in self._sent]

    def stages(self) -> list[ir.Model]:
        stages: list[ir.Model] = []
        received: dict[str, ir.Value] = {}
        for index in range(len(self._steps)):
            made = set(made_by(self._steps[index])).difference(self._results[index])
            sent = {
                name_of(value) if value in made else f"{value.name}/from_stage_{index}": value
                for value in self._leaving(index)
            }
            stages.append(self._stage(index, received, sent))
            received = sent
        return stages

    def _leaving(self, index: int) -> list[ir.Value]:
        if index == len(self._places):
            return []
        weights = [value for value, users in self._sent.items() if users[0] <= index < users[-1]]
        return [*self._cuts.crossing(self._places[index]), *weights]

    def _stage(
        self, index: int, received: dict[str, ir.Value], sent: dict[str, ir.Value]
    ) -> ir.Model:
        model = self._model.clone()
        graph = model.graph
        values = {
            name_of(v): v for v in [*graph.inputs, *graph.initializers.values(), *made_by(graph)]
        }
        editing.set_outputs(graph, [])
        inputs = [self._declared(name, value) for name, value in received.items()]
        for new, value in zip(inputs, received.values(), strict=True):
            values[name_of(value)].replace_all_uses_with(new)
            values[name_of(value)] = new
        outputs = []
        for name, value in sent.items():
            output, declared = values[name_of(value)], self._declared(name, value)
            if name != value.name:
                graph.append(ir.node("Identity", [output], outputs=[declared], name=name))
                output = declared
            output.type, output.shape = declared.type, declared.shape
            outputs.append(output)
        editing.set_outputs(graph, outputs + [values[name_of(v)] for v in self._results[index]])
        editing.prune(graph)
        own = [values[name_of(value)] for value in self._own_inputs[index]]
        overridable = [value for value in graph.inputs if value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend([*inputs, *own, *overridable])
        whole = self._model.graph
        StageRecord(
            split=hashlib.sha256(repr([sorted(values), self._places]).encode()).hexdigest()[:16],
            index=index,
            count=len(self._steps),
            received={name: name_of(value) for name, value in received.items()},
            activations=self._activations(model, received),
            sent=list(sent),
            copied=[name_of(value) for value in self._copied if value in self._reads[index]],
            inputs=list(map(name_of, whole.inputs)),
            outputs=list(map(name_of, whole.outputs)),
            weights={name_of(weight.value): weight.aliases for weight in self._weights},
            layers=self._layers,
        ).store(model)
        return model

    def _declared(self, name: str, value: ir.Value) -> ir.Value:
        typed = self._cuts.typed.get(name_of(value), value)
        # Sizes that are not fixed stay unnamed, since a name would claim that some are equal.
        dims = typed.shape and [dim if isinstance(dim, int) else None for dim in typed.shape]
        assert typed.dtype is not None
        return ir.val(name, typed.dtype, dims)

    def _activations(self, stage: ir.Model, received: dict[str, ir.Value]) -> list[str]:
        """Of what may have a gradient, what this stage's outputs depend on."""
        graph = prepare(stage).graph if received else stage.graph
        return [
            name_of(value)
            for value in graph.inputs
            if value.name in received and name_of(received[name_of(value)]) in self._cuts.carrying
            if any(map(is_float, varying(graph, [value]).intersection(graph.outputs)))
        ]
