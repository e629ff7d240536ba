"""Each rank holds a shard of every trained weight, and FSDP2 gathers one stage's at a time."""

import contextlib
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
from onnxtrain.training.step import Pass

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
        programs = dict.fromkeys(map(self.network.program, (True, False)))
        return [stage.parameter_names for program in programs for stage in program.stages]

    def _place(self) -> None:
        """Weights that the same stages read form a unit, so a tied weight is one of its own."""
        initial, readers = self.network.parameters, list(map(set, self._readers()))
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
        self.network.hold(())
        for training in (True, False):
            self.network.program(training).lend = self._lend

    def _units_of(self, names: Collection[str]) -> list["_Unit"]:
        return list(dict.fromkeys(self._units[name] for name in names))

    @contextlib.contextmanager
    def _lend(self, names: Collection[str], with_gradients: bool) -> Iterator[None]:
        units, network = self._units_of(names), self.network
        for unit in units:
            network.parameters.update(unit.gather())
            if with_gradients:
                network.gradients.update(unit.blank_gradients())
        yield
        # The views go first, since their memory is about to be freed.
        network.parameters.clear()
        network.gradients.clear()
        for unit in units:
            unit.release()

    def _run(self, rows: Sequence[Any], work: Pass) -> None:
        micro_batches = list(
            self._micro_batches(divide(rows, self.size)[self.rank], work, self.rank)
        )
        most, goes_back = int(self.from_all([len(micro_batches)]).max()), work.weight is not None
        for feeds in micro_batches:
            self._forward_and_backward(feeds, work)
        # This rank's shard of each stage is needed for as long as any rank has work left.
        stages = self.network.program(work.training).stages
        turns = [(stage, False) for stage in stages]
        turns += [(stage, True) for stage in stages[::-1] if stage.reached and goes_back]
        for stage, with_gradients in turns * (most - len(micro_batches)):
            with self._lend(stage.parameter_names, with_gradients):
                pass


class _Unit:
    """Some weights as one flat parameter, which FSDP2 shards."""

    def __init__(self, like: Mapping[str, Array], mesh: DeviceMesh, device: torch.device) -> None:
        self._shapes, self._device = {name: a.shape for name, a in like.items()}, device
        edges = [0, *itertools.accumulate(array.size for array in like.values())]
        self._places = dict(zip(like, itertools.pairwise(edges), strict=True))
        shard = math.ceil(edges[-1] / mesh.size())
        self._start, self._size = shard * mesh.get_rank(), shard * mesh.size()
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
