"""Fitting a job into a memory limit, by slicing, recomputing and streaming."""

import gc
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxtrain import machine
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.footprint import Extent, Footprint
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.stage import Stage

USUAL_TOKENS = 1024
"""A larger slice is no faster."""
USUAL_ROOM = 10**9
"""Activations take no more than this, or than a share of the weights, unless a limit is given."""
_USUAL_SHARE = 0.75

_SLICES = (16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)
SLICE_COST = 80
"""What a slice costs beyond its tokens, in tokens: mostly dequantizing or reading the weights."""
_STREAMING_COST = 1.03
_FRAGMENTATION = 1.2
_RESERVE = 30 * 10**6
"""For code not yet run, threads' buffers, and pages that the system maps beside those asked for."""
_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


@dataclass(frozen=True)
class Demand:
    """What a job needs beyond what the process holds already."""

    program: Program
    footprint: Footprint
    largest: Callable[[int], Sequence[Extent]]
    """Bounds on the slices that so many tokens allow. The last is of a usual slice."""
    other_weights: Mapping[ir.Value, int] = field(default_factory=dict)
    """Mapped weights that are read in one go, outside the footprint's stages."""
    writing: int = 0
    """What writing the result takes, once the gradients and the optimizer's state are gone."""
    most_tokens: int = USUAL_TOKENS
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
    room: int
    """For one slice's activations. Stages are recomputed as far as needed to stay within it."""
    recomputed: int
    """The most stages that any slice recomputes."""
    stages: int
    streams: bool

    def impose(self, demand: Demand) -> None:
        footprint = demand.footprint

        def recomputed(inputs: Mapping[str, Array]) -> Sequence[Stage]:
            peaks = footprint.peaks(footprint.extent_of(inputs), self.slice_tokens)
            return footprint.optional[: _fewest(peaks, self.room)]

        demand.program.recomputed = recomputed
        for program in (demand.program, *demand.other_programs):
            program.after_stage = mapping.release if self.streams else lambda: None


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
    resident = sum({**footprint.mapped, **demand.other_weights}.values())
    usual = math.inf if limit else max(USUAL_ROOM, _USUAL_SHARE * resident)
    weights = {False: resident}
    if mapping.CAN_RELEASE and resident:
        weights[True] = max(footprint.largest_stage, sum(demand.other_weights.values()))
        if not limit and resident > USUAL_ROOM:
            del weights[False]  # The system's cache holds them, and can give them up.
    options: list[tuple[tuple[bool, float], MemoryPlan]] = []
    least = math.inf
    for tokens in (size for size in _SLICES if size <= demand.most_tokens or size == kept_tokens):
        extents = demand.largest(tokens)
        peaks = np.max([footprint.peaks(extent, tokens) for extent in extents], axis=0)
        usual_slice, exchanged = extents[-1].tokens, max(map(demand.exchanged, extents))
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
            cost = passes * (1 + SLICE_COST / usual_slice) * _STREAMING_COST**streams
            options.append(((tokens != kept_tokens, cost), plan))
    if not options or (limit and so_far > limit):
        raise _too_little(allowed, max(least, so_far), given=limit is not None)
    return min(options, key=lambda option: (option[0], -option[1].slice_tokens))[1]


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?)b?", text.strip().lower())
    if not found or not (size := int(float(found[1]) * _UNITS[found[2] + "b"])):
        raise OnnxTrainError(f'--max-memory "{text}" is not a size. Write it like 500MB or 2.5GB.')
    return size


def show_bytes(size: float) -> str:
    return (
        f"{size / 1e6:.0f}MB" if size < 1e9 else f"{size / 1e9:.2f}".rstrip("0").rstrip(".") + "GB"
    )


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
