"""What every kind of head is, and is built from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.dims import known
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.mapping import mapped_bytes
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import free_values, nodes_for
from onnxtrain.runtime.devices import Device
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.weights import Weight
from onnxtrain.tasks.language.training_graph import TrainingGraph

LOGIT_BYTES = 1 << 26
"""A sliced head takes as many tokens at a time as have this many bytes of logits."""
BAND = 2048
"""A banded head takes at most this much of the vocabulary at a time."""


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
    graph: TrainingGraph,
    device: Device,
    build: Callable[[Builder], list[Tensor]],
    *,
    stays: bool = False,
) -> Callable[[dict[str, Array]], list[Array]]:
    """A function that runs what `build` makes. It feeds the frozen weights itself."""
    opsets = graph.model.opset_imports
    outputs = [tensor.value for tensor in build(Builder(opsets[""]))]
    nodes = nodes_for(outputs)
    inputs = [value for value in free_values(nodes) if known(value) is None]
    weights = {name_of(v): Weight.of(tensor_of(v)) for v in inputs if v.const_value}
    session = Session(to_proto(nodes, inputs, outputs, opsets), device)
    stay, counted_as = session.output_names if stays else [], (name_of(graph.logits), "forward")
    return lambda feeds: list(
        session.run(weights | feeds, stay=stay, counted_as=counted_as).values()
    )


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's shares, and the logarithm of their sum before they were divided by it."""
    shares = logits.op("Softmax", axis=-1)
    return shares, logits.reduce("ReduceMax", 1) - shares.reduce("ReduceMax", 1).op("Log")


def summed_loss(log_sums: Array, hidden: Array, target: Array, offset: Array) -> float:
    """`target` and `offset` are the weights and the bias of each token's smoothed label."""
    wanted = np.einsum("ij,ij->i", hidden, target, dtype=np.float64) + offset
    # The two terms are rounded apart, so a sure answer may come out just below zero.
    return float(np.maximum(log_sums - wanted, 0).sum())


def fed(
    builder: Builder, name: str, *dims: int | str, dtype: ir.DataType = ir.DataType.FLOAT
) -> Tensor:
    return Tensor(builder, ir.val(name, dtype, dims))
