"""A model's forward and backward passes as two ONNX files."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxtrain.autodiff.derivative import Derivative, Pass
from onnxtrain.autodiff.driver import blocked, cut_off, require_tensors, seedable, varying
from onnxtrain.files import StrPath, write_json
from onnxtrain.graph import storage
from onnxtrain.graph.editing import opset_of
from onnxtrain.graph.normalise import lift_constants
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import ModelLike, name_of
from onnxtrain.graph.walk import free_values
from onnxtrain.runtime.checks import Names, as_names, differentiable, look_up
from onnxtrain.runtime.lowering import lowered
from onnxtrain.transforms.prepare import prepare

MANIFEST_VERSION = 1


class Differentiated:
    """The graphs that `differentiate` made."""

    def __init__(self, forward: ir.Model, backward: ir.Model, manifest: dict[str, Any]) -> None:
        self._forward, self._backward, self._manifest = forward, backward, manifest

    def save(self, folder: StrPath) -> None:
        """Write `forward.onnx`, `backward.onnx` and `manifest.json`."""
        storage.save(self._forward, Path(folder, "forward.onnx"))
        storage.save(self._backward, Path(folder, "backward.onnx"))
        write_json(Path(folder, "manifest.json"), self._manifest)


def differentiate(model: ModelLike, wrt: Names, *, outputs: Names | None = None) -> Differentiated:
    """Build the backward pass from the gradients of `outputs` to those of `wrt`.

    `wrt` names inputs or initializers. By default every output that depends on them takes a
    gradient.
    """
    source = storage.load(model)
    prepared, variables = prepare_for(source, as_names(wrt))
    graph = prepared.graph
    nodes = list(graph)
    defaults = {n: v.const_value for n, v in source.graph.initializers.items() if v.const_value}
    inputs = [value for value in graph.inputs if value.name not in defaults]
    chosen = (
        graph.outputs if outputs is None else look_up(as_names(outputs), graph.outputs, "output")
    )
    require_tensors([*variables, *(() if outputs is None else chosen)])
    live = varying(nodes, variables)
    seeded = seedable(chosen, live)
    derivative = Derivative(nodes, inputs, seeded, variables, opset_of(prepared))
    if derivative.blockers:
        raise blocked(derivative.blockers, source.meta.get("origin"))
    if missed := [value for value in variables if value not in derivative.reached]:
        raise cut_off(nodes, missed)

    taken = {name_of(value) for value in [*graph.inputs, *graph.outputs]}
    for value, seed in derivative.seeds.items():
        seed.name = _unused(f"{value.name}.grad", taken)
    reached = derivative.gradients(seeded)
    backward = derivative.backward(list(reached.values()))
    copies = [
        ir.val(_unused(f"{value.name}.grad", taken), type=value.type, shape=value.shape)
        for value in reached
    ]
    naming = [
        ir.node("Identity", [gradient], outputs=[copy])
        for gradient, copy in zip(backward.outputs, copies, strict=True)
    ]
    backward = Pass([*backward.nodes, *naming], copies)
    used = set(free_values(backward.nodes))
    saved = [value for value in derivative.saved if value in used]
    weights = [value for value in graph.inputs if value.name in defaults]
    forward = derivative.forward(graph.outputs)
    # Saved inputs pass through, so that everything saved is an output of the forward graph.
    forward = Pass(forward.nodes, list(dict.fromkeys([*graph.outputs, *saved])))
    backward_inputs = [*saved, *derivative.seeds.values(), *(v for v in weights if v in used)]
    manifest = {
        "format_version": MANIFEST_VERSION,
        "inputs": [value.name for value in inputs],
        "parameters": [value.name for value in weights],
        "outputs": [value.name for value in graph.outputs],
        "saved": [value.name for value in saved],
        "output_gradients": {v.name: seed.name for v, seed in derivative.seeds.items()},
        "gradients": {v.name: copy.name for v, copy in zip(reached, copies, strict=True)},
    }
    return Differentiated(
        _model("forward", forward, [*inputs, *weights], defaults, prepared.opset_imports),
        _model("backward", backward, backward_inputs, defaults, prepared.opset_imports),
        manifest,
    )


def prepare_for(
    source: ir.Model, wrt: Sequence[str], overridden: Collection[str] = ()
) -> tuple[ir.Model, list[ir.Value]]:
    """A prepared copy in which the named initializers are inputs, and `wrt` as its values."""
    lift_constants(source)
    candidates = [*source.graph.inputs, *source.graph.initializers.values()]
    differentiable(wrt, candidates, "input or initializer")
    prepared = prepare(source, {*wrt, *overridden})
    return prepared, look_up(wrt, prepared.graph.inputs, "input")


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _model(
    name: str,
    graph: Pass,
    inputs: Sequence[ir.Value],
    defaults: Mapping[str, ir.TensorProtocol],
    opsets: Mapping[str, int],
) -> ir.Model:
    nodes = lowered(graph.nodes, opsets[""])
    # Weights go through the protobuf as inputs, so that they are never copied.
    constants = {
        name_of(value): value
        for value in free_values(nodes, graph.outputs)
        if value.const_value is not None
    }
    proto = to_proto(nodes, [*inputs, *constants.values()], graph.outputs, opsets, name=name)
    model = ir.serde.deserialize_model(proto)
    for value in list(model.graph.inputs):
        if value.name in constants:
            value.const_value = constants[name_of(value)].const_value
            model.graph.inputs.remove(value)
        elif value.name in defaults:
            value.const_value = defaults[name_of(value)]
        if value.const_value is not None:
            model.graph.register_initializer(value)
    return model
