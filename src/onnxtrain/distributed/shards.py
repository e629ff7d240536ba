"""Strategies under which a rank holds only a part of the parameters."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from onnxtrain.distributed.ranks import Ranks
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.store import Store
from onnxtrain.training.checkpoints import FILE_BYTES
from onnxtrain.training.step import Learner


class Shards(Ranks):
    """A rank's part of a parameter is a flat stretch of it, which may be empty."""

    is_sharded = True

    def adopt(self, learner: Learner) -> None:
        self._stores = Store({}), Store({})
        self._shapes = {name: array.shape for name, array in learner.network.parameters.items()}
        sizes = [array.nbytes for array in learner.network.parameters.values()]
        self._checkpointing = max(sizes, default=0) + min(FILE_BYTES, 2 * sum(sizes)) * self.leads
        self._spans: dict[str, slice] = {}
        self._copies: set[str] = set()
        """The parts that a lower rank has too."""
        super().adopt(learner)

    @property
    def stores(self) -> tuple[Store, Store]:
        return self._stores

    def shape(self, name: str, part: Array) -> tuple[int, ...]:
        return self._shapes.get(name, part.shape)

    def gather(self, name: str, part: Array) -> Array:
        if name not in self._spans:
            return part
        whole = np.zeros(self._shapes[name], part.dtype)
        if name not in self._copies:
            whole.reshape(-1)[self._spans[name]] = part
        dist.reduce(torch.from_dlpack(whole), 0)
        return whole if self.leads else part

    def scatter(self, name: str, part: Array, whole: Array | None) -> None:
        whole = self._broadcast(whole, self.shape(name, part), part.dtype)
        part[...] = whole.reshape(-1)[self._spans[name]] if name in self._spans else whole

    def _counted(self) -> Store:
        return Store({n: part for n, part in self.gradients.items() if n not in self._copies})

    def _with_exchanges(self, demand: Demand, during_steps: Callable[[Extent], float]) -> Demand:
        return dataclasses.replace(
            demand,
            exchanged=lambda extent: max(during_steps(extent), self._checkpointing),
            writing=demand.writing if self.leads else 0,
        )
