"""The loss of supervised tokens, from their hidden states. The full logits never exist."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxtrain.graph.storage import Array
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import CPU
from onnxtrain.tasks.language.heads.banded import BandedHead
from onnxtrain.tasks.language.heads.common import Head, Targets, mapped_weights
from onnxtrain.tasks.language.heads.sliced import SlicedHead
from onnxtrain.tasks.language.heads.variable import VariableHead
from onnxtrain.tasks.language.training_graph import TrainingGraph
from onnxtrain.transforms.linear_head import linear_head

__all__ = ["Head", "Targets", "head_for", "mapped_weights"]


def head_for(
    graph: TrainingGraph,
    wrt: Sequence[ir.Value],
    parameters: dict[str, Array],
    gradients: dict[str, Array],
    compute: Compute,
) -> Head:
    """The cheapest kind that fits. It reads the two dictionaries afresh for each call."""
    linear = linear_head(graph.hidden, graph.logits, parameters)
    if linear and linear.matrix.name not in parameters:
        return BandedHead(graph, linear, compute)
    if linear and compute.devices[-1] == CPU:
        return VariableHead(graph, linear, wrt, parameters, gradients)
    return SlicedHead(graph, wrt, parameters, gradients, compute)
