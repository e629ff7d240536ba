"""Fitting a job into a memory limit, by micro-batches, recomputing and streaming."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxtrain import machine
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.device_plan import Budget, DevicePlan
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.stage import Stage
from onnxtrain.units import show_bytes

USUAL_ROOM = 10**9
"""Activations take no more than this, or than a fraction of the weights, without a limit."""
_USUAL_FRACTION = 0.75

_MICRO_BATCH_TOKENS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_GPU_FACTOR = 8
"""A GPU gains from micro-batches this much larger."""
MICRO_BATCH_COST = 80
"""What a micro-batch costs beyond its tokens, in tokens: mostly reading the weights."""
_STREAMING_COST = 1.03
_FRAGMENTATION = 1.2
_RESERVE = 30 * 10**6
"""For code not yet run, threads' buffers, and pages that the system maps beside those asked for."""


@dataclass(frozen=True)
class Demand:
    """What a job needs beyond what the process holds already."""

    program: Program
    footprint: Footprint
    largest: Callable[[int], Sequence[Extent]]
    """Bounds on the micro-batches that so many tokens allow. The last is of a usual micro-batch."""
    most_tokens: int
    """A larger micro-batch would be no faster."""
    writing: int = 0
    """What writing the result takes, once the gradients and the optimizer's state are gone."""
    other_programs: Sequence[Program] = ()
    """These read the same weights, and keep nothing."""
    exchanged: Callable[[Extent], float] = lambda extent: 0
    """The buffers for what ranks send each other."""


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes. Only `slice_tokens` has any effect on results, through rounding."""

    limit: int
    expected: int
    slice_tokens: int
    """The most tokens in a micro-batch, under the name that run folders store."""
    room: int
    """For one micro-batch's activations. Stages are recomputed to stay within it."""
    recomputed: int
    """The most stages that any micro-batch recomputes."""
    stages: int
    streams: bool
    devices: dict[str, DevicePlan] = field(default_factory=dict)
    """For each GPU whose limit is known. The figures above are of the other stages."""

    def impose(self, demand: Demand, budgets: Sequence[Budget] = ()) -> None:
        rooms = [(_on_host(demand.footprint, budgets), self.room)]
        rooms += [(each.footprint, self.devices[str(each.device)].room) for each in budgets]
        for budget in budgets:
            budget.watch()

        def recomputed(inputs: Mapping[str, Array]) -> Sequence[Stage]:
            for budget in budgets:
                budget.trim()
            extent = demand.footprint.ruler.extent_of(inputs)
            return [
                stage
                for part, room in rooms
                for stage in part.optional[: _fewest(part.peaks(extent, self.slice_tokens), room)]
            ]

        demand.program.recomputed = recomputed
        for program in (demand.program, *demand.other_programs):
            program.after_stage = mapping.release if self.streams else lambda: None
            for stage in program.stages:
                stage.most_tokens = self.slice_tokens


def make_plan(
    demand: Demand,
    state: int,
    limit: int | None,
    kept_tokens: int | None = None,
    budgets: Sequence[Budget] = (),
) -> MemoryPlan:
    """The fastest plan within `limit`, or else within what is free.

    `state` is the bytes of gradients and optimizer state, which are not yet resident. A resumed
    run's `kept_tokens` stand if they fit, so that it rounds as it did.
    """
    gc.collect()
    mapping.release()
    held, so_far = machine.resident_bytes(), machine.peak_bytes()
    allowed = limit or held + machine.free_bytes()
    footprint = _on_host(demand.footprint, budgets)
    resident = demand.footprint.mapped
    usual = math.inf if limit else max(USUAL_ROOM, _USUAL_FRACTION * resident)
    weights = {False: resident}
    if mapping.CAN_RELEASE and resident:
        weights[True] = demand.footprint.largest_stage
        if not limit and resident > USUAL_ROOM:
            del weights[False]  # The system's cache holds them, and can give them up.
    options: list[tuple[tuple[bool, float], MemoryPlan]] = []
    least, fewest = math.inf, _MICRO_BATCH_TOKENS[0]
    for budget in budgets:
        if (need := budget.least(demand.largest(fewest), fewest)) > budget.limit:
            raise budget.too_little(need)
    most = demand.most_tokens * (1 if footprint.stages else _GPU_FACTOR)
    for tokens in (size for size in _MICRO_BATCH_TOKENS if size <= most or size == kept_tokens):
        extents = demand.largest(tokens)
        there = {str(each.device): own for each in budgets if (own := each.plan(extents, tokens))}
        if len(there) < len(budgets):
            continue
        peaks = np.max([footprint.peaks(extent, tokens) for extent in extents], axis=0)
        usual_tokens, exchanged = extents[-1].tokens, max(map(demand.exchanged, extents))
        for streams, mapped in weights.items():
            fixed = held + max(state, demand.writing) + mapped + exchanged + _RESERVE
            least = min(least, fixed + _FRAGMENTATION * peaks.min())
            room = min((allowed - fixed) / _FRAGMENTATION, max(usual, peaks.min()))
            if room < peaks.min():
                continue
            count = _fewest(peaks, room)
            expected = max(so_far, int(fixed + _FRAGMENTATION * peaks[count]))
            plan = MemoryPlan(
                allowed, expected, tokens, math.ceil(room), count, len(peaks) - 1, streams, there
            )
            parts: list[MemoryPlan | DevicePlan] = [plan, *there.values()]
            passes = 2 + sum(p.recomputed for p in parts) / max(1, sum(p.stages for p in parts))
            cost = passes * (1 + MICRO_BATCH_COST / usual_tokens) * _STREAMING_COST**streams
            options.append(((tokens != kept_tokens, cost), plan))
    if not options or (limit and so_far > limit):
        raise _too_little(allowed, max(least, so_far), given=limit is not None)
    return min(options, key=lambda option: (option[0], -option[1].slice_tokens))[1]


def _on_host(whole: Footprint, budgets: Sequence[Budget]) -> Footprint:
    """A GPU of unknown size counts as the host, whose memory it may well share."""
    devices = {each.device for each in budgets}
    return whole.part([s for s in whole.stages if s.device not in devices]) if budgets else whole


def _fewest(peaks: Array, room: float) -> int:
    fits = peaks <= room
    return int(np.argmax(fits) if fits.any() else peaks.argmin())


def _too_little(allowed: int, least: float, *, given: bool) -> OnnxTrainError:
    # Rounded well up, because what the process holds differs a little from one start to the next.
    enough = show_bytes(math.ceil(least * 1.01 / 1e7) * 1e7)
    have = f"--max-memory is {show_bytes(allowed)}" if given else f"{show_bytes(allowed)} is free"
    remedy = f"Pass --max-memory {enough}" + ("" if given else " to run it all the same")
    return OnnxTrainError(
        f"This job needs at least {enough} of memory, and {have}. "
        f"{remedy}, lower --max-length, or train fewer weights."
    )
