"""A source and a state's parameters as programs, one for each mode and choice of outputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.compat import graphs
from onnxtrain.compat.api.source import Source
from onnxtrain.compat.api.state import Store, is_variable
from onnxtrain.graph import editing
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.passes.widening import widen
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.mode import Mode

_NEVER = np.zeros((), np.float32)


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
) -> tuple[Mode, dict[str, Array]]:
    """Also returns the running statistics that the mode reads."""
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
    wrt = {*store.contents.trainable, *upstream}
    return Mode(model, variables, statistics, wrt, compute, training=training), statistics
