"""What a task is, and what all tasks do alike."""

import abc
import functools
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Corpus, Progress, Reading, Selection, Stored
from onnxtrain.data.records import Columns
from onnxtrain.export.report.findings import MOST_SCORED, Findings, no_room_for
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import LoRA
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.encoder import Encoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.ruler import Extent
from onnxtrain.tasks import TASKS
from onnxtrain.training.step import Strategy

Model = TypeVar("Model", Decoder, Encoder)
Example = TypeVar("Example")
_USUAL_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """For the options that the user leaves out."""

    train: str
    lr: float
    lora_lr: float
    batch_size: int
    max_length: int


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What is trained, and how. The default trains nothing, and only scores."""

    trainable: Sequence[str] = ()
    lora: LoRA | None = None
    seed: int = 0
    label_smoothing: float = 0.0
    batch_size: int = 1
    compute: Compute = field(default_factory=Compute)


class Task(abc.ABC, Generic[Model, Example]):
    """A `Learner` for `training.step`. Rows are read, and the network is built, on first use."""

    opens: ClassVar[type[Decoder | Encoder]]
    options: ClassVar[Collection[str]] = ()
    """Those that it takes, of the options that not every task does."""
    metrics: Sequence[str] = ("loss",)
    scored_together = 16
    micro_batch_tokens = 1024
    """The most that run at a time, unless one row has more. The memory plan may lower it."""
    compares_with_base = False
    """Whether the model can be scored before it is trained."""

    def __init__(self, model: Model, reading: Reading, recipe: Recipe, observer: Observer) -> None:
        self.model: Model = model
        self.reading, self.recipe, self.observer = reading, recipe, observer
        self.corpus = Corpus(reading, self.read, observer)
        self.lr_scales: dict[str, float] = {}

    @staticmethod
    @abc.abstractmethod
    def defaults(model: Model) -> Defaults: ...

    @abc.abstractmethod
    def read(self, files: list[Path], progress: Progress) -> Stored[Example]: ...

    @abc.abstractmethod
    def first_row(self) -> dict[str, Any]:
        """`ids`, and `pieces` of `text` that are `supervised` or not; perhaps more."""

    @abc.abstractmethod
    def build(self) -> Network:
        """The model with its loss."""

    @abc.abstractmethod
    def micro_batches(self, rows: Sequence[Example], training: bool) -> Iterator[Feeds]: ...

    @abc.abstractmethod
    def sample(self, lengths: Sequence[int]) -> Feeds:
        """A micro-batch of rows of these lengths, for its sizes alone."""

    @abc.abstractmethod
    def largest(self, most_tokens: int) -> Sequence[Extent]:
        """Bounds on the micro-batches that this limit allows. The last is a usual one's."""

    @abc.abstractmethod
    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        """Fill the folder with what deploys."""

    @abc.abstractmethod
    def findings(self, tuned: ModelFolder, rows: Selection[Example]) -> Findings:
        """What the report shows of the deployed model."""

    @property
    @abc.abstractmethod
    def question_columns(self) -> Columns:
        """Those of a table whose rows have no answers."""

    @abc.abstractmethod
    def question(self, fields: dict[str, Any]) -> Any:
        """What `answers` takes for such a row."""

    @abc.abstractmethod
    def answers(self, questions: Iterable[Any], most_tokens: int) -> Iterator[dict[str, Any]]:
        """Those of the model as it is, on the stock runtime."""

    @abc.abstractmethod
    def follow(self, tuned: ModelFolder | None) -> None:
        """Before an export: take what the rows taught from what the run shipped, if it has."""

    @functools.cached_property
    def network(self) -> Network:
        return self.build()

    def rows(self) -> tuple[Selection[Example], Selection[Example] | None]:
        """To train on, and to validate on."""
        train = self.corpus.train
        assert self.network  # It may learn from the training rows what others may hold.
        return train, self.corpus.valid

    def count(self, rows: Sequence[Example]) -> int:
        return len(rows)

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        return [float(outputs[LOSS])]

    def usual_rows(self) -> list[Example]:
        rows = self.corpus.train.spread(min(_USUAL_ROWS, self.recipe.batch_size))
        return [rows[index] for index in range(len(rows))]

    def footprint(self, training: bool) -> Footprint:
        return Footprint(self.network.program(training), self.sample)

    def demand(self) -> Demand:
        training, scoring = map(self.network.program, (True, False))
        footprint, most = self.footprint(training=True), type(self).micro_batch_tokens
        return Demand(training, footprint, self.largest, most, other_programs=[scoring])

    def evaluate(self, rows: Selection[Example], activity: str = "Scoring") -> dict[str, Any]:
        """The metrics of the model as it is."""
        strategy = Strategy()
        strategy.learner, strategy.network = self, self.network
        return self.means(strategy.score, rows, activity)

    def means(
        self,
        score: Callable[[list[Example]], Array],
        rows: Selection[Example],
        activity: str,
        ranks: int = 1,
    ) -> dict[str, float]:
        """`score` gives each metric's sum over some rows."""
        sums, count = np.zeros(len(self.metrics)), 0
        for group in rows.groups(self.scored_together * ranks, activity, self.observer):
            sums += score(group)
            count += self.count(group)
        return dict(zip(self.metrics, (sums / count).tolist(), strict=True))

    def findings_on(
        self, tuned: Path, valid: Selection[Example] | None, limit: int | None
    ) -> Findings:
        """For the training rows if there are no others, and only if `limit` leaves room."""
        found = no_room_for(tuned.iterdir(), limit) or self.findings(
            ModelFolder.at(tuned), valid or self.corpus.train
        )
        return replace(found, held_out=bool(valid))

    def findings_seconds(self, rows: Selection[Example], pace: float, limit: int | None) -> float:
        """About how long `findings` takes, if scoring a row takes `pace`."""
        return pace * min(len(rows), MOST_SCORED)

    def _notify_padding(self, because: str | None) -> None:
        if because and (self.recipe.trainable or self.recipe.lora):
            self.observer.notify(
                f"Rows are computed with their padding, which is slower: {because}."
            )


def task_named(name: str) -> type[Task[Any, Any]]:
    kind: type[Task[Any, Any]] = pkgutil.resolve_name(TASKS[name])
    return kind
