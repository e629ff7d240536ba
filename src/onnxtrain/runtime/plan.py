"""Fitting a job into a memory limit, by micro-batches, recomputing and streaming."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxtrain import machine
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.stage import Stage
from onnxtrain.units import show_bytes

USUAL_ROOM = 10**9
"""Activations take no more than this, or than a fraction of the weights, without a limit."""
_USUAL_FRACTION = 0.75

_MICRO_BATCH_TOKENS = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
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

    def impose(self, demand: Demand) -> None:
        footprint = demand.footprint

        def recomputed(inputs: Mapping[str, Array]) -> Sequence[Stage]:
            peaks = footprint.peaks(footprint.ruler.extent_of(inputs), self.slice_tokens)
            return footprint.optional[: _fewest(peaks, self.room)]

        demand.program.recomputed = recomputed
        for program in (demand.program, *demand.other_programs):
            program.after_stage = mapping.release if self.streams else lambda: None
            for stage in program.stages:
                stage.most_tokens = self.slice_tokens


def make_plan(
    demand: Demand, state: int, limit: int | None, kept_tokens: int | None = None
) -> MemoryPlan:
    """The fastest plan within `limit`, or else within what is free.

    `state` is the bytes of gradients and optimizer state, which are not yet resident. A resumed
    run's `kept_tokens` stand if they fit, so that it rounds as it did.
    """
    gc.collect()
    mapping.release()
    held, so_far = machine.resident_bytes(), machine.peak_bytes()
    allowed = limit or held + machine.free_bytes()
    footprint = demand.footprint
    resident = footprint.mapped
    usual = math.inf if limit else max(USUAL_ROOM, _USUAL_FRACTION * resident)
    weights = {False: resident}
    if mapping.CAN_RELEASE and resident:
        weights[True] = footprint.largest_stage
        if not limit and resident > USUAL_ROOM:
            del weights[False]  # The system's cache holds them, and can give them up.
    options: list[tuple[tuple[bool, float], MemoryPlan]] = []
    least = math.inf
    for tokens in (
        size for size in _MICRO_BATCH_TOKENS if size <= demand.most_tokens or size == kept_tokens
    ):
        extents = demand.largest(tokens)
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
                allowed, expected, tokens, math.ceil(room), count, len(peaks) - 1, streams
            )
            passes = 2 + count / max(1, plan.stages)
            cost = passes * (1 + MICRO_BATCH_COST / usual_tokens) * _STREAMING_COST**streams
            options.append(((tokens != kept_tokens, cost), plan))
    if not options or (limit and so_far > limit):
        raise _too_little(allowed, max(least, so_far), given=limit is not None)
    return min(options, key=lambda option: (option[0], -option[1].slice_tokens))[1]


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
