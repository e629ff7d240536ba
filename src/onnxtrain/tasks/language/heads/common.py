"""What every kind of head is, and is built from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import onnx_ir as ir

from onnxtrain.graph.dims import known
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.mapping import mapped_bytes
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import free_values, nodes_for
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.weights import Weight
from onnxtrain.tasks.language.training_graph import TrainingGraph

LOGIT_BYTES = 1 << 26
"""A sliced head takes as many tokens at a time as have this many bytes of logits."""


class Targets(NamedTuple):
    """A token that rows share may come several times, with a label for each row."""

    tokens: Array
    labels: Array
    smoothing: float


class Head(Protocol):
    reached: set[ir.Value]
    """The weights that it gives a gradient."""

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        """The summed loss, and `share` times its gradient for each target's hidden state.

        `most` is the number of tokens that the plan allows a slice.
        """

    def bytes(self, tokens: int, most: int) -> float:
        """What `loss` holds at its peak."""


def mapped_weights(graph: TrainingGraph) -> dict[ir.Value, int]:
    """The head's weights that lie in a mapped file, with their sizes."""
    values = free_values(nodes_for([graph.logits], {graph.hidden}))
    return {value: mapped_bytes(value.const_value) for value in values if value.const_value}


def loaded(
    graph: TrainingGraph, compute: Compute, build: Callable[[Builder], list[Tensor]]
) -> Callable[[dict[str, Array]], list[Array]]:
    """A function that runs what `build` makes. It feeds the frozen weights itself."""
    target = compute.target(graph.model.opset_imports, compute.devices[-1])
    outputs = [tensor.value for tensor in build(Builder(target.opset))]
    nodes = nodes_for(outputs)
    inputs = [value for value in free_values(nodes) if known(value) is None]
    weights = {name_of(v): Weight.of(tensor_of(v)) for v in inputs if v.const_value}
    session, _ = target.load(target.lower(nodes), inputs, outputs)
    counted_as = name_of(graph.logits), "forward"
    return lambda feeds: list(session.run(weights | feeds, counted_as=counted_as).values())


def fed(
    builder: Builder, name: str, *dims: int | str, dtype: ir.DataType = ir.DataType.FLOAT
) -> Tensor:
    return Tensor(builder, ir.val(name, dtype, dims))
