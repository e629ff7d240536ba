"""Giving a text one label, with an encoder."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.data.corpus import Progress, Selection
from onnxtrain.data.labelled import Example, Labelled, text_in, unlabelled_columns
from onnxtrain.data.records import Columns
from onnxtrain.data.tokenizer import encodable, encode
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import MOST_SCORED, Findings
from onnxtrain.graph import editing, storage
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.storage import Array
from onnxtrain.lora.linears import linears_of
from onnxtrain.losses.cross_entropy import (
    LABELS,
    LOSS,
    WEIGHTS,
    attach_cross_entropy,
    summed_losses,
    targets,
)
from onnxtrain.models.encoder import IDS, Encoder
from onnxtrain.models.encoder_head import LOGITS, add_head, classes_of_head
from onnxtrain.models.encoder_unpadding import unpad
from onnxtrain.models.folder import ModelFolder
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.ruler import Extent
from onnxtrain.runtime.session import Session
from onnxtrain.tasks.scores import Matches
from onnxtrain.tasks.task import Defaults, Task

_RATE, _LORA_RATE, _NEW_HEAD_RATE = 1e-4, 1e-3, 3e-3
_CONFUSIONS = 12
"""For the report."""


class Classify(Task[Encoder, Example]):
    opens = Encoder
    options = ("label_column",)
    metrics = ("loss", "accuracy")
    scored_together = 128
    micro_batch_tokens = 2048
    _classes: Sequence[str] | None = None
    """None until the training rows have been read."""

    @staticmethod
    def defaults(model: Encoder) -> Defaults:
        train = "lora" if model.has_quantized_weights else "all"
        return Defaults(train=train, lr=_RATE, lora_lr=_LORA_RATE, batch_size=32, max_length=512)

    def read(self, files: list[Path], progress: Progress) -> Labelled:
        reading, trains = self.reading, self.recipe.trainable or self.recipe.lora
        classes = self._classes if trains else self._shipped_classes()
        return Labelled(files, self.model.tokenizer(reading.max_length), reading, classes, progress)

    def first_row(self) -> dict[str, Any]:
        row = self.corpus.train[0]
        text = self.model.tokenizer(1).decode(row.ids.tolist(), skip_special_tokens=False)
        pieces = [
            {"text": f"{text} ", "supervised": False},
            {"text": row.label, "supervised": True},
        ]
        return {"ids": row.ids.tolist(), "label": row.label, "pieces": pieces}

    def build(self) -> Network:
        recipe, model = self.recipe, self.model.model()
        head, lora = self._choose_classes(model), recipe.lora
        if lora and lora.targets is None:  # A new head is trained whole, so it gets no adapter.
            layers = [each.name for each in linears_of(model.graph) if each.weight.name not in head]
            lora = replace(lora, targets=layers)
        self.padded_because: str | None = None
        trainable = [*recipe.trainable, *head]
        network = Network(model, trainable, lora, self._with_loss, (), recipe.seed, recipe.compute)
        self._notify_padding(self.padded_because)
        self.lr_scales = dict.fromkeys(head, _NEW_HEAD_RATE / (_LORA_RATE if lora else _RATE))
        # Now, since a rank may later hold only a part of the parameters.
        self._bytes_to_save = storage.bytes_to_save(network.deployed(network.parameters))
        return network

    def micro_batches(self, rows: Sequence[Example], training: bool) -> Iterator[Feeds]:
        smoothing = self.recipe.label_smoothing if training else 0.0
        labels, ids = _numbers(rows, self._classes or ()), [row.ids for row in rows]
        parts = self.model.micro_batches(
            ids, self.micro_batch_tokens, unpadded=not self.padded_because
        )
        for places, feeds in parts:
            count = len(feeds[IDS])  # Filler rows may follow the real ones.
            weights = np.arange(count) < len(places)
            yield feeds | targets(np.resize(labels[places], count), weights, smoothing)

    def tally(self, feeds: Feeds, outputs: Mapping[str, Array]) -> Sequence[float]:
        right = outputs[LOGITS].argmax(-1) == feeds[LABELS]
        return [float(outputs[LOSS]), float(right @ feeds[WEIGHTS])]

    def sample(self, lengths: Sequence[int]) -> Feeds:
        feeds = self.model.sample(lengths, unpadded=not self.padded_because)
        return feeds | targets(np.zeros(len(lengths)), np.ones(len(lengths)), 0)

    def largest(self, most_tokens: int) -> Sequence[Extent]:
        rows, longest = self.recipe.batch_size, self.corpus.longest
        return self.model.largest(most_tokens, rows, longest, unpadded=not self.padded_because)

    def demand(self) -> Demand:
        return replace(super().demand(), writing=self._bytes_to_save)

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        self.model.write(self.network.deployed(parameters), self._classes or (), target)

    def evaluate(self, rows: Selection[Example], activity: str = "Scoring") -> dict[str, Any]:
        """On the stock runtime, as the model would be deployed."""
        session, matches = Session(self.model.folder.graph), Matches()

        def score(group: list[Example]) -> Array:
            logits, labels = self._shipped_logits(self.model, session, group)
            for row, guess in zip(group, logits.argmax(-1), strict=True):
                predicted = self.model.classes[guess]
                matches.add([row.label], [predicted], {row.label} & {predicted})
            constant = Builder(OPSET).constant
            given = logits.astype(np.float64), labels[:, None], np.ones((len(labels), 1))
            scores, truth, weights = map(constant, given)
            loss = evaluate(summed_losses(scores, truth, weights, None, -1))
            return np.array([loss, (logits.argmax(-1) == labels).sum()])

        return self.means(score, rows, activity) | matches.by_class()

    def findings(self, tuned: ModelFolder, rows: Selection[Example]) -> Findings:
        encoder, session, rows = Encoder(tuned), Session(tuned.graph), rows.spread(MOST_SCORED)
        classes, mistakes = encoder.classes, Counter[tuple[str, str]]()
        for group in rows.groups(self.scored_together, "Scoring", self.observer):
            logits, labels = self._shipped_logits(encoder, session, group)
            pairs = zip(labels, logits.argmax(-1), strict=True)
            mistakes.update(
                (classes[true], classes[guess]) for true, guess in pairs if true != guess
            )
        commonest = [(*pair, count) for pair, count in mistakes.most_common(_CONFUSIONS)]
        return Findings(scored=len(rows), wrong=mistakes.total(), confusions=commonest)

    def follow(self, tuned: ModelFolder | None) -> None:
        """The classes come from the training rows."""

    @property
    def question_columns(self) -> Columns:
        return unlabelled_columns(self.reading.text_column)

    def question(self, fields: dict[str, Any]) -> str:
        return encodable(text_in(fields, self.reading.text_column))

    def answers(self, questions: Iterable[str], most_tokens: int) -> Iterator[dict[str, Any]]:
        tokenizer, classes = self.model.tokenizer(self.reading.max_length), self._shipped_classes()
        session, remaining, cut = Session(self.model.folder.graph), iter(questions), 0
        while texts := list(itertools.islice(remaining, self.scored_together)):
            encodings = encode(tokenizer, texts, special=True)
            cut += sum(bool(each.overflowing) for each in encodings)
            group = [Example(np.array(each.ids), classes[0]) for each in encodings]
            for each in self._shipped_logits(self.model, session, group)[0].astype(np.float64):
                score = float(1 / np.exp(each - each.max()).sum())
                yield {"label": classes[each.argmax()], "score": score}
        if cut:
            self.observer.notify(f"{cut} of the texts are cut to {self.reading.max_length} tokens.")

    def _with_loss(self, model: ir.Model, state: Mapping[str, Array]) -> ir.Model:
        model = prepare(model, state)
        ids = self.corpus.train[0].ids
        self.padded_because = self.padded_because or unpad(model, state, self.model, ids)
        attach_cross_entropy(model, model.graph.outputs[0])
        return model

    def _shipped_logits(
        self, encoder: Encoder, session: Session, rows: Sequence[Example]
    ) -> tuple[Array, Array]:
        """Each row's logits, and its true class."""
        logits = np.empty((len(rows), len(encoder.classes)), np.float32)
        most = type(self).micro_batch_tokens
        for places, feeds in encoder.micro_batches([row.ids for row in rows], most):
            logits[places] = session.run(feeds)[LOGITS][: len(places)]
        return logits, _numbers(rows, encoder.classes)

    def _shipped_classes(self) -> list[str]:
        classes = self.model.classes
        if not classes or len(classes) != classes_of_head(self.model.model().graph):
            raise OnnxTrainError(
                f"{self.model.folder.graph} has no head whose classes config.json names in "
                "id2label. Fine-tune it first."
            )
        return classes

    def _choose_classes(self, model: ir.Model) -> list[str]:
        """Keep the model's own head if it has the data's labels. Returns a new head's weights."""
        dataset, graph = self.corpus.train.dataset, model.graph
        assert isinstance(dataset, Labelled)
        found, size = dataset.labels, classes_of_head(graph)
        numbered = [str(index) for index in range(size or 0)]
        for classes in (self.model.classes, numbered if len(found) == size else []):
            if len(classes) == size and set(found) <= set(classes):
                self._classes = classes
                editing.set_outputs(graph, [v for v in graph.outputs if v.name == LOGITS])
                return []
        if len(found) < 2 or (len(found) > 20 and len(found) > 0.9 * len(dataset)):
            raise OnnxTrainError(
                f"{self.reading.data} has {len(found)} different labels in {len(dataset)} rows, "
                "which leaves nothing to learn. Check --label-column."
            )
        numeric = all(label.removeprefix("-").isdecimal() for label in found)
        self._classes = sorted(found, key=int) if numeric else sorted(found)
        what = "Replacing the model's head by one" if size else "Adding a head"
        self.observer.notify(f"{what} for {len(found)} classes.")
        return add_head(model, len(found), self.recipe.seed)


def _numbers(rows: Sequence[Example], classes: Sequence[str]) -> Array:
    numbers = {label: index for index, label in enumerate(classes)}
    return np.array([numbers[row.label] for row in rows])
