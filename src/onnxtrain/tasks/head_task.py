"""Tasks that end in a head, with a loss for each row or each word."""

import abc
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.data.columns import known_columns, unlabelled_columns
from onnxtrain.data.corpus import Progress
from onnxtrain.data.labelled import Example as Encoded
from onnxtrain.data.records import Columns
from onnxtrain.data.tokenizer import encodable
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import Findings
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import LABELS, SMOOTHING, WEIGHTS, cross_entropy, name_as_loss
from onnxtrain.losses.cross_entropy import targets as class_targets
from onnxtrain.models.backbone import LOGITS, Backbone
from onnxtrain.models.encoder_head import add_head
from onnxtrain.ops.registry import FLOAT
from onnxtrain.runtime.formula import Formula, inputs_like
from onnxtrain.tasks.encoder_task import EncoderTask, pieces
from onnxtrain.tasks.task import Example
from onnxtrain.training.step import ROWS, Look

MULTI_LABEL = "multi_label_classification"
_PLACES = "loss/places"


@dataclass(frozen=True)
class Head:
    classes: Sequence[str] = ()
    """A name for each logit."""
    lists: bool = False
    """Whether a row may have any number of them."""
    pairs: bool = False

    @classmethod
    def stated_in(cls, model: Backbone) -> Self:
        config = model.config
        return cls(model.classes, config.get("problem_type") == MULTI_LABEL, "text_pairs" in config)


class HeadTask(EncoderTask[Example]):
    """The default loss is a cross-entropy. An outcome is a row with its logits, as a matrix."""

    output = LOGITS
    per_token = False
    _chosen = Head()
    _is_new = False

    @abc.abstractmethod
    def dataset(self, files: list[Path], progress: Progress) -> Any:
        """`head` has no classes until the training rows have been read."""

    @abc.abstractmethod
    def truth(self, rows: Sequence[Example], smoothing: float) -> Feeds:
        """What `loss` takes besides the logits. A first axis runs over the loss's terms."""

    @abc.abstractmethod
    def judged(self, outcomes: Iterable[tuple[Example, Array]]) -> dict[str, Any]:
        """The scores other than the loss."""

    @abc.abstractmethod
    def reported(self, outcomes: Iterable[tuple[Example, Array]]) -> Findings: ...

    @abc.abstractmethod
    def answer(self, logits: Array) -> dict[str, Any]: ...

    @property
    @abc.abstractmethod
    def config(self) -> dict[str, Any]:
        """Changes to `config.json`."""

    def loss(self, logits: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        return cross_entropy(logits, truth[LABELS], truth[WEIGHTS], truth[SMOOTHING])

    def places(self, rows: Sequence[Example]) -> Array:
        """Where in a micro-batch's logits each term's are. Filler rows have none."""
        return np.arange(len(rows))[:, None]

    def class_truth(self, labels: Iterable[str], smoothing: float) -> Feeds:
        numbers = {label: index for index, label in enumerate(self.head.classes)}
        found = np.array([numbers[label] for label in labels])
        return class_targets(found, np.ones(len(found)), smoothing)

    @property
    def head(self) -> Head:
        return self._chosen if self.recipe.trains else self._shipped

    @property
    def own_size(self) -> int | None:
        return self.model.head_size(3 if self.per_token else 2)

    def read(self, files: list[Path], progress: Progress) -> Any:
        dataset, head = self.dataset(files, progress), self.head
        has_pairs = getattr(dataset, "has_pairs", False)
        # A model from elsewhere does not say what it reads.
        if has_pairs != head.pairs and (head.pairs or self._chosen.classes):
            rows, model = ("pairs", "single texts") if has_pairs else ("single texts", "pairs")
            raise OnnxTrainError(
                f"{files[0]} has {rows}, and the model is trained on {model}. "
                "Check --text-column and --pair-column."
            )
        return dataset

    def first_row(self) -> dict[str, Any]:
        row: Any = self.corpus.train[0]
        shown = list(row.label) if isinstance(row.label, tuple) else row.label
        text = self.text_of(row.ids, special=True)
        return {"ids": row.ids.tolist(), "label": shown, "pieces": pieces(text, shown)}

    def fit_head(self, model: ir.Model) -> dict[str, float]:
        wanted = Head.stated_in(self._followed) if self._followed else self.wanted_head()
        if (kept := self.kept_classes(wanted)) is not None:
            self._chosen = replace(wanted, classes=kept)
            editing.set_outputs(model.graph, [v for v in model.graph.outputs if v.name == LOGITS])
            return {}
        self._chosen, self._is_new = wanted, True
        return self.new_head(model)

    def wanted_head(self) -> Head:
        """What the training rows ask for."""
        dataset: Any = self.corpus.train.dataset
        found = dataset.labels
        numeric = all(label.removeprefix("-").isdecimal() for label in found)
        classes = sorted(found, key=int) if numeric else sorted(found)
        return Head(classes, *(getattr(dataset, key, False) for key in ("has_lists", "has_pairs")))

    def kept_classes(self, wanted: Head) -> Sequence[str] | None:
        """Those of the model's own head, if it has the data's labels."""
        size = self.own_size
        numbered = [str(index) for index in range(size or 0)]
        for classes in (self.model.classes, numbered if len(wanted.classes) == size else []):
            if len(classes) == size and set(wanted.classes) <= set(classes):
                return classes
        return None

    def new_head(self, model: ir.Model) -> dict[str, float]:
        count = len(self.head.classes)
        if not self._followed:
            rows = len(self.corpus.train.dataset)
            is_free_text = count > max(20, 0.9 * rows) and not (self.per_token or self.head.lists)
            if count < 2 or is_free_text:
                raise OnnxTrainError(
                    f"{self.reading.data} has {count} different labels in {rows} rows, which "
                    "leaves nothing to learn. Check --label-column"
                    + ", or pass --task regress for numbers or embed for pairs" * is_free_text
                    + "."
                )
            self.tell_new_head(f"{count} classes")
        return dict.fromkeys(add_head(model, count, self.recipe.seed, per_token=self.per_token), 1)

    def tell_new_head(self, purpose: str) -> None:
        what = (
            "Replacing the model's head by one" if LOGITS in self.model.outputs else "Adding a head"
        )
        self.observer.notify(f"{what} for {purpose}.")

    def add_loss(self, model: ir.Model) -> None:
        builder = Builder(editing.opset_of(model))
        given = inputs_like(builder, self._some_feeds)
        model.graph.inputs.extend(each.value for each in given.values())
        logits = Tensor(builder, model.graph.outputs[0]).op("GatherND", given[_PLACES])
        loss = self.loss(logits.cast(FLOAT), given)
        editing.insert(builder.nodes, model.graph)
        name_as_loss(model.graph, loss.value)

    def loss_feeds(self, rows: Sequence[Example], training: bool) -> Feeds:
        smoothing = self.recipe.label_smoothing if training else 0.0
        return self.truth(rows, smoothing) | {_PLACES: self.places(rows)}

    def sample(self, lengths: Sequence[int]) -> Feeds:
        terms = sum(lengths) if self.per_token else len(lengths)
        return super().sample(lengths) | {
            name: np.zeros((terms, *each.shape[1:])[: each.ndim], each.dtype)
            for name, each in self._some_feeds.items()
        }

    def results(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Iterator[tuple[Any, Array]]:
        for row, logits in zip(feeds[ROWS], outputs[LOGITS], strict=False):
            yield row, logits[row.starts] if self.per_token else logits

    def result_size(self, row: Example) -> int:
        return self.count([row]) * len(self.head.classes)

    def scores(self, groups: Iterable[list[Example]], look: Look) -> dict[str, Any]:
        formula, sums = None, np.zeros(2)

        def outcomes() -> Iterator[tuple[Example, Array]]:
            nonlocal formula
            for group in groups:
                own = list(self._outcomes([group], look))
                logits = np.concatenate([each for _, each in own], dtype=np.float32)
                feeds = {LOGITS: logits} | self.truth(group, 0)
                formula = formula or Formula(lambda given: self.loss(given[LOGITS], given), feeds)
                sums[...] += formula.value(feeds), len(logits)
                yield from own

        others = self.judged(outcomes())
        return {"loss": float(sums[0] / sums[1]), **others}

    def shown(self, groups: Iterable[list[Example]], look: Look) -> Findings:
        return self.reported(self._outcomes(groups, look))

    def describe(self, root: Path) -> None:
        changes = {"architectures": None} if self._is_new else {}
        own = {"finetuning_task": None, "text_pairs": self.head.pairs or None}
        self.model.write_config(root, changes | own | self.config | {"id2label": self.head.classes})

    @property
    def question_columns(self) -> Columns:
        return known_columns(self.reading, ())

    def question(self, fields: dict[str, Any]) -> Any:
        text = unlabelled_columns(fields, self.reading, pairs=self.head.pairs).take_text(fields)
        encodable("".join(text))
        return text

    def answers(self, questions: Iterable[Any], most_tokens: int) -> Iterator[dict[str, Any]]:
        for encodings in self.encoded(questions):
            rows = [
                Encoded(np.array(each.ids), types=np.array(each.type_ids) * self.head.pairs)
                for each in encodings
            ]
            yield from map(self.answer, self.deployed(rows))

    @functools.cached_property
    def _some_feeds(self) -> Feeds:
        return self.loss_feeds(self.usual_rows()[:1], training=True)

    @functools.cached_property
    def _shipped(self) -> Head:
        head = Head.stated_in(self.model)
        if self.own_size == 1 and not self.per_token:
            return replace(head, classes=(head.classes or ["score"])[:1])
        if not head.classes or len(head.classes) != self.own_size:
            raise OnnxTrainError(
                f"{self.model.folder.graph} has no head whose classes config.json names in "
                "id2label. Fine-tune it first."
            )
        return head

    def _outcomes(
        self, groups: Iterable[list[Example]], look: Look
    ) -> Iterator[tuple[Example, Array]]:
        for group in groups:
            for row, result in zip(group, look(group), strict=True):
                yield row, result.reshape(-1, len(self.head.classes))
