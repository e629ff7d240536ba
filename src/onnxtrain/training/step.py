"""One training step, from rows to update.

    rows -> micro-batches -> forward, stage by stage, the loss last -> backward, in reverse
         -> gradients, added up in place -> clipping -> AdamW

`Strategy` does all of it in one process. The strategies in `distributed` override who runs which
rows or stages, and who holds which parameters.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from onnxtrain.arrays import Feeds, clear
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.loss_scale import LossScale
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Keep
from onnxtrain.training.optimizers import AdamW, limit_norm, squared_norm, step_by_norm

Json = TypeVar("Json")
MAX_GRAD_NORM = 1.0


class Learner(Protocol):
    """What a step needs of a task. A row is anything with `ids`."""

    metrics: Sequence[str]
    """What `tally` counts, the loss first."""

    @property
    def network(self) -> Network:
        """The parameters, their gradients, and a program whose output `loss` is a sum."""

    def count(self, rows: Sequence[Any]) -> int:
        """How many terms the rows add to that sum: their supervised tokens, say."""

    def micro_batches(self, rows: Sequence[Any], training: bool) -> Iterator[Feeds]:
        """The rows as the program's inputs, as many at a time as the memory plan allows."""

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        """Each metric's sum over a micro-batch."""

    def usual_rows(self) -> Sequence[Any]:
        """Some rows that stand for all, so that a pipeline can be balanced."""

    def footprint(self, training: bool) -> Footprint: ...

    def demand(self) -> Demand:
        """What the largest batch asks of memory."""


class Strategy:
    """With several ranks, all must make the same calls in the same order.

    `parameters` and `gradients` are this rank's part of each, which its optimizer updates.
    """

    rank, size = 0, 1
    is_sharded = False
    """Whether no rank holds all the parameters."""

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
        clear(self.gradients.values())
        with abandonable():  # So far only gradients change.
            loss = self.accumulate(rows, number - 1)
        self.network.require_unchanged()
        norm = math.sqrt(self.from_all([squared_norm(self._counted())]).sum())
        limit_norm(self.gradients, norm, MAX_GRAD_NORM)
        scale = {"loss_scale": self.scale.value} if self.scale else {}
        # A norm that is not finite is an error, but in fp16, where the step is only skipped.
        updated, lr = step_by_norm(optimizer, norm)
        return {
            "step": number,
            "loss": loss if math.isfinite(loss) else None,
            "grad_norm": norm if updated else None,
            "lr": lr,
            "seconds": round(time.perf_counter() - began, 6),
            "tokens": sum(len(row.ids) for row in rows),
            **scale,
            **({} if updated else {"skipped": True}),
        }

    def accumulate(self, rows: Sequence[Any], seed: int) -> float:
        """Add the gradient of the rows' mean loss, and return that loss. `seed` is dropout's."""
        # Every term has the whole batch's weight, so no way to divide the rows changes the result.
        weight = 1 / self.learner.count(rows)
        return weight * float(self.from_all(self._run(rows, weight, seed))[:, 0].sum())

    def score(self, rows: Sequence[Any]) -> Array:
        """Each metric's sum, without dropout, label smoothing or int8."""
        return np.asarray(self.from_all(self._run(rows, None, 0)).sum(0))

    def _run(self, rows: Sequence[Any], weight: float | None, seed: int) -> Array:
        """This rank's part of the work, and of the sums. Without a `weight` it only scores."""
        sums = np.zeros(len(self.learner.metrics))
        for feeds in self._micro_batches(rows, weight is not None, seed, self.rank):
            sums += self._forward_and_backward(feeds, weight)
        return sums

    def _micro_batches(self, rows: Sequence[Any], training: bool, *seeds: int) -> Iterator[Feeds]:
        self.network.reseed(*seeds)
        for inputs in self.learner.micro_batches(rows, training) if rows else ():
            yield self.network.feeds(inputs, training)

    def _forward_and_backward(self, feeds: Feeds, weight: float | None) -> Sequence[float]:
        """A stage is about a layer, with an ONNX graph for each pass."""
        network, training = self.network, weight is not None
        mode, keep = network.mode(training), Keep.ACTIVATIONS if training else Keep.NOTHING
        # The tape holds what each stage saved, or only its inputs if it is to be recomputed.
        outputs, tape = mode.program.forward(feeds, network.parameters, keep)
        mode.take_statistics(outputs, network.buffers)
        if training:
            seeds = {LOSS: np.full_like(outputs[LOSS], weight)}
            mode.program.backward(tape, seeds, network.parameters, into=network.gradients)
        return self.learner.tally(feeds, outputs)

    # What follows is trivial in one process.

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder."""
        return self.rank == 0

    @property
    def scale(self) -> LossScale | None:
        return self.network.compute.scale

    def demand(self) -> Demand:
        return self.learner.demand()

    def drop_gradients(self) -> None:
        self.gradients.clear()
        self.network.gradients.clear()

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
        """Set `parameters` and `gradients`."""
        self.network.hold()
        self.parameters, self.gradients = self.network.parameters, self.network.gradients

    def _counted(self) -> dict[str, Array]:
        """This rank's gradients, less those that another counts."""
        return self.gradients
