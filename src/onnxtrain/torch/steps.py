"""An exported graph as steps that run one after another: stages, and a loss with its head."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Rows, flat_zeros
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import Dim, dims_of, fresh_symbol
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import downstream, free_values, nodes_for, operator_of, per_call
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.program import Program
from onnxtrain.tasks.language import heads, training_graph
from onnxtrain.torch.export import Export
from onnxtrain.torch.tracing import SUMMED_LOSS
from onnxtrain.transforms import modes
from onnxtrain.transforms.losses import cross_entropy
from onnxtrain.transforms.prepare import prepare

_MANY_CLASSES = 4096
_ANY_TOKENS = 1 << 30


class LastUse(dict[str, Array]):
    """Saved values that no later backward pass will read."""


class Step(Protocol):
    """As a `Stage`."""

    input_names: list[str]
    parameter_names: list[str]
    output_names: list[str]
    repeatable: bool

    def forward(
        self, values: Mapping[str, Array], *, save: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]: ...

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
    ) -> dict[str, Array | Rows]: ...


class Steps:
    """`wanted` names the inputs that need a gradient. There are `least` stages, if possible."""

    def __init__(
        self, exported: Export, wanted: Collection[str], least: int, compute: Compute
    ) -> None:
        model = prepare(exported.model, shapes=_vouched_shapes(exported))
        model.meta["origin"] = "The module"
        graph, self._least, self._compute = model.graph, least, compute
        self.notices: list[str] = []
        modes.free_dropout(graph)
        self.dropouts, _ = modes.for_training(model, set())
        self.steps: list[Step] = []
        self.differentiable: set[str] = set()
        inputs = [value for value in graph.inputs if value.name not in exported.parameters]
        wrt, outputs = (
            [value for value in graph.inputs if value.name in wanted],
            list(graph.outputs),
        )
        losses = [node for node in graph if operator_of(node) == SUMMED_LOSS]
        head = next(filter(None, (_head_of(model, node, inputs, outputs) for node in losses)), None)
        for node in losses:
            node.outputs[0].shape = ir.Shape(())
            if head is None or node is not head[0]:
                editing.rewrite(node, _summed_loss, editing.opset_of(model))
        if head is None:
            self._add(Program(model, inputs, list(graph.outputs), wrt, compute))
        else:
            self._add_around_head(model, *head, inputs, wrt)
        readers = Counter(name for step in self.steps for name in step.parameter_names)
        self.tied = {name for name, count in readers.items() if count > 1}

    def _add_around_head(
        self,
        model: ir.Model,
        loss: ir.Node,
        cut: training_graph.TrainingGraph,
        inputs: list[ir.Value],
        wrt: list[ir.Value],
    ) -> None:
        nodes, total, labels = list(model.graph), loss.outputs[0], loss.inputs[1]
        assert labels is not None
        late = downstream(nodes, [total])
        early = per_call(nodes, inputs) - late
        last = [value for value in model.graph.outputs if value in late]
        passed = [v for v in free_values(nodes_for(last, {total, *early})) if v in early]
        first = [value for value in model.graph.outputs if value not in late]
        made = [v for v in dict.fromkeys([cut.hidden, labels, *passed, *first]) if v not in inputs]
        self._add(Program(model, inputs, made, wrt, self._compute))
        live = [*wrt, *(v for v in made if v.name in self.differentiable)]
        self.steps.append(head := _HeadLoss(cut, loss, live, self._compute))
        if head.is_differentiable:
            live.append(total)
            self.differentiable.add(name_of(total))
        if last := [value for value in last if value is not total]:
            self._add(Program(model, [total, *passed], last, live))

    def _add(self, program: Program) -> None:
        if program.refusal:
            raise program.refusal
        with contextlib.suppress(OnnxTrainError):
            program.cut_into(self._least)
        self.steps += program.stages
        self.notices += program.notices
        self.differentiable.update(map(name_of, program.reached))


class _HeadLoss:
    """Finds its gradients along with the loss, so that no logits need be kept."""

    repeatable = False

    def __init__(
        self,
        cut: training_graph.TrainingGraph,
        loss: ir.Node,
        live: Collection[ir.Value],
        compute: Compute,
    ) -> None:
        read = [v for v in free_values(nodes_for([cut.logits], {cut.hidden})) if not v.const_value]
        weights = [value for value in read if value is not cut.hidden]
        self.input_names = [name_of(value) for value in (cut.hidden, loss.inputs[1]) if value]
        self.parameter_names = list(map(name_of, weights))
        self.output_names = [name_of(loss.outputs[0])]
        self._trained = [name_of(value) for value in weights if value in live]
        self._ignored = loss.attributes["ignored"].as_int()
        self._smoothing = loss.attributes["smoothing"].as_float()
        # The head reads the weights from these two, which are filled for each call.
        self._parameters = {name_of(value): _blank(value) for value in weights}
        self._gradients: dict[str, Array] = {}
        wrt = [value for value in read if value in live]
        self._head = heads.head_for(cut, wrt, self._parameters, self._gradients, compute)
        self.is_differentiable = bool(wrt)

    def forward(
        self, values: Mapping[str, Array], *, save: bool
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        hidden, labels = (values[name] for name in self.input_names)
        rows, tokens = hidden.reshape(-1, hidden.shape[-1]), np.flatnonzero(labels != self._ignored)
        if labels.shape != (len(rows),) or (labels[tokens] < 0).any():
            raise OnnxTrainError(
                f"The loss needs one label for each of {len(rows)} tokens, each a class or "
                f"{self._ignored}. Check the labels."
            )
        self._parameters.update({name: values[name] for name in self.parameter_names})
        self._gradients.update(flat_zeros({name: values[name] for name in self._trained if save}))
        try:
            targets = heads.Targets(tokens, labels[tokens], self._smoothing)
            total, slopes = 0.0, None
            if len(tokens):
                total, slopes = self._head.loss(rows, targets, 1.0 if save else None, _ANY_TOKENS)
            saved = dict(self._gradients)
        finally:
            self._parameters.clear()
            self._gradients.clear()
        if save:
            saved[self.input_names[0]] = whole = np.zeros_like(hidden)
            whole.reshape(rows.shape)[tokens] = 0 if slopes is None else slopes
        return {self.output_names[0]: np.array(total, hidden.dtype)}, saved

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
    ) -> dict[str, Array | Rows]:
        (factor,) = gradients.values()
        spent = isinstance(saved, LastUse)
        return {n: np.multiply(g, factor, out=g if spent else None) for n, g in saved.items()}


def _head_of(
    model: ir.Model, loss: ir.Node, inputs: list[ir.Value], outputs: Sequence[ir.Value]
) -> tuple[ir.Node, training_graph.TrainingGraph] | None:
    """The head before a loss, if it treats each token alike and only that loss reads it."""
    logits, labels = loss.inputs
    while logits is not None and (node := logits.producer()) and _keeps_rows(node):
        logits = node.inputs[0]
    assert logits is not None and labels is not None
    if len(dims := dims_of(logits) or ()) != 3 or not isinstance(dims[2], int):
        return None
    others = nodes_for([*outputs, labels], {loss.outputs[0]})
    if logits.producer() in others:
        return None
    hidden = training_graph.head_input(model, logits, inputs, [fresh_symbol(), fresh_symbol()])
    if hidden is not None:
        return loss, training_graph.with_losses(model, inputs, hidden, logits, None)
    if dims[2] >= _MANY_CLASSES:
        warnings.warn(
            "The head is not a plain linear one, so all its logits are held.", stacklevel=2
        )
    return None


def _keeps_rows(node: ir.Node) -> bool:
    if node.op_type not in ("Reshape", "Identity", "Cast") or node.inputs[0] is None:
        return False
    before, after = node.inputs[0], node.outputs[0]
    widths = [(dims_of(value) or (None,))[-1] for value in (before, after)]
    return before.dtype == after.dtype and widths[0] is not None and widths[0] == widths[1]


def _summed_loss(node: Node) -> list[Tensor]:
    logits, labels = node.inputs
    ignored = labels.equals(node.attribute("ignored"))
    # A negative label would count from the end. One past the last class is refused instead.
    labels = ignored.where(0, (labels < 0).where(node.builder.sizes(logits.size(1)), labels))
    losses = cross_entropy(logits, labels, logits.like(node.attribute("smoothing")))
    return [ignored.where(logits.like(0), losses).op("ReduceSum", keepdims=0)]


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


def _blank(value: ir.Value) -> Array:
    assert value.dtype is not None and value.shape is not None
    return np.broadcast_to(np.zeros((), value.dtype.numpy()), value.shape.numpy())
