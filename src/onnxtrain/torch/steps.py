"""An exported graph as stages that run one after another."""

import contextlib
from collections import Counter
from collections.abc import Collection
from typing import Any

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import Dim, fresh_symbol
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import operator_of
from onnxtrain.losses.cross_entropy import cross_entropy, weighed
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.mode import Mode
from onnxtrain.torch.export import Export
from onnxtrain.torch.tracing import SUMMED_LOSS


class Steps:
    """`wanted` names the inputs that need a gradient. There are `least` stages, if possible."""

    def __init__(
        self, exported: Export, wanted: Collection[str], least: int, compute: Compute
    ) -> None:
        self.wanted, self.compute = wanted, compute
        model = prepare(exported.model, shapes=_vouched_shapes(exported))
        model.meta["origin"] = "The module"
        for node in [node for node in model.graph if operator_of(node) == SUMMED_LOSS]:
            editing.rewrite(node, _summed_loss, editing.opset_of(model))
        modes.free_dropout(model.graph)
        mode = Mode(model, exported.parameters, (), wanted, compute, training=True)
        program = mode.program
        if program.refusal:
            raise program.refusal
        self.notices, self.dropouts = program.notices, mode.dropouts
        with contextlib.suppress(OnnxTrainError):
            program.cut_into(least)
        self.stages, self.differentiable = program.stages, set(map(name_of, program.reached))
        readers = Counter(name for stage in self.stages for name in stage.parameter_names)
        self.tied = {name for name, count in readers.items() if count > 1}


def _summed_loss(node: Node) -> list[Tensor]:
    logits, labels = node.inputs
    labels, weights = weighed(logits, labels, node.attribute("ignored"))
    smoothing = node.attribute("smoothing")
    return [cross_entropy(logits, labels, weights, logits.like(smoothing) if smoothing else None)]


def _vouched_shapes(exported: Export) -> dict[str, list[Dim]]:
    """Sizes with one name are equal here, since every call is checked against the trace."""
    symbols: dict[Any, str] = {}
    return {
        name_of(value): [
            dim
            if isinstance(dim, int)
            else symbols.setdefault(dim.value or object(), fresh_symbol())
            for dim in value.shape
        ]
        for value in exported.model.graph.inputs
        if value.shape is not None
    }
