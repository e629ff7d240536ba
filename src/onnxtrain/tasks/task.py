"""What a task is, and what all tasks do alike."""

import abc
import functools
import pkgutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Corpus, Progress, Reading, Selection, Stored
from onnxtrain.data.formats import read_rows
from onnxtrain.data.records import Columns, Record
from onnxtrain.data.sources import files_of
from onnxtrain.export.report.findings import MOST_SCORED, Findings, no_room_for
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import LoRA
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.models.backbone import Backbone
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import Device
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.ruler import Extent
from onnxtrain.tasks import FOR_IMAGES, TASKS
from onnxtrain.training.step import Look, Strategy

Model = TypeVar("Model", bound=Decoder | Backbone)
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
    beta: float | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What is trained, and how. The default trains nothing, and only scores."""

    trainable: Sequence[str] = ()
    lora: LoRA | None = None
    seed: int = 0
    label_smoothing: float = 0.0
    beta: float | None = None
    batch_size: int = 1
    compute: Compute = field(default_factory=Compute)
    limits: Mapping[Device, int] = field(default_factory=dict)
    """The bytes that each GPU may use, where that is known."""

    @property
    def trains(self) -> bool:
        return bool(self.trainable or self.lora)


@dataclass(frozen=True)
class Peek:
    """The first rows of the data, and the columns that the user has named."""

    rows: Sequence[dict[str, Any]]
    named: Mapping[str, str]

    def has(self, *groups: Collection[str]) -> bool:
        """Whether the first row has a column from each group."""
        return all(not self.rows[0].keys().isdisjoint(names) for names in groups)


class Task(abc.ABC, Generic[Model, Example]):
    """A `Learner` for `training.step`. Rows are read, and the network is built, on first use."""

    opens: ClassVar[type[Decoder | Backbone]]
    makes: ClassVar[str]
    """What a message calls the result."""
    options: ClassVar[Collection[str]] = ()
    """Those that it takes, of the options that not every task does."""
    metrics: Sequence[str] = ("loss",)
    scored_together = 16
    micro_batch_tokens = 1024
    """The most that run at a time, unless one row has more. The memory plan may lower it."""
    compares_with_base = False
    """Whether the model can be scored before it is trained."""
    rounding_metric = "loss"
    """The score of `evaluate` that shows what rounding the weights has cost."""
    find = staticmethod(files_of)
    is_trial = False
    """Whether the steps are only timed, and change nothing."""

    def __init__(self, model: Model, reading: Reading, recipe: Recipe, observer: Observer) -> None:
        self.model: Model = model
        self.reading, self.recipe, self.observer = reading, recipe, observer
        self.corpus = Corpus(reading, self.read, self.find, observer)
        self.lr_scales: dict[str, float] = {}

    @staticmethod
    @abc.abstractmethod
    def defaults(model: Model) -> Defaults: ...

    @staticmethod
    def recognises(peek: Peek) -> bool:
        """Whether such rows can only be for this task. A model's usual task need not say."""
        return False

    @abc.abstractmethod
    def read(self, files: list[Path], progress: Progress) -> Stored[Example]: ...

    @abc.abstractmethod
    def first_row(self) -> dict[str, Any]:
        """`ids`, and `pieces` of `text` that are `supervised` or not; perhaps more."""

    @abc.abstractmethod
    def build(self) -> Network:
        """The model with its loss."""

    @abc.abstractmethod
    def micro_batches(self, rows: Sequence[Any], training: bool) -> Iterator[Feeds]:
        """Of the rows that `prepared` gives."""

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
    def evaluate(self, rows: Selection[Example], activity: str = "Scoring") -> dict[str, Any]:
        """The scores of the model as it is."""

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

    def seeds(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Feeds:
        return {LOSS: np.ones_like(outputs[LOSS])}

    @property
    def remembered(self) -> dict[str, Array]:
        return {}

    def prepared(self, rows: Sequence[Example], strategy: Strategy, look: Look) -> Sequence[Any]:
        return rows

    def results(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Iterable[tuple[Any, Array]]:
        raise NotImplementedError("Only a task that looks at its rows needs this.")

    def result_size(self, row: Any) -> int:
        raise NotImplementedError("Only a task that looks at its rows needs this.")

    def question_rows(self, path: Path) -> Iterator[Record]:
        notify, encoding = self.observer.notify, self.reading.encoding
        return read_rows(path, self.question_columns, notify, encoding=encoding, prose=True)

    def usual_rows(self) -> list[Any]:
        rows = self.corpus.train.spread(min(_USUAL_ROWS, self.recipe.batch_size))
        return [rows[index] for index in range(len(rows))]

    def footprint(self, training: bool) -> Footprint:
        return Footprint(self.network.program(training), self.sample)

    def demand(self) -> Demand:
        training, scoring = map(self.network.program, (True, False))
        footprint, most = self.footprint(training=True), type(self).micro_batch_tokens
        return Demand(training, footprint, self.largest, most, other_programs=[scoring])

    def validate(self, strategy: Strategy, rows: Selection[Example]) -> dict[str, float]:
        """The scores that a run logs, the loss first."""
        sums, count = np.zeros(len(self.metrics)), 0
        for group in rows.groups(self.scored_together * strategy.size, "Validating", self.observer):
            sums += strategy.score(group)
            count += self.count(group)
        return dict(zip(self.metrics, (sums / count).tolist(), strict=True))

    def check_deployed(self, tuned: Path, loss: float, limit: int | None) -> None:
        """Tell if the stock runtime falls short of this validation loss, where it may."""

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
        if because and self.recipe.trains:
            self.observer.notify(
                f"Rows are computed with their padding, which is slower: {because}."
            )


def task_named(name: str, folder: ModelFolder | None = None) -> type[Task[Any, Any]]:
    for_images = folder and name in FOR_IMAGES and folder.kind == "images"
    kind: type[Task[Any, Any]] = pkgutil.resolve_name((FOR_IMAGES if for_images else TASKS)[name])
    return kind
