"""Each rank has some of the stages, and micro-batches flow through them, in 1F1B order."""

import dataclasses
import itertools
import math
import operator
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from onnxtrain.arrays import Feeds
from onnxtrain.distributed.ranks import PATIENCE, divide
from onnxtrain.distributed.shards import Shards
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.sizes import Sizes
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.partition.cuts import even_cuts, stage_cost
from onnxtrain.runtime.plan import MICRO_BATCH_COST, Demand
from onnxtrain.runtime.program import Program, Tape
from onnxtrain.runtime.ruler import Extent, terms_of
from onnxtrain.training.step import Learner, Pass

_MICRO_BATCHES_A_RANK = 8
"""In one run of the schedule, which holds a buffer for each micro-batch."""
_HEADER = 256
"""Bytes for what safetensors says of one array, but for its name."""


class Pipeline(Shards):
    def demand(self) -> Demand:
        whole, own = self.learner.demand(), self._legs[True]
        in_flight = self.size - self.rank
        demand = dataclasses.replace(
            whole,
            program=own.program,
            footprint=whole.footprint.part(own.program.stages, in_flight),
            other_programs=[self._legs[False].program],
        )
        buffers = _MICRO_BATCHES_A_RANK * self.size + 2 * in_flight
        return self._with_exchanges(demand, lambda extent: buffers * sum(own.capacities(extent)))

    def _place(self) -> None:
        learner, network = self.learner, self.network
        training = _Leg(learner, True, self.rank, self.size)
        same = network.program(False) is network.program(True)
        self._legs = {
            True: training,
            False: training if same else _Leg(learner, False, self.rank, self.size),
        }
        read = {name for leg in self._legs.values() for name in leg.parameter_names}
        empty = {name: np.empty(0, array.dtype) for name, array in network.parameters.items()}
        holders = self.from_all([name in read for name in empty]).T
        network.hold(read)
        self._shared: dict[str, dist.ProcessGroup] = {}
        groups: dict[tuple[int, ...], Any] = {}
        for (name, nothing), holds in zip(empty.items(), holders, strict=True):
            self.parameters[name] = network.parameters.get(name, nothing).reshape(-1)
            self.gradients[name] = network.gradients.get(name, nothing).reshape(-1)
            self._spans[name] = slice(self.parameters[name].size)
            if len(ranks := tuple(np.flatnonzero(holds).tolist())) > 1:
                if ranks not in groups:
                    groups[ranks] = dist.new_group(list(ranks), timeout=PATIENCE)
                if name in read:
                    self._shared[name] = groups[ranks]
                if self.rank != ranks[0]:
                    self._copies.add(name)

    def _run(self, rows: Sequence[Any], work: Pass) -> None:
        micro_batches = (
            feeds
            for number, group in enumerate(self._groups(rows))
            for feeds in self._micro_batches(group, work, number)
        )
        while wave := list(itertools.islice(micro_batches, _MICRO_BATCHES_A_RANK * self.size)):
            self._flow(wave, work)
        for name, group in self._shared.items() if work.weight is not None else ():
            self._add_up(self.gradients[name], group)

    def _groups(self, rows: Sequence[Any]) -> list[list[Any]]:
        """More of them keep the ranks busier, but each costs a pass over the weights.

        The other ranks wait while the first enters and the last leaves, so those are half as large.
        """

        def tapered(count: int) -> list[list[Any]]:
            halves = [[], *divide(rows, 2 * count), []]
            return list(filter(None, map(operator.add, halves[::2], halves[1::2])))

        def duration(groups: list[list[Any]]) -> float:
            times = [sum(len(row.ids) for row in group) + MICRO_BATCH_COST for group in groups]
            return sum(times) + (times[0] + times[-1]) / 2 + max(0, self.size - 2) * max(times)

        counts = range(1, min(len(rows) + 1, _MICRO_BATCHES_A_RANK * self.size))
        return min([[list(rows)], *map(tapered, counts)], key=duration)

    def _flow(self, micro_batches: list[Feeds], work: Pass) -> None:
        leg, training = self._legs[work.training], work.weight is not None
        capacities = np.max(
            [leg.capacities(leg.ruler.extent_of(each)) for each in micro_batches], 0
        ).tolist()
        entering, leaving = (torch.empty(size // 4, device="meta") for size in capacities)
        count = max(len(micro_batches), self.size)  # The schedule takes no fewer.
        runner = _Runner(self.learner, leg, micro_batches, work, capacities)
        stage = PipelineStage(
            runner,
            self.rank,
            self.size,
            self.device,
            input_args=entering[None].requires_grad_(training),
            output_args=leaving[None].requires_grad_(training),
        )
        schedule: Any = (
            Schedule1F1B(stage, count, lambda output, _: output.sum(), scale_grads=False)
            if training
            else ScheduleGPipe(stage, count)
        )
        # The feeds do not travel: every rank makes them from the rows.
        tokens = torch.zeros(count, len(entering) if self.leads else 1, device=self.device)
        first = [tokens.requires_grad_(training)] if self.leads else []
        schedule.step(*first, target=tokens.detach(), return_outputs=False)


class _Leg:
    """One rank's stages."""

    def __init__(self, learner: Learner, training: bool, rank: int, size: int) -> None:
        whole = learner.network.program(training)
        whole.cut_into(size)
        usual = next(learner.micro_batches(learner.usual_rows(), training))
        sizes = Sizes.of(whole.inputs, usual, whole.opset)
        costs = [stage_cost(s.graph, sizes) * (2 if s.reached else 1) + 1 for s in whole.stages]
        cuts = even_cuts(np.cumsum([0, *costs]), range(1, len(costs)), size)
        start, end = [0, *cuts, None][rank : rank + 2]
        assert start is not None
        self.is_last = end is None
        self.program: Program = whole.part(start, end)
        self.parameter_names = {n for stage in self.program.stages for n in stage.parameter_names}
        self.ruler = learner.footprint(training).ruler
        self._crossing = [whole.crossing(start), [] if end is None else whole.crossing(end)]

    def capacities(self, extent: Extent) -> list[int]:
        """Bytes for what enters and what leaves. The neighbours must arrive at the same."""
        sizes = []
        for values in self._crossing:
            headers = sum(_HEADER + 6 * len(name_of(value)) for value in values)
            foreseen = round(float(self.ruler.total(values) @ terms_of(extent)))
            sizes.append(4 * math.ceil((_HEADER + headers + foreseen + foreseen // 4) / 4))
        return sizes


class _Runner(torch.nn.Module):
    """A leg as the schedule sees it: one buffer in and one out, for each micro-batch in turn."""

    def __init__(
        self,
        learner: Learner,
        leg: _Leg,
        micro_batches: list[Feeds],
        work: Pass,
        sizes: list[int],
    ) -> None:
        super().__init__()
        self._learner, self._leg, self._micro_batches = learner, leg, iter(micro_batches)
        self._work = work
        self._entering, self._leaving = sizes
        self._waiting: deque[tuple[Tape, dict[str, Array]] | None] = deque()

    def forward(self, buffer: torch.Tensor) -> Any:
        return _Through.apply(buffer, self)

    def advance(self, buffer: torch.Tensor) -> torch.Tensor:
        program, work, waiting = self._leg.program, self._work, None
        outputs: dict[str, Array] = {}
        if (feeds := next(self._micro_batches, None)) is not None:
            values = feeds | _unpack(buffer)
            outputs, tape = program.forward(values, self._learner.network.parameters, work.keep)
            seeds: dict[str, Array] = {}
            if self._leg.is_last:
                work.note(feeds, outputs)
                if work.weight is not None:
                    seeds = work.weighted(self._learner.seeds(feeds, outputs))
                outputs = {}
            waiting = tape, seeds
        self._waiting.append(waiting)
        return _pack(outputs, self._leaving).to(buffer.device)

    def retreat(self, buffer: torch.Tensor) -> torch.Tensor:
        network, gradients = self._learner.network, {}
        if (waiting := self._waiting.popleft()) is not None:
            tape, seeds = waiting
            seeds = seeds if self._leg.is_last else _unpack(buffer)
            gradients = self._leg.program.backward(
                tape, seeds, network.parameters, network.gradients
            )
        return _pack(gradients, self._entering).to(buffer.device)


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, buffer: torch.Tensor, runner: _Runner) -> torch.Tensor:
        context.runner = runner
        return runner.advance(buffer)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return context.runner.retreat(*gradients), None


def _pack(arrays: Mapping[str, Array], capacity: int) -> torch.Tensor:
    """A length and a safetensors file, as the float tensor of fixed size that a schedule takes."""
    buffer = np.zeros(capacity, np.uint8)
    if arrays:
        contents = safetensors.numpy.save({n: np.require(a, None, "C") for n, a in arrays.items()})
        if 8 + len(contents) > capacity:
            raise OnnxTrainError(
                f"The sizes of {listing(arrays, 3)} do not follow from the rows' lengths, so they "
                "cannot cross a pipeline. Use --parallel zero3."
            )
        buffer[:8].view("<i8")[0] = len(contents)
        buffer[8 : 8 + len(contents)] = np.frombuffer(contents, np.uint8)
    return torch.from_numpy(buffer.view(np.float32)[None])


def _unpack(buffer: torch.Tensor) -> dict[str, Array]:
    contents = buffer.detach().cpu().numpy().reshape(-1).view(np.uint8)
    length = int(contents[:8].view("<i8")[0])
    return safetensors.numpy.load(contents[8 : 8 + length].tobytes()) if length else {}
