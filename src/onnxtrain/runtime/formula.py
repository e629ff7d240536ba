"""A small graph of its own, for a loss that is computed outside the model."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.graph import editing
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.runtime.program import Keep, Program

Build = Callable[[Mapping[str, Tensor]], Tensor]


def inputs_like(builder: Builder, sample: Feeds) -> dict[str, Tensor]:
    """Their first axis may have any length, and the others are as in the sample."""
    return {
        name: builder.input(
            name,
            ir.DataType.from_numpy(array.dtype),
            *[fresh_symbol(), *array.shape[1:]][: array.ndim],
        )
        for name, array in sample.items()
    }


class Formula:
    """`build` makes a scalar of inputs like the `sample`. Only the input `wrt` gets a gradient."""

    def __init__(self, build: Build, sample: Feeds, wrt: str | None = None) -> None:
        given = inputs_like(builder := Builder(OPSET), sample)
        result, inputs = build(given).value, [each.value for each in given.values()]
        graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET, MICROSOFT: 1})
        editing.insert(builder.nodes, graph)
        self._result, variables = name_of(result), [given[wrt].value] if wrt else []
        self._program = Program(ir.Model(graph, ir_version=10), inputs, [result], variables)

    def value(self, feeds: Feeds) -> float:
        return float(self._program.forward(feeds, {}, Keep.NOTHING)[0][self._result])

    def with_gradient(self, feeds: Feeds) -> tuple[float, Feeds]:
        outputs, tape = self._program.forward(feeds, {}, Keep.ACTIVATIONS)
        seeds = {self._result: np.ones_like(outputs[self._result])}
        return float(outputs[self._result]), self._program.backward(tape, seeds, {}, {})
