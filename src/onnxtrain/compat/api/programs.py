"""A source and a state's parameters as programs, one for each mode and choice of outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxtrain.compat import graphs
from onnxtrain.compat.api.source import Source
from onnxtrain.compat.api.state import Store, is_variable
from onnxtrain.graph import editing
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.checks import differentiable
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.program import Program
from onnxtrain.transforms import modes
from onnxtrain.transforms.precision import widen
from onnxtrain.transforms.prepare import prepare

_NEVER = np.zeros((), np.float32)


@dataclass(frozen=True)
class Compiled:
    program: Program
    inputs: list[ir.Value]
    """Those of the caller's that it reads."""
    dropouts: int
    statistics: dict[str, Array]
    updates: dict[str, str]
    """The output that holds each running statistic's next value."""


def deployed(source: Source, store: Store, outputs: Sequence[str]) -> ir.Model:
    """In evaluation mode, with the parameters stored and only the inputs that are read."""
    model = source.model.clone()
    model.meta["origin"] = source.model.meta.get("origin")
    graph, arrays = model.graph, store.arrays
    for value in [value for value in graph.inputs if value.name in arrays]:
        graph.inputs.remove(value)
        value.const_value = ir.Tensor(arrays[name_of(value)], name=value.name)
        graph.register_initializer(value)
    graphs.choose_outputs(graph, outputs)
    graphs.for_evaluation(graph)
    editing.prune(graph)
    for value in [v for v in graph.inputs if not v.uses() and not v.is_graph_output()]:
        graph.inputs.remove(value)
    return model


def compile_for(
    source: Source,
    store: Store,
    outputs: Sequence[str],
    upstream: Sequence[str],
    training: bool,
    compute: Compute,
) -> Compiled:
    model, arrays = deployed(source, store, outputs), store.arrays
    graph = model.graph
    stored = modes.for_inference(graph) if training else {}
    # Statistics that are not in the checkpoint stay as they were shipped.
    statistics = {name: arrays.get(name, np.array(array)) for name, array in stored.items()}
    statistics = {name: array for name, array in statistics.items() if is_variable(array)}
    for node in graph:
        if node.op_type == "Dropout" and node.outputs[0].name in source.idle_dropouts:
            node.resize_inputs(2)
            node.replace_input_with(
                1, editing.add_weight(graph, f"{node.outputs[0].name}/ratio", _NEVER)
            )
    variables = {name for name, array in arrays.items() if is_variable(array)}
    widen(model, ())
    model = prepare(model, variables.union(statistics))
    graph = model.graph
    inputs = [v for v in graph.inputs if v.name not in variables and v.name not in statistics]
    dropouts, updates = modes.for_training(model, set(statistics)) if training else (0, {})
    wrt = [value for value in graph.inputs if value.name in store.contents.trainable]
    wrt += differentiable([n for n in upstream if n in map(name_of, inputs)], inputs, "input")
    fed = [v for v in graph.inputs if v.name not in variables or v.name in statistics]
    program = Program(model, fed, [*graph.outputs, *updates.values()], wrt, compute)
    kept = {name: name_of(value) for name, value in updates.items()}
    return Compiled(program, inputs, dropouts, statistics, kept)
