"""The sessions of a stage. Stages that differ only in their weights share them."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxtrain.autodiff.derivative import Derivative, Pass
from onnxtrain.autodiff.driver import is_float
from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.expression import new_name
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import bodies, free_values, made_by, reads
from onnxtrain.partition.stages import StageGraph
from onnxtrain.passes import mixed_precision, saved_forms
from onnxtrain.runtime.ruler import Ruler, StageMemory
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.target import Target


@dataclass(frozen=True)
class Loaded:
    """A session, with the graph that it runs."""

    session: Session
    graph: Pass

    def left_to_cpu(self) -> Counter[str]:
        """Sizes and indices are the CPU's work on any device, and do not count."""
        left = self.session.left_to_cpu()
        inner = [n for node in self.graph.nodes for b in bodies(node) for n in b.all_nodes()]
        made = made_by([*self.graph.nodes, *inner])
        return Counter(left[name_of(v)] for v in made if v.name in left and is_float(v))


@dataclass(frozen=True)
class Backward:
    """For each value in `reached`, the session returns its gradient or, if `sparse`, its rows."""

    reached: list[ir.Value]
    sparse: list[bool]
    loaded: Loaded


class Template:
    """The sessions of a stage, under the names of the first stage of its kind."""

    def __init__(
        self,
        graph: StageGraph,
        seeded: Sequence[ir.Value],
        wrt: Sequence[ir.Value],
        target: Target,
    ) -> None:
        self.graph, self._target = graph, target
        self.fed = fed_to(graph)
        with target.forms():
            self.derivative = Derivative(graph.nodes, graph.inputs, seeded, wrt, target.opset)
        self._backward: dict[frozenset[ir.Value], Backward | None] = {}

    @functools.cached_property
    def saved(self) -> list[ir.Value]:
        """What the backward pass is handed, in the form in which it is kept."""
        return saved_forms.kept(self.derivative.saved, self._forms)

    @functools.cached_property
    def forward(self) -> Loaded:
        """Returns the stage's outputs, then the saved values that are not its inputs."""
        graph = self.derivative.forward(self.graph.outputs)
        nodes, inputs, outputs = self._lower(graph, self.fed)
        outputs = saved_forms.kept(outputs, self._forms)
        return _load(self._target, saved_forms.storing(nodes, self._forms), inputs, outputs)

    @functools.cached_property
    def scoring(self) -> Loaded:
        """Returns the stage's outputs first, with nothing rounded to int8."""
        if not self._target.int8:
            return self.forward
        graph = Pass(self.graph.nodes, self.graph.outputs)
        return _load(replace(self._target, int8=False), *self._lower(graph, self.fed))

    def backward(self, seeded: Collection[ir.Value] | None = None) -> Backward | None:
        """The pass from these outputs, or from all. None if their gradients reach nothing."""
        seeded = self.derivative.seeds if seeded is None else seeded
        key = frozenset(seeded)
        if key not in self._backward:
            with self._target.forms():
                gradients = self.derivative.gradients(seeded)
            whole = self.graph.inputs if self._target.takes_rows else gradients
            rows = [v not in whole and g.meta.get("rows") for v, g in gradients.items()]
            parts = [each or [g] for each, g in zip(rows, gradients.values(), strict=True)]
            graph = self.derivative.backward([value for part in parts for value in part])
            given = {*self.fed, *self.derivative.saved, *self.derivative.seeds.values()}
            if not gradients:
                self._backward[key] = None
            else:
                nodes, inputs, outputs = self._lower(graph, given)
                nodes = saved_forms.restoring(nodes, self._forms)
                loaded = _load(self._target, nodes, saved_forms.kept(inputs, self._forms), outputs)
                self._backward[key] = Backward(list(gradients), list(map(bool, rows)), loaded)
        return self._backward[key]

    def memory(self, ruler: Ruler) -> StageMemory:
        seeds, inputs = self.derivative.seeds, self.graph.inputs
        for value, seed in seeds.items():
            ruler.alike(seed, value)
        passes = [ruler.held(self.forward.graph, inputs, set(map(name_of, self.saved)))]
        if self.scoring is not self.forward:
            passes.append(ruler.held(self.scoring.graph, inputs, set()))
        if backward := self.backward():
            passes.append(ruler.held(backward.loaded.graph, seeds.values(), set()))
        saved = ruler.total(set(self.saved).difference(inputs, self.graph.outputs))
        return StageMemory(saved, lambda extent, _: max(each.peak(extent) for each in passes))

    @functools.cached_property
    def _forms(self) -> dict[ir.Value, saved_forms.Form]:
        target, derivative, forward = self._target, self.derivative, self.graph.nodes
        if not (target.half or target.int8):
            return {}
        backward = derivative.backward(list(derivative.gradients(derivative.seeds).values())).nodes
        saved = [value for value in derivative.saved if value not in self.graph.outputs]
        if target.half is None:
            return saved_forms.in_blocks(forward, backward, saved, target.opset)
        chosen = mixed_precision.worth_narrowing(forward, backward, derivative.saved)
        return {v: saved_forms.in_half(v, target.half, target.opset) for v in chosen if v in saved}

    def _lower(
        self, graph: Pass, given: Collection[ir.Value]
    ) -> tuple[list[ir.Node], list[ir.Value], list[ir.Value]]:
        nodes = list(graph.nodes)
        # An output must be a node's, and each must be an array of its own.
        outputs: list[ir.Value] = []
        unclaimed = set(made_by(nodes))
        for value in graph.outputs:
            if value not in unclaimed:
                copy = ir.val(new_name("copy"), type=value.type, shape=value.shape)
                nodes.append(ir.node("Identity", [value], outputs=[copy]))
                value = copy
            unclaimed.discard(value)
            outputs.append(value)
        inputs = [value for value in free_values(nodes) if value in given]
        return self._target.lower(nodes), inputs, outputs


def _load(
    target: Target, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> Loaded:
    session, nodes = target.load(nodes, inputs, outputs)
    return Loaded(session, Pass(nodes, outputs))


def fed_to(graph: StageGraph) -> list[ir.Value]:
    """A session holds no copy of a weight: only the small constants that rules may read."""
    return [
        value
        for value in free_values(graph.nodes, graph.outputs)
        if value.const_value is None or known(value) is None
    ]


def signature_of(
    graph: StageGraph, seeded: Sequence[ir.Value], wrt: Sequence[ir.Value]
) -> Hashable:
    """Equal for two stages only if one's sessions compute the other."""
    free = free_values(graph.nodes, graph.outputs)
    fed = set(fed_to(graph))
    number = {value: index for index, value in enumerate([*free, *made_by(graph.nodes)])}
    symbols: dict[str, str] = {}

    def describe(value: ir.Value) -> Hashable:
        if (contents := known(value)) is not None:
            return value in fed, value.dtype, contents.shape, contents.tobytes()
        dims = dims_of(value)
        return str(value.type), dims and tuple(
            symbols.setdefault(d, f"n{len(symbols)}") if isinstance(d, str) else d for d in dims
        )

    def numbers(values: Sequence[ir.Value | None]) -> Hashable:
        return tuple(None if value is None else number.get(value) for value in values)

    nodes = tuple(
        (
            node.op_identifier(),
            numbers([*node.inputs, *reads(node), *node.outputs]),
            tuple(
                ir.serde.serialize_attribute(a).SerializeToString()
                for a in node.attributes.values()
            ),
        )
        for node in graph.nodes
    )
    roles = tuple(map(numbers, (graph.inputs, graph.outputs, seeded, wrt)))
    return tuple(map(describe, number)), nodes, roles
