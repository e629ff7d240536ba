"""Each rank holds a share of every trained weight, and FSDP2 gathers one stage's at a time."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from onnxtrain.distributed.ranks import divide
from onnxtrain.distributed.shards import Shards
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.slices import Slice, Sums

_COPIES_IN_FLIGHT = 4
"""Of a gathered stage: its weights, their gradient, and what FSDP2 and the backend send from."""


class Zero3(Shards):
    def demand(self) -> Demand:
        largest = max(sum(unit.bytes for unit in self._units_of(n)) for n in self._readers())
        return self._with_exchanges(self.learner.demand(), lambda _: _COPIES_IN_FLIGHT * largest)

    def drop_gradients(self) -> None:
        super().drop_gradients()
        for unit in self._units.values():
            unit.drop_gradient()

    def _readers(self) -> list[Collection[str]]:
        programs = dict.fromkeys(map(self.learner.program, (True, False)))
        stages = [stage.parameter_names for program in programs for stage in program.stages]
        return [*stages, self.learner.finish_reads]

    def _place(self) -> None:
        """Weights that the same stages read form a unit, so a tied weight is one of its own."""
        initial, readers = self.learner.parameters, list(map(set, self._readers()))
        groups: dict[object, dict[str, Array]] = {}
        for name, array in initial.items():
            key = array.dtype, tuple(name in names for names in readers)
            groups.setdefault(key, {})[name] = array
        mesh = init_device_mesh(self.device.type, (self.size,))
        self._units: dict[str, _Unit] = {}
        for group in groups.values():
            unit = _Unit(group, mesh, self.device)
            self._units |= dict.fromkeys(group, unit)
            for name, (span, weights, gradient) in unit.parts().items():
                self._spans[name] = span
                self.parameters[name], self.gradients[name] = weights, gradient
                weights[...] = group[name].reshape(-1)[span]
                mapping.release()
        self.learner.hold(())
        for training in (True, False):
            self.learner.program(training).lend = self._lend

    def _units_of(self, names: Collection[str]) -> list["_Unit"]:
        return list(dict.fromkeys(self._units[name] for name in names))

    @contextlib.contextmanager
    def _lend(self, names: Collection[str], with_gradients: bool) -> Iterator[None]:
        units, learner = self._units_of(names), self.learner
        for unit in units:
            learner.parameters.update(unit.gather())
            if with_gradients:
                learner.gradients.update(unit.blank_gradients())
        yield
        # The views go first, since their memory is about to be freed.
        learner.parameters.clear()
        learner.gradients.clear()
        for unit in units:
            unit.release()

    def _run(self, rows: Sequence[Any], share: float | None, step: int) -> Array:
        learner, training = self.learner, share is not None
        own, program = divide(rows, self.size)[self.rank], learner.program(training)
        slices = list(learner.slices(own, share, (step, self.rank))) if own else []
        sums = np.zeros(len(learner.scores))
        most = int(self.from_all([len(slices)]).max())
        for each in slices:
            lent = dataclasses.replace(each, finish=functools.partial(self._finish, each, training))
            sums += lent.run(program, learner.parameters, learner.gradients if training else None)
        # This rank's share of each stage is needed for as long as any rank has a slice left.
        for _ in range(most - len(slices)):
            self._stand_by(program, training)
        return sums

    def _finish(
        self, each: Slice, training: bool, outputs: dict[str, Array]
    ) -> tuple[Sums, dict[str, Array]]:
        with self._lend(self.learner.finish_reads, training):
            return each.finish(outputs)

    def _stand_by(self, program: Program, training: bool) -> None:
        """Gather and release what a slice would, and compute nothing."""
        turns: list[tuple[Collection[str], bool]] = [
            *((stage.parameter_names, False) for stage in program.stages),
            (self.learner.finish_reads, training),
            *((s.parameter_names, True) for s in program.stages[::-1] if s.reached and training),
        ]
        for turn in turns:
            with self._lend(*turn):
                pass


class _Unit:
    """Some weights as one flat parameter, which FSDP2 shards."""

    def __init__(self, like: Mapping[str, Array], mesh: DeviceMesh, device: torch.device) -> None:
        self._shapes, self._device = {name: a.shape for name, a in like.items()}, device
        edges = [0, *itertools.accumulate(array.size for array in like.values())]
        self._places = dict(zip(like, itertools.pairwise(edges), strict=True))
        share = math.ceil(edges[-1] / mesh.size())
        self._start, self._size = share * mesh.get_rank(), share * mesh.size()
        self._dtype = next(iter(like.values())).dtype
        self.bytes = self._size * self._dtype.itemsize
        # The optimizer works on the host, so that is where the shards stay.
        offload = OffloadPolicy() if device.type == "cpu" else CPUOffloadPolicy(pin_memory=False)
        flat: Any = _Flat(self._size, getattr(torch, self._dtype.name))
        self._module: Any = fully_shard(
            flat, mesh=mesh, reshard_after_forward=False, offload_policy=offload
        )
        # A sum and not a mean: each rank's gradient already has the whole batch's scale.
        self._module.set_gradient_divide_factor(1.0)
        self._module.set_force_sum_reduction_for_comms(True)
        self._module.to_empty(device="cpu")
        self._shard: Any = self._module.flat
        self._shard.detach().zero_()
        self._shard.grad = torch.zeros_like(self._shard)
        self._gradient: Array | None = None

    def parts(self) -> dict[str, tuple[slice, Array, Array]]:
        """For each weight: which stretch this rank has, its values, and their gradient."""
        weights, gradient = (_host(t.detach().to_local()) for t in (self._shard, self._shard.grad))
        parts = {}
        for name, (start, end) in self._places.items():
            first, last = (min(max(at - self._start, 0), len(weights)) for at in (start, end))
            offset = max(0, self._start + first - start)
            span = slice(offset, offset + last - first)
            parts[name] = span, weights[first:last], gradient[first:last]
        return parts

    def gather(self) -> dict[str, Array]:
        self._module.unshard()
        return self._views(_host(self._module.flat.detach()))

    def blank_gradients(self) -> dict[str, Array]:
        self._gradient = np.zeros(self._size, self._dtype)
        return self._views(self._gradient)

    def release(self) -> None:
        """Add every rank's gradient, if there is one, to the shards. Then free the whole."""
        if self._gradient is not None:
            gradient, self._gradient = [torch.from_dlpack(self._gradient).to(self._device)], None
            self._module(gradient.pop).backward()
        self._module.reshard()

    def drop_gradient(self) -> None:
        self._shard.grad = None

    def _views(self, flat: Array) -> dict[str, Array]:
        return {
            n: flat[slice(*place)].reshape(self._shapes[n]) for n, place in self._places.items()
        }


class _Flat(torch.nn.Module):
    """FSDP2 reduces only what autograd hands it, so this gives autograd a finished gradient."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.flat = torch.nn.Parameter(torch.empty(size, dtype=dtype, device="meta"))

    def forward(self, take_gradient: Any) -> Any:
        return _Given.apply(self.flat, take_gradient)


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: torch.Tensor, take_gradient: Any) -> torch.Tensor:
        context.take_gradient = take_gradient  # Autograd copies a gradient that anyone else holds.
        return flat.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> Any:
        return context.take_gradient(), None


def _host(tensor: torch.Tensor) -> Array:
    """`Tensor.numpy` would pin the storage, which FSDP2 then could not free."""
    return np.from_dlpack(tensor.cpu())
