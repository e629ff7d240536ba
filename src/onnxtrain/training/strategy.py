"""Who computes which rows, and who holds which parameters."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from onnxtrain.graph.storage import Array
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.loss_scale import LossScale
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.slices import Slice
from onnxtrain.training.optimizers import squared_norm

Parallel = Literal["data", "zero3", "pipeline"]
Json = TypeVar("Json")


class Learner(Protocol):
    """A model with its loss. A row is anything with `ids`."""

    parameters: dict[str, Array]
    gradients: dict[str, Array]
    buffers: dict[str, Array]
    compute: Compute
    scores: Sequence[str]
    """What a slice's sums are of."""
    finish_reads: Collection[str]
    """The parameters that a slice's `finish` reads."""

    def finish_cost(self) -> float:
        """The time of `finish`, as the number of weights in layers that would take as long."""

    def hold(self, names: Collection[str] | None = None) -> None:
        """Make these parameters, or all, ready to train, and let go of the others."""

    def program(self, training: bool) -> Program: ...

    def footprint(self, training: bool) -> Footprint: ...

    def demand(self) -> Demand:
        """What the largest batch asks of memory."""

    def count(self, rows: Sequence[Any]) -> int:
        """How many terms the rows add to the mean loss."""

    def slices(
        self, rows: Sequence[Any], share: float | None, draw: Sequence[int]
    ) -> Iterator[Slice]:
        """`share` is each term's weight in the gradient, if one is wanted. `draw` seeds dropout."""


class Strategy:
    """One process does everything. With several ranks, all must make the same calls in order.

    `parameters` and `gradients` are this rank's part of each, which its optimizer updates.
    """

    rank, size = 0, 1
    is_sharded = False
    """Whether no rank holds all the parameters."""

    def adopt(self, learner: Learner) -> None:
        self.learner = learner
        learner.hold()
        self.parameters, self.gradients = learner.parameters, learner.gradients

    @property
    def leads(self) -> bool:
        """Only the leader reads and writes the run's folder."""
        return self.rank == 0

    @property
    def scale(self) -> LossScale | None:
        return self.learner.compute.scale

    def demand(self) -> Demand:
        return self.learner.demand()

    def accumulate(self, rows: Sequence[Any], step: int) -> float:
        """Add the gradient of the rows' mean loss, and return that loss."""
        share = 1 / self.learner.count(rows)
        return share * float(self.from_all(self._run(rows, share, step))[:, 0].sum())

    def score(self, rows: Sequence[Any]) -> Array:
        """The sum of each of the learner's scores."""
        return np.asarray(self.from_all(self._run(rows, None, 0)).sum(0))

    def gradient_norm(self) -> float:
        return float(np.sqrt(self.from_all([squared_norm(self._counted())]).sum()))

    def drop_gradients(self) -> None:
        self.gradients.clear()
        self.learner.gradients.clear()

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

    def _counted(self) -> dict[str, Array]:
        """This rank's gradients, less those that another counts."""
        return self.gradients

    def _run(self, rows: Sequence[Any], share: float | None, step: int) -> Array:
        """This rank's part of the work, and of the sums."""
        learner, training = self.learner, share is not None
        program, gradients = learner.program(training), learner.gradients if training else None
        sums = np.zeros(len(learner.scores))
        for each in learner.slices(rows, share, (step, self.rank)) if rows else ():
            sums += each.run(program, learner.parameters, gradients)
        return sums
