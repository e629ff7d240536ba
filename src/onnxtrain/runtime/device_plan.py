"""Fitting a GPU's stages into its own memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import Device
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.session import shrink_arena
from onnxtrain.units import show_bytes

_FRAGMENTATION = 1.3
_UPDATE = 3
"""An update makes a weight and its moments anew, and takes this many times their room to do so."""


@dataclass(frozen=True)
class DevicePlan:
    """As in `MemoryPlan`."""

    limit: int
    expected: int
    room: int
    recomputed: int
    stages: int


class Budget:
    """A GPU's limit, and the footprint of the stages that it has."""

    def __init__(self, device: Device, limit: int, whole: Footprint) -> None:
        self.device, self.limit = device, limit
        self.footprint = whole.part([stage for stage in whole.stages if stage.device == device])
        self._fixed = self.footprint.held + _UPDATE * self.footprint.largest_trained
        self._least_free = 0.0

    def watch(self) -> None:
        """Before the GPU holds anything of ours."""
        shrink_arena(self.device)
        self._least_free = (self.device.free_bytes() or 0) - self.limit

    def trim(self) -> None:
        """Once the arena's spare pieces take the GPU over its limit."""
        if (free := self.device.free_bytes()) is not None and free < self._least_free:
            shrink_arena(self.device)

    def least(self, extents: Sequence[Extent], tokens: int) -> float:
        return self._fixed + _FRAGMENTATION * float(self._peaks(extents, tokens).min())

    def plan(self, extents: Sequence[Extent], tokens: int) -> DevicePlan | None:
        peaks, room = self._peaks(extents, tokens), (self.limit - self._fixed) / _FRAGMENTATION
        if room < peaks.min():
            return None
        count = int(np.argmax(peaks <= room))
        expected = int(self._fixed + _FRAGMENTATION * peaks[count])
        return DevicePlan(self.limit, expected, math.ceil(room), count, len(self.footprint.stages))

    def too_little(self, least: float) -> OnnxTrainError:
        return OnnxTrainError(
            f"This job needs at least {show_bytes(math.ceil(least / 1e6) * 1e6)} on {self.device}, "
            f"which has {show_bytes(self.limit)} for it. Pass --device {self.device},cpu to leave "
            "the rest to the CPU, lower --max-length, or train fewer weights."
        )

    def _peaks(self, extents: Sequence[Extent], tokens: int) -> Array:
        return np.asarray(np.max([self.footprint.peaks(each, tokens) for each in extents], axis=0))


def budgets_of(limits: Mapping[Device, int], whole: Footprint) -> list[Budget]:
    budgets = (Budget(device, limit, whole) for device, limit in limits.items())
    return [each for each in budgets if each.footprint.stages]


def relieved(
    compute: Compute, budgets: Sequence[Budget], extents: Sequence[Extent], tokens: int
) -> Compute | None:
    """With fewer weights on the first GPU that lacks room for such a micro-batch, if any does."""
    for budget in budgets if compute.room else ():
        whole = budget.footprint
        if budget.least(extents, tokens) > budget.limit:
            parts = (whole.part(whole.stages[:end]) for end in range(len(whole.stages) - 1, 0, -1))
            smaller = (Budget(budget.device, budget.limit, part) for part in parts)
            fitting = (b.footprint.held for b in smaller if b.least(extents, tokens) <= b.limit)
            room = min(next(fitting, -1), whole.held - 1)
            return replace(compute, room={**compute.room, budget.device: room})
    return None
