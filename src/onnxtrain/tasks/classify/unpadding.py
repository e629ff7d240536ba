"""Running an encoder on its real tokens alone, where that is shown to change nothing."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.autodiff.rules.attention import spelled_out
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.inference import annotate
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import free_values, made_by, per_call, reads
from onnxtrain.ops.norm import NORMS
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.tasks.classify.encoder import MASK, Encoder
from onnxtrain.tasks.classify.head import LOGITS
from onnxtrain.transforms import packing
from onnxtrain.transforms.padding import Trace, following, leak

_TRIAL_LENGTHS = ([7, 2, 4], [1, 5])
"""Two batches with no size in common, so that no other axis passes for rows or tokens."""
_AGREEMENT = 1e-3
_SMALL = 64


class Unpadding:
    """A rewrite for `Network`. `sample` is any row of ids that the encoder takes."""

    def __init__(self, encoder: Encoder, sample: Array) -> None:
        self.padded_because = encoder.needs_padding()
        batches = () if self.padded_because else _TRIAL_LENGTHS
        self._trials = [encoder.feeds([np.resize(sample, n) for n in each]) for each in batches]

    def __call__(self, model: ir.Model, state: Mapping[str, Array]) -> None:
        if self.padded_because is None:
            try:
                self.padded_because = self._apply(model, dict(state))
            except OnnxTrainError as error:
                self.padded_because = f"a small trial batch failed ({str(error).splitlines()[0]})"

    def _apply(self, model: ir.Model, state: dict[str, Array]) -> str | None:
        """Rewrite the model, or leave it as it is and say why."""
        spelled = _spelled_out(model)
        graph = spelled.graph
        free = following(list(graph), [value for value in graph.inputs if value.name != MASK])
        traces = _run(spelled, _worth_tracing(graph, state, free), self._trials, state)
        flat = _tokenwise(model.graph, state, traces)
        if not flat:
            return "no layer treats each token alike"
        for trace in traces:
            if because := leak(graph, trace, free, flat, trace[MASK] != 0):
                return because

        packed = model.clone()
        self._pack(packed, flat)
        trials = [feeds | packing.map_real_tokens(feeds[MASK]) for feeds in self._trials]
        for found, trace in zip(
            _run(packed, packed.graph.outputs, trials, state), traces, strict=True
        ):
            error = np.abs(found[LOGITS] - trace[LOGITS]).max()
            if not error <= _AGREEMENT * np.abs(trace[LOGITS]).max():
                return "a trial batch gave other logits without its padding"
        self._pack(model, flat)
        return None

    def _pack(self, model: ir.Model, flat: Collection[str]) -> None:
        inputs = [value for value in model.graph.inputs if value.name in self._trials[0]]
        nodes = {node for node in model.graph if node.outputs[0].name in flat}
        packing.drop_padding(model, nodes, inputs)


def _spelled_out(model: ir.Model) -> ir.Model:
    """A copy with fused attention as its formula, in which the mask's effect can be followed."""
    model, opset = model.clone(), editing.opset_of(model)
    annotate(model.graph, opset)
    for node in list(model.graph):
        if node.op_type.endswith("Attention"):
            with contextlib.suppress(UnsupportedError):
                editing.rewrite(node, spelled_out, opset)
    return model


def _worth_tracing(
    graph: ir.Graph, state: Collection[str], free: Collection[ir.Value]
) -> list[ir.Value]:
    """What differs from call to call, and the computed constants that it reads. No weight."""
    changing = per_call(list(graph), [value for value in graph.inputs if value.name not in state])
    steps = [node for node in graph if not changing.isdisjoint(node.outputs)]
    constants = [
        value
        for value in free_values(steps)
        if value.producer() and value not in free and value.shape is not None
        if value.shape.is_static() and math.prod(value.shape.numpy()) <= _SMALL
    ]
    used = [value for value in made_by(steps) if value.uses() or value.is_graph_output()]
    if not all(isinstance(value.type, ir.TensorType) for value in used):
        raise OnnxTrainError("it holds sequences, which cannot be traced")
    return [*used, *constants]


def _run(
    model: ir.Model,
    outputs: Sequence[ir.Value],
    batches: Sequence[dict[str, Array]],
    state: dict[str, Array],
) -> list[Trace]:
    inputs = [value for value in model.graph.inputs if value.name not in state]
    program = Program(model, inputs, list(outputs), [])
    return [feeds | program.forward(feeds, state, Keep.NOTHING)[0] for feeds in batches]


def _tokenwise(graph: ir.Graph, state: Collection[str], traces: Sequence[Trace]) -> set[str]:
    """The values to compute flat: those of layers, and of the cheap nodes that follow them."""
    inputs = [value for value in graph.inputs if value.name not in state]
    changing = per_call(list(graph), inputs)
    from_tokens = following(list(graph), [value for value in inputs if value.name != MASK])

    def by_token(value: ir.Value) -> bool:
        name = name_of(value)
        seen = all(name in t and t[name].shape[:-1] == t[MASK].shape for t in traces)
        return seen and value in from_tokens and len(dims_of(value) or ()) == 3

    flat: set[str] = set()
    for node in graph:
        moving = [value for value in reads(node) if value in changing]
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        if not moving or not all(map(by_token, [node.outputs[0], *moving, *results])):
            continue
        is_layer = node.op_type in (*packing.PRODUCTS, *NORMS)
        worthwhile = is_layer or any(value.name in flat for value in moving)
        if worthwhile and packing.acts_on_features(node, changing):
            flat.update(map(name_of, results))
    return flat
