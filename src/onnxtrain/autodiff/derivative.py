"""The forward and backward passes of a list of nodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import Blocker, backpropagate, varying
from onnxtrain.autodiff.registry import rule_for
from onnxtrain.autodiff.saving import choose_saved
from onnxtrain.graph.expression import Builder, Tensor, new_name
from onnxtrain.graph.traits import per_call
from onnxtrain.graph.walk import bodies, downstream, free_values, made_by, nodes_for, reads


@dataclass(frozen=True)
class Pass:
    """Nodes in running order, with what they return."""

    nodes: list[ir.Node]
    outputs: list[ir.Value]


class Derivative:
    """Differentiates `nodes` from gradients of the `seeded` values to those of `wrt`.

    `inputs` are the values that the nodes read, other than weights and constants.
    """

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        inputs: Collection[ir.Value],
        seeded: Sequence[ir.Value],
        wrt: Collection[ir.Value],
        opset: int,
    ) -> None:
        self._nodes, self._wrt = nodes, wrt
        self._given = free_values(nodes, seeded)
        self._builder = Builder(opset, [*self._given, *made_by(nodes)])
        self.seeds = {v: ir.val(new_name("dy"), type=v.type, shape=v.shape) for v in seeded}
        self._gradients, self.blockers = self._build(seeded)
        self.reached = [value for value in wrt if value in self._gradients]
        results = [gradient.value for gradient in self._gradients.values()]
        # Where only some outputs get a gradient, a rule makes zeros in the shape of the others.
        if len(seeded) > 1:
            results += self._for_zeros()
        self.saved = choose_saved(results, nodes, self._given, per_call(nodes, inputs))

    def forward(self, outputs: Sequence[ir.Value]) -> Pass:
        """A pass that returns the outputs, then the saved values that the caller lacks."""
        at_hand = {*outputs, *self._given}
        wanted = [*outputs, *(value for value in self.saved if value not in at_hand)]
        return Pass(nodes_for(wanted, set(self._given), pace=self._nodes), wanted)

    def gradients(self, seeded: Collection[ir.Value]) -> dict[ir.Value, ir.Value]:
        """The gradient of each value in `wrt` that these of the seeds reach."""
        found = self._gradients if len(seeded) == len(self.seeds) else self._build(seeded)[0]
        return {value: gradient.value for value, gradient in found.items()}

    def backward(self, results: Sequence[ir.Value]) -> Pass:
        """A pass that returns these gradients."""
        carrying = downstream(self._builder.nodes, self.seeds.values())
        pace = [node for node in self._builder.nodes if node.outputs[0] in carrying]
        return Pass(nodes_for(results, {*self._given, *self.saved}, pace), list(results))

    def _for_zeros(self) -> list[ir.Value]:
        live = varying(self._nodes, self._wrt)
        needed = []
        for node in self._nodes:
            if live.isdisjoint(node.outputs):
                continue
            if bodies(node):
                needed += reads(node)
            elif (rule := rule_for(node)) and rule.all_outputs:
                needed += [Tensor(self._builder, value).shape.value for value in made_by([node])]
        return needed

    def _build(self, seeded: Collection[ir.Value]) -> tuple[dict[ir.Value, Tensor], list[Blocker]]:
        seeds = [(value, Tensor(self._builder, self.seeds[value])) for value in seeded]
        return backpropagate(self._builder, self._nodes, seeds, self._wrt)
