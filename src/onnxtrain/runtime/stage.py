"""One stage's two passes. Stages that differ only in their weights share their sessions."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxtrain.arrays import Rows
from onnxtrain.autodiff.derivative import Derivative, Pass
from onnxtrain.autodiff.driver import is_float
from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.expression import new_name
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import bodies, free_values, is_random, made_by, reads
from onnxtrain.runtime.devices import on_host
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.target import Target
from onnxtrain.runtime.weights import Weight
from onnxtrain.transforms import half, saved_forms
from onnxtrain.transforms.stages import StageGraph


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
        self.fed = _fed(graph)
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
            gradients = self.derivative.gradients(seeded)
            rows = [v not in self.graph.inputs and g.meta.get("rows") for v, g in gradients.items()]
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

    @functools.cached_property
    def _forms(self) -> dict[ir.Value, saved_forms.Form]:
        target, derivative, forward = self._target, self.derivative, self.graph.nodes
        if not (target.half or target.int8):
            return {}
        backward = derivative.backward(list(derivative.gradients(derivative.seeds).values())).nodes
        saved = [value for value in derivative.saved if value not in self.graph.outputs]
        if target.half is None:
            return saved_forms.in_blocks(forward, backward, saved, target.opset)
        chosen = half.worth_narrowing(forward, backward, derivative.saved)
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


class Stage:
    """A template, with this stage's own weights and its own names for what enters and leaves."""

    def __init__(
        self,
        graph: StageGraph,
        seeded: Collection[ir.Value],
        live: Collection[ir.Value],
        target: Target,
        templates: dict[Hashable, Template],
    ) -> None:
        fed = _fed(graph)
        seeds = [value for value in graph.outputs if value in seeded]
        wrt = [value for value in fed if value in live]
        key = target.device, _signature(graph, seeds, wrt)
        if key not in templates:
            templates[key] = Template(graph, seeds, wrt, target)
        self.template = template = templates[key]
        theirs, ours = [*template.fed, *template.graph.outputs], [*fed, *graph.outputs]
        self._own = dict(zip(theirs, ours, strict=True))
        self._variables = {
            name_of(their): name_of(our)
            for their, our in zip(template.fed, fed, strict=True)
            if our.const_value is None
        }
        self._weights = {
            name_of(their): Weight.of(our.const_value)
            for their, our in zip(template.fed, fed, strict=True)
            if our.const_value is not None
        }
        self.input_names = [name_of(value) for value in graph.inputs]
        self.output_names = [name_of(value) for value in graph.outputs]
        self.parameter_names = [n for n in self._variables.values() if n not in self.input_names]
        self.reached = [self._own[value] for value in template.derivative.reached]
        self.blocked = bool(template.derivative.blockers)
        self.graph, self.device = graph, target.device
        self.repeatable = not any(map(is_random, graph.nodes))
        """Whether a second forward pass gives what the first did."""
        self._label = self.output_names[-1]

    def load(self) -> Counter[str]:
        """Create the sessions now, so that a fault shows early. Returns what the CPU must run."""
        backward = self.template.backward()
        left = self.template.forward.left_to_cpu()
        return left + backward.loaded.left_to_cpu() if backward else left

    def forward(
        self, values: Mapping[str, Array], *, save: bool, exact: bool = False
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The outputs, and what `backward` needs. `values` has the inputs and the parameters.

        An `exact` pass rounds nothing to int8, and cannot save.
        What either pass returns may lie on the device: see `on_host`.
        """
        loaded = self.template.scoring if exact else self.template.forward
        session, feeds = loaded.session, self._feeds(values)
        names = session.output_names[: len(self.output_names)]
        wanted = session.output_names if save else names
        results = session.run(feeds, wanted, stay=wanted, counted_as=(self._label, "forward"))
        outputs = {our: results[their] for our, their in zip(self.output_names, names, strict=True)}
        results |= feeds
        kept = map(name_of, self.template.saved if save else [])
        return outputs, {name: results[name] for name in kept}

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
    ) -> dict[str, Array | Rows]:
        """The gradients of inputs and parameters, from those of any of the outputs."""
        seeds = self.template.derivative.seeds
        dys = {v: gradients[name] for v in seeds if (name := name_of(self._own[v])) in gradients}
        backward = self.template.backward(dys)
        if backward is None:
            return {}
        feeds = self._feeds(parameters) | dict(saved)
        feeds |= {name_of(seeds[value]): dy for value, dy in dys.items()}
        session = backward.loaded.session
        found = session.run(feeds, stay=session.output_names, counted_as=(self._label, "backward"))
        results = iter(found.values())
        return {
            name_of(self._own[value]): (
                Rows(on_host(next(results)), on_host(next(results))) if sparse else next(results)
            )
            for value, sparse in zip(backward.reached, backward.sparse, strict=True)
        }

    def _feeds(self, values: Mapping[str, Array]) -> dict[str, Any]:
        variables = self._variables.items()
        return self._weights | {their: values[our] for their, our in variables if our in values}


def _fed(graph: StageGraph) -> list[ir.Value]:
    """A session holds no copy of a weight: only the small constants that rules may read."""
    return [
        value
        for value in free_values(graph.nodes, graph.outputs)
        if value.const_value is None or known(value) is None
    ]


def _signature(graph: StageGraph, seeded: Sequence[ir.Value], wrt: Sequence[ir.Value]) -> Hashable:
    """Equal for two stages only if one's sessions compute the other."""
    free = free_values(graph.nodes, graph.outputs)
    fed = set(_fed(graph))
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
