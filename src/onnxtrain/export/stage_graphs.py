"""The graphs that train one stage, with the role of each of their inputs and outputs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.derivative import Pass
from onnxtrain.autodiff.driver import is_float
from onnxtrain.choices import OptimizerKind
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.stage_record import StageRecord
from onnxtrain.graph.storage import ModelLike, name_of
from onnxtrain.losses import objectives
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.standalone import Passes, standalone
from onnxtrain.training.update_graphs import update_graph

Roles = Mapping[str, tuple[str, str | None]]
"""What each tensor is, and which other tensor it belongs to."""


@dataclass(frozen=True)
class Graph:
    model: ir.Model
    inputs: Roles
    outputs: Roles

    def described(self, name: str) -> dict[str, Any]:
        graph = self.model.graph
        return {
            "file": f"{name}.onnx",
            "inputs": [_described(value, *self.inputs[name_of(value)]) for value in graph.inputs],
            "outputs": [_described(v, *self.outputs[name_of(v)]) for v in graph.outputs],
        }


class StageGraphs:
    """`upstream` are the inputs whose gradients go back, and `returning` the outputs' that come."""

    def __init__(
        self,
        network: Network,
        record: StageRecord,
        upstream: Collection[str],
        returning: Collection[str],
        loss: objectives.Loss | ModelLike | None,
        rule: OptimizerKind,
    ) -> None:
        mode = network.mode(training=True)
        graph, opsets = mode.model.graph, mode.model.opset_imports
        self.graphs: dict[str, Graph] = {}
        parameters = [value for value in graph.inputs if value.name in network.parameters]
        wrt = [*parameters, *(value for value in graph.inputs if value.name in upstream)]
        if loss is not None:
            results = [value for value in graph.outputs if value.name in record.outputs]
            self.graphs["loss"] = judge = _loss_graph(results, loss, opsets)
            returning = [of for role, of in judge.outputs.values() if of]
        fed = [value for value in graph.inputs if value not in parameters]
        chosen = [value for value in graph.outputs if value.name in returning]
        passes = Passes(mode.model, fed, [*graph.outputs, *mode.updates.values()], chosen, wrt)
        self.seeded = list(map(name_of, passes.seeds))

        taken = _as("input", graph.inputs) | _as("parameter", parameters)
        for role, names in (("received", record.received), ("buffer", network.buffers)):
            taken |= dict.fromkeys(names, (role, None))
        taken[modes.SEEDS] = "seeds", None
        made = _as("saved", passes.saved) | _as("output", graph.outputs)
        made |= dict.fromkeys(record.sent, ("sent", None))
        made |= {name_of(value): ("next", name) for name, value in mode.updates.items()}
        forward = standalone("forward", passes.forward, graph.inputs, {}, opsets)
        self.graphs = {"forward": Graph(forward, taken, made), **self.graphs}
        if wrt:
            read = [value for value in parameters if value in passes.read_by_backward]
            taken = _as("saved", passes.saved) | _as("parameter", read)
            taken |= _gradients("output_gradient", passes.seeds)
            made = _gradients("input_gradient", passes.gradients)
            made |= _gradients("gradient", {v: passes.gradients[v] for v in parameters})
            inputs = [*passes.saved, *passes.seeds.values(), *read]
            backward = standalone("backward", passes.backward, inputs, {}, opsets)
            self.graphs["backward"] = Graph(backward, taken, made)
        if parameters:
            update = update_graph(rule, {v: name_of(passes.gradients[v]) for v in parameters})
            self.graphs["optimizer"] = Graph(update.model, update.roles, update.roles)


def _loss_graph(
    results: list[ir.Value], loss: objectives.Loss | ModelLike, opsets: Mapping[str, int]
) -> Graph:
    """One graph that gives the loss and its gradients."""
    copies = [ir.val(name_of(v), type=v.type, shape=v.shape) for v in results if is_float(v)]
    if not copies:
        raise OnnxTrainError("The last stage makes no float output for a loss. Cut earlier.")
    judged = ir.Graph(copies, copies, nodes=[], opset_imports=dict(opsets), name="loss")
    model = objectives.with_loss(loss, ir.Model(judged, ir_version=10))
    del model.graph.outputs[1:]
    model = prepare(model)
    graph, names = model.graph, set(map(name_of, copies))
    inputs = [value for value in graph.inputs if value.uses()]
    wrt = [value for value in inputs if value.name in names]
    passes = Passes(model, inputs, graph.outputs, graph.outputs, wrt)
    ((total, seed),) = passes.seeds.items()
    seed.const_value = ir.Tensor(np.ones((), (total.dtype or ir.DataType.FLOAT).numpy()))
    nodes = list(dict.fromkeys([*passes.forward.nodes, *passes.backward.nodes]))
    both = Pass(nodes, [total, *passes.backward.outputs])
    return Graph(
        standalone("loss", both, inputs, {}, model.opset_imports),
        _as("target", inputs) | _as("output", wrt),
        _as("loss", [total]) | _gradients("output_gradient", passes.gradients),
    )


def _as(role: str, values: Iterable[ir.Value]) -> dict[str, tuple[str, str | None]]:
    return dict.fromkeys(map(name_of, values), (role, None))


def _gradients(role: str, found: Mapping[ir.Value, ir.Value]) -> dict[str, tuple[str, str | None]]:
    return {name_of(gradient): (role, value.name) for value, gradient in found.items()}


def _described(value: ir.Value, role: str, of: str | None) -> dict[str, Any]:
    shape = value.shape and [dim if isinstance(dim, int) else None for dim in value.shape]
    return {
        "name": value.name,
        "role": role,
        **({"of": of} if of else {}),
        "type": value.dtype and value.dtype.name.lower(),
        "shape": None if value.shape is None else list(shape or ()),
    }
