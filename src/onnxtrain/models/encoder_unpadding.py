"""Running an encoder on its real tokens alone, where that is shown to change nothing."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.autodiff.rules.attention import spelled_out
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.inference import annotate
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.traits import Trait, has, per_call
from onnxtrain.graph.walk import free_values, made_by, reads
from onnxtrain.models.encoder import MASK, Encoder
from onnxtrain.passes import unpadding
from onnxtrain.passes.padding_leaks import Trace, following, leak
from onnxtrain.runtime.program import Keep, Program

_TRIAL_LENGTHS = ([7, 2, 4], [1, 5])
"""Two batches with no size in common, so that no other axis passes for rows or tokens."""
_AGREEMENT = 1e-3
_SMALL = 64


def unpad(model: ir.Model, state: Mapping[str, Array], encoder: Encoder, ids: Array) -> str | None:
    """Rewrite a prepared model, or leave it as it is and say why. `ids` are any row's."""
    if because := encoder.needs_padding():
        return because
    trials = [encoder.feeds([np.resize(ids, n) for n in lengths]) for lengths in _TRIAL_LENGTHS]
    try:
        return _unpad(model, dict(state), trials)
    except OnnxTrainError as error:
        return f"a small trial batch failed ({str(error).splitlines()[0]})"


def blank_padding(model: ir.Model) -> None:
    """Make an output for each token zero where there is none, so that padding cannot show in it."""
    graph, builder = model.graph, Builder(editing.opset_of(model))
    mask = next((value for value in graph.inputs if value.name == MASK), None)
    if mask is not None and (tokens := Tensor(builder, graph.outputs[0])).rank == 3:
        blanked = tokens * Tensor(builder, mask).cast(tokens.dtype).unsqueeze(2)
        blanked.value.shape, name = tokens.value.shape, name_of(tokens.value)
        editing.insert(builder.nodes, graph)
        editing.set_outputs(graph, [blanked.value])
        tokens.value.name, blanked.value.name = f"{name}/with_padding", name


def _unpad(model: ir.Model, state: dict[str, Array], trials: Sequence[Feeds]) -> str | None:
    graph = (spelled := _spelled_out(model)).graph
    free = following(list(graph), [value for value in graph.inputs if value.name != MASK])
    traces = _run(spelled, _worth_tracing(graph, state, free), trials, state)
    if not (flat := _tokenwise(model.graph, state, traces)):
        return "no layer treats each token alike"
    for trace in traces:
        if because := leak(graph, trace, free, flat, trace[MASK] != 0):
            return because

    def rewritten(model: ir.Model) -> ir.Model:
        inputs = [value for value in model.graph.inputs if value.name in trials[0]]
        unpadding.drop_padding(model, {n for n in model.graph if n.outputs[0].name in flat}, inputs)
        return model

    copy = rewritten(model.clone())
    mapped = [feeds | unpadding.map_real_tokens(feeds[MASK]) for feeds in trials]
    for found, trace in zip(_run(copy, copy.graph.outputs, mapped, state), traces, strict=True):
        result = name_of(model.graph.outputs[0])
        error = np.abs(found[result] - trace[result]).max()
        if not error <= _AGREEMENT * np.abs(trace[result]).max():
            return "a trial batch gave other logits without its padding"
    rewritten(model)
    return None


def _spelled_out(model: ir.Model) -> ir.Model:
    """A copy with fused attention as its formula, in which the mask's effect can be followed."""
    model, opset = model.clone(), editing.opset_of(model)
    annotate(model.graph, opset)
    for node in list(model.graph):
        if has(node, Trait.ATTENTION):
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
        is_layer = has(node, Trait.LAYER | Trait.NORM)
        worthwhile = is_layer or any(value.name in flat for value in moving)
        if worthwhile and unpadding.acts_on_features(node, changing):
            flat.update(map(name_of, results))
    return flat
