"""Gradients of a graph as it is written, without a `Module`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxtrain.arguments import explained
from onnxtrain.graph.storage import Array, ModelLike, load, name_of, tensor_of
from onnxtrain.runtime.checks import Names, as_names, checked_inputs
from onnxtrain.runtime.differentiate import prepare_for
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.saved import Saved

Pullback = Callable[[Mapping[str, Any]], dict[str, Array]]


@explained
def vjp(
    model: ModelLike, inputs: Mapping[str, Any], wrt: Names
) -> tuple[dict[str, Array], Pullback]:
    """Run the model, and return its outputs with a function from their gradients to `wrt`'s.

    `wrt` names inputs or initializers. The function may be called more than once; outputs left
    out of a call get no gradient, and cost nothing.
    """
    names = as_names(wrt)
    source = load(model)
    prepared, variables = prepare_for(source, names, overridden=inputs)
    graph = prepared.graph
    stored = source.graph.initializers
    parameters = {n: np.array(tensor_of(stored[n]).numpy()) for n in names if n in stored}
    parameters = {name: array for name, array in parameters.items() if name not in inputs}
    fed = [value for value in graph.inputs if name_of(value) not in parameters]
    program = Program(prepared, fed, graph.outputs, variables)
    program.require_gradients(variables)
    saved = Saved(program, checked_inputs(inputs, fed), parameters)

    @explained
    def pullback(output_gradients: Mapping[str, Any]) -> dict[str, Array]:
        sums = {name: np.zeros_like(array) for name, array in parameters.items()}
        found = sums | saved.backward(output_gradients, parameters, sums, again=True)
        return saved.gradients_of(names, found)

    return saved.take_outputs(), pullback
