"""Where a program's stages run, and in which precision."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxtrain.choices import Precision
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.ops import library
from onnxtrain.runtime.device_support import matmuls_on, require_right_results
from onnxtrain.runtime.devices import CPU, Device, device_named
from onnxtrain.runtime.loss_scale import LossScale
from onnxtrain.runtime.target import Target

_HALVES = {"fp32": None, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "int8": None}
_USABLE = 0.9
"""Of a GPU's free memory. Its libraries take some more as they are first used."""


@dataclass(frozen=True)
class Compute:
    """The devices take equal parts of the model, in order. One may be named several times.

    With `room`, each of those devices takes what fits instead, and the last device the rest.
    """

    devices: tuple[Device, ...] = (CPU,)
    precision: Precision = "fp32"
    scale: LossScale | None = field(default=None, compare=False)
    stock: bool = False
    """Whether to load no native kernels, as an oracle for them and a bundle must not."""
    room: Mapping[Device, float] = field(default_factory=dict, compare=False)
    """Bytes for weights and the optimizer's state."""

    @classmethod
    def named(cls, device: str | Sequence[str], precision: Precision) -> "Compute":
        if precision not in _HALVES:
            raise OnnxTrainError(f'The precision "{precision}" is none of {listing(_HALVES)}.')
        names = device.split(",") if isinstance(device, str) else device
        if not isinstance(names, Sequence) or not names:
            raise OnnxTrainError(f'`device` is {device!r}. Pass a name such as "cpu", or a list.')
        scale = LossScale() if precision == "fp16" else None
        compute = cls(tuple(map(device_named, names)), precision, scale)
        if precision == "int8" and (because := compute.int8_obstacle):
            raise OnnxTrainError(f"The precision int8 cannot be used: {because}. Use fp32.")
        for each in compute.devices:
            if each.is_plug_in:
                require_right_results(each)
        return compute

    @property
    def int8(self) -> bool:
        return self.precision == "int8"

    @property
    def int8_obstacle(self) -> str | None:
        if others := [device for device in self.devices if device != CPU]:
            return f"it runs only on the CPU, and not on {others[0]}"
        return library.absence()

    @property
    def kernels(self) -> str | None:
        """The instruction set of the native kernels, if any device runs them."""
        found = library.kernels() if CPU in self.devices else None
        return found.name if found else None

    @property
    def fuses(self) -> bool:
        """Whether the whole model runs on native kernels, so that it pays to fuse for them."""
        return self.int8_obstacle is None and not self.stock

    @property
    def half(self) -> ir.DataType | None:
        return _HALVES[self.precision]

    @property
    def parts(self) -> int:
        """The fewest stages that give each device one."""
        return 1 if self.room else len(list(itertools.groupby(self.devices)))

    def target(self, opsets: Mapping[str, int], device: Device) -> Target:
        is_native = device == CPU and not self.stock and library.kernels() is not None
        # A GPU adds up whole tables faster than the host could take the rows from it.
        takes_rows = not (device.is_gpu or self.stock)
        return Target(opsets, device, self.half, self.int8, is_native, takes_rows)

    def limits(self, given: Mapping[str, int]) -> dict[Device, int]:
        """The bytes that each GPU may use: what is `given` for it, or else most of what is free."""
        named = {device_named(name): size for name, size in given.items()}
        for device in named.keys() - {CPU, *(each for each in self.devices if each.is_gpu)}:
            raise OnnxTrainError(
                f"--max-memory names {device}, which is not a GPU of --device. Add it, or drop it."
            )
        free = {each: each.free_bytes() for each in self.devices if each not in named}
        usual = {each: int(_USABLE * size) for each, size in free.items() if size is not None}
        return {each: size for each, size in (usual | named).items() if each.is_gpu}

    def filling(self, limits: Mapping[Device, int]) -> "Compute":
        """With room for all the GPUs before a last CPU, if their limits are known."""
        *gpus, last = self.devices
        is_plain = last == CPU and len(set(gpus)) == len(gpus) and set(gpus) <= limits.keys()
        return replace(self, room={each: limits[each] for each in gpus}) if is_plain else self

    def place(
        self, sizes: Sequence[float], held: Sequence[Mapping[ir.Value, int]] = ()
    ) -> list[Device]:
        """A device for each stage, given the stages' sizes and their weights' bytes."""
        if self.room:
            return self._filled(held)
        runs = [(device, len(list(run))) for device, run in itertools.groupby(self.devices)]
        before = np.cumsum([0, *sizes]) / (sum(sizes) or 1)
        placed: list[Device] = []
        fractions = np.cumsum([count for _, count in runs]) / len(self.devices)
        for later, (device, _), fraction in zip(
            range(len(runs))[::-1], runs, fractions, strict=True
        ):
            ends = range(len(placed) + 1, len(sizes) - later + 1)
            end = ends[np.abs(before[ends] - fraction).argmin()] if later else len(sizes)
            placed += [device] * (end - len(placed))
        return placed

    def _filled(self, held: Sequence[Mapping[ir.Value, int]]) -> list[Device]:
        placed: list[Device] = []
        for device, room in self.room.items():
            own: dict[ir.Value, int] = {}
            for weights in held[len(placed) :]:
                own |= weights
                if sum(own.values()) > room:
                    break
                placed.append(device)
        return placed + [self.devices[-1]] * (len(held) - len(placed))

    def notices(self, left_to_cpu: Iterable[tuple[Device, Counter[str]]]) -> list[str]:
        """What will not run as it was asked to."""
        totals: dict[Device, Counter[str]] = {}
        for device, operators in left_to_cpu:
            totals.setdefault(device, Counter()).update(operators)
        lines = [
            f"{device} leaves these nodes to the CPU: "
            + ", ".join(f"{count} {operator}" for operator, count in operators.most_common())
            + "."
            for device, operators in totals.items()
            if operators
        ]
        lines += [
            f"{device} may be the same GPU as {device.kind}:0, since its plug-in picks one itself."
            for device in dict.fromkeys(self.devices)
            if device.is_plug_in and device.index
        ]
        if CPU in self.devices and not self.stock and (notice := library.notice()):
            lines.append(notice)
        return lines + [
            f"{device} has no {self.precision} kernels, so it computes in fp32 and keeps the "
            f"saved activations in {self.precision}."
            for device in dict.fromkeys(self.devices)
            if self.half and not matmuls_on(device, self.half)
        ]
