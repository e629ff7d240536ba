"""Fine-tuning an encoder to classify texts."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.data.labelled import Example, Labelled
from onnxtrain.data.store import Progress
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing, storage
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.plan import Demand
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.slices import Slice, Sums
from onnxtrain.tasks.classify.encoder import SLICE_TOKENS, Encoder
from onnxtrain.tasks.classify.head import LOGITS, add_head, classes_of_head
from onnxtrain.tasks.classify.unpadding import Unpadding
from onnxtrain.tasks.corpus import Corpus, Selection
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
from onnxtrain.transforms.integers import layer_weights
from onnxtrain.transforms.linears import linears_of
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.weights import expose_weights

_DEFAULT_MAX_LENGTH = 512
_RATE, _LORA_RATE, _NEW_HEAD_RATE = 1e-4, 1e-3, 3e-3
_SCORED_TOGETHER = 128


class ClassifyTask:
    scores: Sequence[str] = ("loss", "accuracy")
    scored_together = _SCORED_TOGETHER
    finish_reads: Collection[str] = ()

    def __init__(
        self, encoder: Encoder, settings: Settings, observer: Observer, *, pack: bool = True
    ) -> None:
        self._encoder, self._observer = encoder, observer
        self.compute = Compute.named(settings.device, settings.precision or "fp32")
        model = encoder.model()
        expose_weights(model)
        packed = any(weight.packed for weight in layer_weights(model.graph))
        settings = with_defaults(settings, encoder).or_else(train="lora" if packed else "all")
        usual_rate = _LORA_RATE if settings.lora else _RATE
        self.settings = settings = settings.or_else(lr=usual_rate)
        self._classes: list[str] | None = None
        self.corpus = Corpus(settings, self._read, observer)
        head = self._choose_classes(model)
        lora = _beside(head, settings.lora, model.graph)
        unpadding = Unpadding(encoder, self.corpus.train[0].ids) if pack else None
        trainable = [*settings.trainable, *head]
        self._network = Network(
            model, trainable, lora, seed=settings.seed, rewrite=unpadding, compute=self.compute
        )
        self.padded_because = unpadding.padded_because if unpadding else "packing is turned off"
        if because := self.padded_because:
            observer.notify(f"Rows are computed with their padding, which is slower: {because}.")
        self.tuning, self.buffers = self._network.tuning, self._network.buffers
        self.parameters, self.gradients = self._network.parameters, self._network.gradients
        self.lr_scales = dict.fromkeys(head, _NEW_HEAD_RATE / usual_rate)
        self._writing = storage.bytes_to_save(self._network.deployed(self.parameters))

    @property
    def fingerprint(self) -> str:
        return self._encoder.fingerprint

    def finish_cost(self) -> float:
        return 0

    def hold(self, names: Collection[str] | None = None) -> None:
        self._network.hold(names)

    def program(self, training: bool) -> Program:
        return self._network.program(training)

    def footprint(self, training: bool) -> Footprint:
        sample = functools.partial(self._encoder.sample, packed=self.padded_because is None)
        return Footprint(self.program(training), sample)

    def demand(self) -> Demand:
        rows, packed = self.settings.batch_size, self.padded_because is None
        assert rows is not None
        return Demand(
            self.program(training=True),
            self.footprint(training=True),
            lambda most: self._encoder.largest(most, rows, self.corpus.longest, packed=packed),
            writing=self._writing,
            most_tokens=SLICE_TOKENS,
            other_programs=[self.program(training=False)],
        )

    def slice_to(self, tokens: int) -> None:
        self._encoder.slice_tokens = tokens

    def first_row(self) -> dict[str, Any]:
        row = self.corpus.train[0]
        text = self._encoder.tokenizer(1).decode(row.ids.tolist(), skip_special_tokens=False)
        pieces = [
            {"text": f"{text} ", "supervised": False},
            {"text": row.label, "supervised": True},
        ]
        return {"ids": row.ids.tolist(), "label": row.label, "pieces": pieces}

    def count(self, rows: Sequence[Example]) -> int:
        return len(rows)

    def slices(
        self, rows: Sequence[Example], share: float | None, draw: Sequence[int]
    ) -> Iterator[Slice]:
        assert self._classes is not None
        self._network.reseed(*draw)
        labels, packed = _numbers(rows, self._classes), self.padded_because is None
        for places, inputs in self._encoder.slices([row.ids for row in rows], packed=packed):
            feeds = self._network.feeds(inputs, training=share is not None)
            yield Slice(feeds, functools.partial(self._finish, labels[places], share))

    def write(self, parameters: Mapping[str, Array], target: Path) -> None:
        assert self._classes is not None
        self._encoder.write(self._network.deployed(parameters), self._classes, target)

    def _finish(
        self, labels: Array, share: float | None, outputs: dict[str, Array]
    ) -> tuple[Sums, dict[str, Array]]:
        self._network.take_statistics(outputs, training=share is not None)
        smoothing = self.settings.label_smoothing if share else 0.0
        sums, slopes = _judge(outputs[LOGITS], labels, smoothing)
        return sums, {LOGITS: (share * slopes).astype(outputs[LOGITS].dtype)} if share else {}

    def _read(self, files: list[Path], progress: Progress) -> Labelled:
        return _read_labelled(self._encoder, self.settings, self._classes, files, progress)

    def _choose_classes(self, model: ir.Model) -> list[str]:
        """Keep the model's own head if it has the data's labels. Returns a new head's weights."""
        dataset = self.corpus.train.dataset
        assert isinstance(dataset, Labelled)
        found, own = dataset.labels, classes_of(self._encoder)
        size = classes_of_head(model.graph)
        numbered = [str(index) for index in range(size or 0)]
        for classes in (own, numbered if len(found) == size else []):
            if len(classes) == size and set(found) <= set(classes):
                self._classes = classes
                editing.set_outputs(
                    model.graph, [v for v in model.graph.outputs if v.name == LOGITS]
                )
                return []
        if len(found) < 2 or (len(found) > 20 and len(found) > 0.9 * len(dataset)):
            raise OnnxTrainError(
                f"{self.settings.data} has {len(found)} different labels in {len(dataset)} rows, "
                "which leaves nothing to learn. Check --label-column."
            )
        numeric = all(label.removeprefix("-").isdecimal() for label in found)
        self._classes = sorted(found, key=int) if numeric else sorted(found)
        what = "Replacing the model's head by one" if size else "Adding a head"
        self._observer.notify(f"{what} for {len(found)} classes.")
        return add_head(model, len(found), self.settings.seed)


def with_defaults(settings: Settings, encoder: Encoder) -> Settings:
    length = int(min(_DEFAULT_MAX_LENGTH, encoder.longest))
    settings = settings.or_else(task="classify", batch_size=32, max_length=length)
    settings.require_length_within(encoder.longest)
    return settings


def classes_of(encoder: Encoder) -> list[str]:
    names = encoder.config.get("id2label") or {}
    return [str(names[key]) for key in sorted(names, key=int)]


def _read_labelled(
    encoder: Encoder,
    settings: Settings,
    classes: Sequence[str] | None,
    files: list[Path],
    progress: Progress,
) -> Labelled:
    assert settings.max_length is not None
    return Labelled(
        files,
        encoder.tokenizer(settings.max_length),
        text_column=settings.text_column,
        label_column=settings.label_column,
        classes=None if classes is None else set(classes),
        skip_bad_rows=settings.skip_bad_rows,
        progress=progress,
    )


def shipped_corpus(encoder: Encoder, settings: Settings, observer: Observer) -> Corpus[Example]:
    """Rows for a model that already is a classifier."""
    classes = classes_of(encoder)
    if not classes or len(classes) != classes_of_head(encoder.model().graph):
        raise OnnxTrainError(
            f"{encoder.folder.graph} has no head whose classes config.json names in id2label. "
            "Fine-tune it first."
        )
    settings = with_defaults(settings, encoder)
    return Corpus(settings, functools.partial(_read_labelled, encoder, settings, classes), observer)


def score_shipped(
    encoder: Encoder, rows: Selection[Example], observer: Observer
) -> dict[str, float]:
    """On the stock runtime, as the model would be deployed."""
    sums = sum(np.array(_judge(*each, 0.0)[0]) for each in shipped_logits(encoder, rows, observer))
    return dict(zip(ClassifyTask.scores, (np.array(sums) / len(rows)).tolist(), strict=True))


def shipped_logits(
    encoder: Encoder, rows: Selection[Example], observer: Observer
) -> Iterator[tuple[Array, Array]]:
    """Logits and true classes for a few rows at a time, in no particular order."""
    session, classes = Session(encoder.folder.graph), classes_of(encoder)
    for group in rows.groups(_SCORED_TOGETHER, "Scoring", observer):
        labels = _numbers(group, classes)
        for places, feeds in encoder.slices([row.ids for row in group]):
            yield session.run(feeds)[LOGITS][: len(places)], labels[places]


def _judge(logits: Array, labels: Array, smoothing: float) -> tuple[Sums, Array]:
    """The summed loss, the number right, and the loss's gradient. Filler rows may follow."""
    log_p = _log_softmax(logits[: len(labels)])
    wanted = np.full_like(log_p, smoothing / log_p.shape[-1])
    wanted[np.arange(len(labels)), labels] += 1 - smoothing
    slopes = np.zeros(logits.shape)
    slopes[: len(labels)] = np.exp(log_p) - wanted
    return [-float((wanted * log_p).sum()), int((log_p.argmax(-1) == labels).sum())], slopes


def _beside(head: Sequence[str], lora: LoRA | None, graph: ir.Graph) -> LoRA | None:
    """A new head is trained whole, so it gets no adapter."""
    if lora is None or lora.targets is not None:
        return lora
    layers = [each.name for each in linears_of(graph) if name_of(each.weight) not in head]
    return dataclasses.replace(lora, targets=layers)


def _numbers(rows: Sequence[Example], classes: Sequence[str]) -> Array:
    numbers = {label: index for index, label in enumerate(classes)}
    return np.array([numbers[row.label] for row in rows])


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
