"""Forward and backward passes as models that need nothing but the stock runtime."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from onnxtrain.autodiff.derivative import Derivative, Pass
from onnxtrain.autodiff.driver import blocked, cut_off, seedable, varying
from onnxtrain.graph.editing import opset_of
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import free_values
from onnxtrain.runtime.lowering import lowered


class Passes:
    """From the gradients of the `chosen` outputs to those of `wrt`, each named `NAME.grad`."""

    def __init__(
        self,
        prepared: ir.Model,
        inputs: Collection[ir.Value],
        outputs: Sequence[ir.Value],
        chosen: Sequence[ir.Value],
        wrt: Sequence[ir.Value],
    ) -> None:
        nodes = list(prepared.graph)
        seeded = seedable(chosen, varying(nodes, wrt))
        derivative = Derivative(nodes, inputs, seeded, wrt, opset_of(prepared))
        if derivative.blockers:
            raise blocked(derivative.blockers, prepared.meta.get("origin"))
        if missed := [value for value in wrt if value not in derivative.reached]:
            raise cut_off(nodes, missed)
        taken = {name_of(value) for value in [*prepared.graph.inputs, *outputs]}
        self.seeds = derivative.seeds
        for value, seed in self.seeds.items():
            seed.name = unused(f"{value.name}.grad", taken)
        reached = derivative.gradients(seeded)
        backward = derivative.backward(list(reached.values()))
        self.gradients = {
            value: ir.val(unused(f"{value.name}.grad", taken), type=value.type, shape=value.shape)
            for value in reached
        }
        naming = [
            ir.node("Identity", [gradient], outputs=[named])
            for gradient, named in zip(backward.outputs, self.gradients.values(), strict=True)
        ]
        self.backward = Pass([*backward.nodes, *naming], list(self.gradients.values()))
        self.read_by_backward = set(free_values(self.backward.nodes))
        self.saved = [value for value in derivative.saved if value in self.read_by_backward]
        # Saved inputs pass through, so that everything saved is an output of the forward graph.
        returned = list(dict.fromkeys([*outputs, *self.saved]))
        self.forward = Pass(derivative.forward(outputs).nodes, returned)


def unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def standalone(
    name: str,
    graph: Pass,
    inputs: Sequence[ir.Value],
    defaults: Mapping[str, ir.TensorProtocol],
    opsets: Mapping[str, int],
) -> ir.Model:
    """A model for the stock runtime. An input with a default becomes an optional one."""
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
