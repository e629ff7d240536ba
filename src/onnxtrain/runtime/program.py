"""A graph as a chain of stages, and the schedule that runs them forwards and backwards."""

import contextlib
import copy
import enum
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Rows
from onnxtrain.autodiff.driver import (
    Blocker,
    backpropagate,
    blocked,
    cut_off,
    require_tensors,
    seedable,
    varying,
)
from onnxtrain.errors import GradientError, OnnxTrainError
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.inference import require_known_operators
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import OWN_STAGE, downstream, made_by, nodes_for
from onnxtrain.ops.selection import unrounded
from onnxtrain.partition import stages as staging
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.device_loss import DeviceLossStage
from onnxtrain.runtime.device_math import added
from onnxtrain.runtime.devices import on_host
from onnxtrain.runtime.loss_stage import LossStage
from onnxtrain.runtime.stage import Stage, held_by
from onnxtrain.runtime.store import Store
from onnxtrain.runtime.template import Template

Lend = Callable[[Collection[str], bool], AbstractContextManager[object]]
"""Makes the named parameters present for a while, and their gradients too if asked."""


class Keep(enum.Enum):
    """What a forward pass keeps for the backward pass."""

    NOTHING = enum.auto()
    """And nothing is rounded to int8."""
    ARITHMETIC = enum.auto()
    """Nothing, but it rounds as a pass that trains does."""
    ACTIVATIONS = enum.auto()


@dataclass
class Tape:
    """What one forward pass kept, by stage. The backward pass uses it up."""

    stages: list[dict[str, Array]]
    recomputed: Collection[Stage]
    """These kept only their inputs, and run forward again just before their backward pass."""


class Program:
    """Computes `outputs` from `inputs` in a prepared model, and gradients for `wrt`.

    Any other input of the graph is a parameter: the caller passes it to both passes. A memory plan
    sets `recomputed`, which picks the stages that keep only their inputs, and `after_stage`.
    Ranks that divide the parameters set `lend`.
    """

    def __init__(
        self,
        model: ir.Model,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        wrt: Collection[ir.Value],
        compute: Compute | None = None,
        notices: Sequence[str] = (),
    ) -> None:
        self._compute, self._given_notices = compute or Compute(), notices
        self.recomputed: Callable[[Mapping[str, Array]], Collection[Stage]] = lambda inputs: ()
        self.after_stage: Callable[[], None] = lambda: None
        self.lend: Lend = lambda names, gradients: contextlib.nullcontext()
        self.inputs, self.opset = inputs, model.opset_imports[""]
        self._outputs, self._origin = outputs, model.meta.get("origin") or "The model"
        require_tensors(wrt)
        self._opsets = dict(model.opset_imports)
        self._nodes = nodes_for(outputs, set(inputs), pace=model.graph)
        self._graphs = staging.cut(self._nodes, set(inputs), outputs, staging.STAGE_WEIGHTS)
        self._graphs = self._at_least(self._compute.parts)
        self._live = varying(self._nodes, wrt)
        self.refusal: GradientError | None = None
        self.output_names = [name_of(value) for value in outputs]
        self._open = seeded = seedable(outputs, self._live)
        self._differentiate()
        self._barred: set[str] = set()
        if any(stage.blocked for stage in self.stages):
            blockers = self._blockers(seeded, wrt)
            self.refusal = blocked(blockers, self._origin)
            # An output beyond a blocker does no harm until it is given a gradient.
            beyond = downstream(self._nodes, made_by(b.holder or b.node for b in blockers))
            if beyond.issuperset(seeded):
                raise self.refusal
            self._barred = {name_of(value) for value in beyond.intersection(seeded)}
            self._open = [value for value in seeded if value not in beyond]
            self._differentiate()
        self._seeded = {name_of(value) for value in seeded}
        self._wrt = {name_of(value) for value in wrt}
        require_known_operators(self._nodes, self._origin)
        self._load()

    def cut_into(self, count: int) -> None:
        """Have at least this many stages, by making them smaller if need be."""
        if (graphs := self._at_least(count)) is not self._graphs:
            self._graphs = graphs
            self._differentiate()
            self._load()

    def move(self, compute: Compute) -> None:
        """Place the stages anew. Their frozen weights leave the devices with them."""
        self._compute = compute
        self._differentiate()
        self._load()

    def crossing(self, cut: int) -> list[ir.Value]:
        """What the stages before the cut make for those after it, or for the caller."""
        wanted = {*self._outputs, *(v for stage in self.stages[cut:] for v in stage.graph.inputs)}
        return [v for stage in self.stages[:cut] for v in stage.graph.outputs if v in wanted]

    def part(self, start: int, end: int | None) -> "Program":
        """These stages alone. They take the inputs, and what crosses into them."""
        part = copy.copy(self)
        part.stages = self.stages[start:end]
        part._wrt = self._wrt.union(map(name_of, self.crossing(start)))
        if end is not None:
            part.output_names = list(map(name_of, self.crossing(end)))
            part._seeded = set(part.output_names)
        return part

    def require_gradients(self, values: Collection[ir.Value]) -> None:
        """Fail unless a gradient reaches each of these values."""
        if missed := [value for value in values if value not in self.reached]:
            raise self.refusal or cut_off(self._nodes, missed)

    def forward(
        self, inputs: Mapping[str, Array], parameters: Mapping[str, Array], keep: Keep
    ) -> tuple[dict[str, Array], Tape]:
        keeps = keep is Keep.ACTIVATIONS
        values, tape = dict(inputs), Tape([], self.recomputed(inputs) if keeps else ())
        last_reader = {name: stage for stage in self.stages for name in stage.input_names}
        for stage in self.stages:
            save = keeps and bool(stage.reached) and stage not in tape.recomputed
            with self.lend(stage.parameter_names, False):
                given = _over(values, parameters)
                outputs, saved = stage.forward(given, save=save, exact=keep is Keep.NOTHING)
            if stage in tape.recomputed:
                saved = {name: values[name] for name in stage.input_names}
            tape.stages.append(saved)
            for name in stage.input_names:
                if last_reader[name] is stage and name not in self.output_names:
                    del values[name]
            values |= outputs
            self.after_stage()
        return {name: on_host(values[name]) for name in self.output_names}, tape

    def backward(
        self,
        tape: Tape,
        output_gradients: Mapping[str, Array],
        parameters: Mapping[str, Array],
        into: Store | dict[str, Array],
        *,
        again: bool = False,
    ) -> dict[str, Array]:
        """Add gradients to those arrays of `into` that have their names, and return the rest.

        The pass uses the tape up, unless it is to run `again`.
        """
        into = into if isinstance(into, Store) else Store(into)
        kept = list(tape.stages) if again else tape.stages
        if self.refusal and not self._barred.isdisjoint(output_gradients):
            raise self.refusal
        pending = {name: dy for name, dy in output_gradients.items() if name in self._seeded}
        scale = self._compute.scale.value if self._compute.scale else 1.0
        pending = _times(pending, scale)
        for stage in reversed(self.stages):
            saved = kept.pop()
            arrived = {name: pending.pop(name) for name in stage.output_names if name in pending}
            if not stage.reached:
                continue
            with self.lend(stage.parameter_names, True):
                if arrived:
                    if stage in tape.recomputed:
                        saved = stage.forward(_over(saved, parameters), save=True)[1]
                    found = stage.backward(parameters, saved, arrived, again=again)
                    _accumulate(found, parameters, into, pending, 1 / scale)
                    del found
            self.after_stage()
        return _times({n: on_host(g) for n, g in pending.items() if n in self._wrt}, 1 / scale)

    def _at_least(self, count: int) -> list[staging.StageGraph]:
        least, graphs = staging.STAGE_WEIGHTS, self._graphs
        while len(graphs) < count:
            if not (least := least // 2):
                raise OnnxTrainError(
                    f"{self._origin} has room for {len(graphs)} stages, which is too few for "
                    f"{count} ranks or devices. Use fewer."
                )
            graphs = staging.cut(self._nodes, set(self.inputs), self._outputs, least)
        return graphs

    def _differentiate(self) -> None:
        templates: dict[Hashable, Template] = {}
        self.stages: list[Stage] = []
        self.reached = set(self._open)
        sizes = list(map(staging.weight_count, self._graphs))
        devices = self._compute.place(sizes, list(map(held_by, self._graphs)))
        for graph, device in reversed(list(zip(self._graphs, devices, strict=True))):
            target = self._compute.target(self._opsets, device)
            given = graph, self.reached, self._live, target
            is_loss = graph.nodes and OWN_STAGE in graph.nodes[-1].meta
            loss = DeviceLossStage if device.is_gpu else LossStage
            stage = loss(*given) if is_loss else Stage(*given, templates)
            self.stages.insert(0, stage)
            self.reached.update(stage.reached)

    def _load(self) -> None:
        left = ((each.device, each.load()) for each in self.stages)
        self.notices = [*self._compute.notices(left), *self._given_notices]
        """What will not run as it was asked to."""
        if self._compute.int8:
            self.notices += unrounded(self._nodes)

    def _blockers(self, seeded: Collection[ir.Value], wrt: Collection[ir.Value]) -> list[Blocker]:
        # A shared template knows only its first stage's nodes, so this walks the whole graph.
        builder = Builder(self.opset)
        seeds = [(value, Tensor(builder, value)) for value in seeded]
        return backpropagate(builder, self._nodes, seeds, wrt)[1]


def _over(values: dict[str, Array], parameters: Mapping[str, Array]) -> Mapping[str, Array]:
    return ChainMap(values, cast(dict[str, Array], parameters))  # Nothing writes to it.


def _accumulate(
    found: Mapping[str, Array | Rows],
    parameters: Mapping[str, Array],
    into: Store,
    pending: dict[str, Any],
    factor: float,
) -> None:
    """Only what goes `into` a parameter's gradient is multiplied by the factor."""
    sums = {}
    for name, partial in found.items():
        if isinstance(partial, Rows) and name in into and name not in into.homes:
            values = partial.values * factor if factor != 1 else partial.values
            Rows(partial.indices, values).add_to(into[name])
            continue
        whole = partial.dense(parameters[name].shape) if isinstance(partial, Rows) else partial
        if name in into:
            sums[name] = whole
        else:
            pending[name] = added(pending[name], whole) if name in pending else whole
    into.add(sums, factor)


def _times(arrays: dict[str, Array], factor: float) -> dict[str, Array]:
    if factor == 1:
        return arrays
    with np.errstate(over="ignore", invalid="ignore"):  # The optimizer looks for overflow.
        return {name: np.asarray(array * factor) for name, array in arrays.items()}
