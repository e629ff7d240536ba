"""One training step, from rows to update.

    rows -> micro-batches -> forward, stage by stage, the loss last -> backward, in reverse
         -> gradients, added up in place -> clipping -> AdamW

`Strategy` does all of it in one process. The strategies in `distributed` override who runs which
rows or stages, and who holds which parameters.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.loss_scale import LossScale
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Keep
from onnxtrain.runtime.store import Store
from onnxtrain.training.optimizers import AdamW, limit_norm, squared_norm, step_by_norm

Json = TypeVar("Json")
MAX_GRAD_NORM = 1.0
ROWS = "rows"
"""Among a micro-batch's feeds, and no input of the graph: its rows, for the task's own use."""
Look = Callable[[Sequence[Any]], list[Array]]
"""Gives each row's result, from a forward pass alone."""


class Learner(Protocol):
    """What a step needs of a task. A row is anything with `ids`."""

    metrics: Sequence[str]
    """What `tally` counts, the loss first."""

    @property
    def network(self) -> Network:
        """The parameters, their gradients, and the program."""

    @property
    def remembered(self) -> dict[str, Array]:
        """What the task has computed once, and a checkpoint is to keep."""

    def count(self, rows: Sequence[Any]) -> int:
        """How many terms the rows add to the loss: their supervised tokens, say."""

    def prepared(self, rows: Sequence[Any], strategy: "Strategy", look: Look) -> Sequence[Any]:
        """The rows, with whatever their loss needs to know from a first pass. Most need none."""

    def micro_batches(self, rows: Sequence[Any], training: bool) -> Iterator[Feeds]:
        """The rows as the program's inputs, as many at a time as the memory plan allows."""

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        """Each metric's sum over a micro-batch."""

    def seeds(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Feeds:
        """The gradient of that sum of losses, for the program's outputs."""

    def results(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Iterable[tuple[Any, Array]]:
        """Rows, each with its result or with a term of it."""

    def result_size(self, row: Any) -> int: ...

    def usual_rows(self) -> Sequence[Any]:
        """Some rows that stand for all, so that a pipeline can be balanced."""

    def footprint(self, training: bool) -> Footprint: ...

    def demand(self) -> Demand:
        """What the largest batch asks of memory."""


@dataclass(frozen=True)
class Pass:
    """One way through some rows. `note` sees each micro-batch's feeds and outputs."""

    training: bool
    note: Callable[[Feeds, Mapping[str, Array]], object]
    seed: int = 0
    """Dropout's."""
    weight: float | None = None
    """Of each term of the loss. Without one there is no backward pass."""

    @property
    def keep(self) -> Keep:
        if self.weight is not None:
            return Keep.ACTIVATIONS
        return Keep.ARITHMETIC if self.training else Keep.NOTHING

    def weighted(self, seeds: Feeds) -> Feeds:
        return {name: np.asarray(dy * (self.weight or 0)) for name, dy in seeds.items()}


class Strategy:
    """With several ranks, all must make the same calls in the same order.

    `stores` has this rank's part of the parameters and of the gradients, for its optimizer.
    """

    rank, size = 0, 1
    is_sharded = False
    """Whether no rank holds all the parameters."""
    exchanges = False
    """Whether it reads the parameters' arrays on the host, which so cannot stay on a GPU."""

    def adopt(self, learner: Learner) -> None:
        self.learner, self.network = learner, learner.network
        self._place()

    def step(
        self,
        optimizer: AdamW,
        rows: Sequence[Any],
        number: int,
        abandonable: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> dict[str, Any]:
        """Make the update with this `number` from a batch. Returns its line of the log."""
        began = time.perf_counter()
        _, gradients = self.stores
        gradients.clear()
        with abandonable():  # So far only gradients change.
            means = self.accumulate(rows, number - 1)
        self.network.require_unchanged()
        norm = math.sqrt(self.from_all([squared_norm(self._counted())]).sum())
        limit_norm(gradients, norm, MAX_GRAD_NORM)
        scale = {"loss_scale": self.scale.value} if self.scale else {}
        # A norm that is not finite is an error, but in fp16, where the step is only skipped.
        updated, lr = step_by_norm(optimizer, norm)
        return {
            "step": number,
            **{name: mean if math.isfinite(mean) else None for name, mean in means.items()},
            "grad_norm": norm if updated else None,
            "lr": lr,
            "seconds": round(time.perf_counter() - began, 6),
            "tokens": sum(len(row.ids) for row in rows),
            **scale,
            **({} if updated else {"skipped": True}),
        }

    def accumulate(self, rows: Sequence[Any], seed: int) -> dict[str, float]:
        """Add the gradient of the rows' mean loss, and return each metric's mean."""
        # Every term has the whole batch's weight, so no way to divide the rows changes the result.
        weight = 1 / self.learner.count(rows)
        sums = self._tallied(rows, True, seed, weight)
        return dict(zip(self.learner.metrics, (weight * sums).tolist(), strict=True))

    def score(self, rows: Sequence[Any]) -> Array:
        """Each metric's sum, without dropout, label smoothing or int8."""
        return self._tallied(rows, False, 0, None)

    def look(self, rows: Sequence[Any], training: bool = False, seed: int = 0) -> list[Array]:
        """Each row's result as a vector, on every rank."""
        edges = np.cumsum([0, *map(self.learner.result_size, rows)])
        sums = np.zeros(edges[-1])
        own = {id(row): sums[a:b] for row, a, b in zip(rows, edges, edges[1:], strict=False)}

        def note(feeds: Feeds, outputs: Mapping[str, Array]) -> None:
            for row, result in self.learner.results(feeds, outputs):
                own[id(row)] += result.reshape(-1)

        self._run(rows, Pass(training, note, seed))
        return np.split(self.from_all(sums).sum(0), edges[1:-1])

    def _tallied(
        self, rows: Sequence[Any], training: bool, seed: int, weight: float | None
    ) -> Array:
        learner, sums = self.learner, np.zeros(len(self.learner.metrics))

        def note(feeds: Feeds, outputs: Mapping[str, Array]) -> None:
            sums[...] += learner.tally(feeds, outputs)

        rows = learner.prepared(rows, self, lambda some: self.look(some, training, seed))
        self._run(rows, Pass(training, note, seed, weight))
        return np.asarray(self.from_all(sums).sum(0))

    def _run(self, rows: Sequence[Any], work: Pass) -> None:
        """This rank's part of the work."""
        for feeds in self._micro_batches(rows, work, self.rank):
            self._forward_and_backward(feeds, work)

    def _micro_batches(self, rows: Sequence[Any], work: Pass, part: int) -> Iterator[Feeds]:
        self.network.reseed(work.seed, part)
        for inputs in self.learner.micro_batches(rows, work.training) if rows else ():
            yield self.network.feeds(inputs, work.training)

    def _forward_and_backward(self, feeds: Feeds, work: Pass) -> None:
        """A stage is about a layer, with an ONNX graph for each pass."""
        network, mode = self.network, self.network.mode(work.training)
        # The tape holds what each stage saved, or only its inputs if it is to be recomputed.
        outputs, tape = mode.program.forward(feeds, network.weights, work.keep)
        work.note(feeds, outputs)
        if work.weight is not None:
            mode.take_statistics(outputs, network.buffers)
            seeds = work.weighted(self.learner.seeds(feeds, outputs))
            mode.program.backward(tape, seeds, network.weights, into=network.sums)

    # What follows is trivial in one process.

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder."""
        return self.rank == 0

    @property
    def stores(self) -> tuple[Store, Store]:
        return self.network.weights, self.network.sums

    @property
    def parameters(self) -> dict[str, Array]:
        return self.stores[0].on_host()

    @property
    def gradients(self) -> dict[str, Array]:
        return self.stores[1].on_host()

    @property
    def scale(self) -> LossScale | None:
        return self.network.compute.scale

    def demand(self) -> Demand:
        return self.learner.demand()

    def drop_gradients(self) -> None:
        self.stores[1].discard()
        self.network.sums.discard()

    def from_all(self, numbers: Sequence[float] | Array) -> Array:
        """A row of numbers for each rank."""
        return np.array([numbers], np.float64)

    def from_leader(self, work: Callable[[], Json]) -> Json:
        """Only the leader does the work. Every rank gets its result, or its error."""
        return work()

    def shape(self, name: str, part: Array) -> tuple[int, ...]:
        """Of the whole array. `part` is laid out like the parameter `name`, if there is one."""
        return part.shape

    def gather(self, name: str, part: Array) -> Array:
        """The whole array, of use on the leader only."""
        return part

    def scatter(self, name: str, part: Array, whole: Array | None) -> None:
        """Fill each rank's part from the leader's whole array."""
        part[...] = whole

    def _place(self) -> None:
        """Fill the `stores`."""
        self.network.hold()

    def _counted(self) -> Store:
        """This rank's gradients, less those that another counts."""
        return self.stores[1]
