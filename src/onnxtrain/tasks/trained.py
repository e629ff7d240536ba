"""A run opened after training, and comparing what it made with what it started from."""

import dataclasses
import datetime
import functools
from pathlib import Path
from typing import Any, TypeVar

from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.tasks.classify import task as classify
from onnxtrain.tasks.classify.encoder import Encoder
from onnxtrain.tasks.corpus import Corpus, Item, Selection
from onnxtrain.tasks.detect import detect
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language import task as language
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.generate import Generator
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.report.findings import Findings, find
from onnxtrain.tasks.report.reporter import UNFINISHED
from onnxtrain.tasks.settings import Settings
from onnxtrain.training import checkpoints
from onnxtrain.training.run_folder import RunFolder

Found = TypeVar("Found")


class TrainedRun:
    """`base` stands in for the model that the run started from, if that has moved."""

    def __init__(self, path: Path, base: str | None, observer: Observer) -> None:
        self.folder, self._base, self._observer = RunFolder(path), base, observer
        self._description = self.folder.describe()
        self.settings = Settings.stored_in(self._description)
        self.date = datetime.date.fromisoformat(self._description["date"])

    @functools.cached_property
    def base(self) -> Decoder:
        if self.settings.task != "causal-lm":
            raise OnnxTrainError(
                f"{self.folder.path} trained a classifier, and this is for language models. "
                f"Deploy {self.folder.model}."
            )
        path = self._base or self._description["base"]
        if self._base is None and not Path(path).exists():
            raise OnnxTrainError(
                f"{self.folder.path} was trained from {path}, which is gone. Pass --base with "
                "its new place."
            )
        decoder = Decoder(locate(path, None, self._observer.notify))
        if decoder.fingerprint != self._description["fingerprints"]["model"]:
            raise OnnxTrainError(
                f"{decoder.folder.graph} is not the model that {self.folder.path} was trained "
                "from. Pass --base with that model."
            )
        return decoder

    @property
    def tuned(self) -> ModelFolder:
        if not self.folder.model.exists():
            raise OnnxTrainError(f"{self.folder.path} has not finished. Continue it with --resume.")
        return ModelFolder.at(self.folder.model)

    def restore(self, parameters: dict[str, Array]) -> None:
        checkpoint = checkpoints.latest(self.folder.checkpoints, self._observer.notify)
        if checkpoint is None:
            raise OnnxTrainError(
                f"{self.folder.path} has no whole checkpoint. Continue it with --resume."
            )
        if checkpoint.step < self._description["steps"]:
            self._observer.notify(f"The run is unfinished, so this uses step {checkpoint.step}.")
        checkpoint.restore(parameters)

    def language_rows(self, data: Path | None, vocabulary: int) -> Selection[Row] | None:
        corpus = language.corpus_for(
            self.settings, self.base, vocabulary, self.date, self._observer
        )
        return self.validation(corpus, data)

    def findings(self) -> Findings:
        """As at the end of the run, but with no limit on memory."""
        if not self.folder.model.exists():
            return UNFINISHED
        settings, observer = dataclasses.replace(self.settings, max_memory=None), self._observer
        corpus: Corpus[Any]
        if settings.task == "classify":
            base, corpus = (
                self.tuned,
                classify.shipped_corpus(Encoder(self.tuned), settings, observer),
            )
        else:
            base, vocabulary = self.base.folder, CausalLM(self.base).vocabulary
            corpus = language.corpus_for(settings, self.base, vocabulary, self.date, observer)
        valid = self.validation(corpus, None)
        return find(
            settings, base, self.tuned, valid or corpus.train, observer, held_out=bool(valid)
        )

    def validation(self, corpus: Corpus[Item], data: Path | None) -> Selection[Item] | None:
        """The rows of `data`, or else the run's own validation rows if they are still there."""
        if data is not None:
            return corpus.read(data)
        source = self.settings.valid or self.settings.data
        rows = corpus.valid if source != "none" and Path(source).exists() else None
        if rows and rows.fingerprint != self._description["fingerprints"]["validation data"]:
            self._observer.notify(f"{source} has changed since the run, so the rows differ.")
        return rows


def _evaluate_run(run: TrainedRun, data: Path | None, observer: Observer) -> dict[str, Any]:
    """A language model's loss beside its base's, or a classifier's loss and accuracy."""
    if run.settings.task == "classify":
        encoder = Encoder(run.tuned)
        corpus = classify.shipped_corpus(encoder, run.settings, observer)
        examples = _at_hand(run.validation(corpus, data), run.folder.path)
        return {"rows": len(examples), **classify.score_shipped(encoder, examples, observer)}
    models = {"base": CausalLM(run.base), "tuned": CausalLM(Decoder(run.tuned))}
    rows = _at_hand(run.language_rows(data, models["base"].vocabulary), run.folder.path)
    return {"rows": len(rows)} | {
        f"{name}_loss": language.mean_loss(model, rows, f"Scoring {name}", observer)
        for name, model in models.items()
    }


def _evaluate_model(settings: Settings, observer: Observer) -> dict[str, Any]:
    """The scores of `settings.model` on all of `settings.data`."""
    folder, data = locate(settings.model, settings.subfolder, observer.notify), Path(settings.data)
    if detect(folder) == "classify":
        encoder = Encoder(folder)
        examples = classify.shipped_corpus(encoder, settings, observer).read(data)
        return {"rows": len(examples), **classify.score_shipped(encoder, examples, observer)}
    decoder, today = Decoder(folder), datetime.date.today()
    model, settings = CausalLM(decoder), language.with_defaults(settings, decoder)
    rows = language.corpus_for(settings, decoder, model.vocabulary, today, observer).read(data)
    return {"rows": len(rows), "loss": language.mean_loss(model, rows, "Scoring", observer)}


def evaluate(
    target: str, data: Path | None, base: str | None, observer: Observer, **options: Any
) -> dict[str, Any]:
    """`options` are the settings that say how to find the model and read the data."""
    if not RunFolder(Path(target)).exists:
        data = _at_hand(data, target)
        return _evaluate_model(Settings(model=target, data=str(data), **options), observer)
    run = TrainedRun(Path(target), base, observer)
    given = {name: value for name, value in options.items() if value}
    run.settings = dataclasses.replace(run.settings, **given)
    return _evaluate_run(run, data, observer)


def _at_hand(rows: Found | None, target: object) -> Found:
    if rows is None:
        raise OnnxTrainError(f"{target} has no validation rows at hand. Pass --data FILE.")
    return rows


def generators(
    target: str, base: str | None, subfolder: str | None, observer: Observer
) -> dict[str, Generator]:
    """A run's base and tuned models, or one model."""
    if not RunFolder(Path(target)).exists:
        return {"model": Generator(Decoder(locate(target, subfolder, observer.notify)))}
    run = TrainedRun(Path(target), base, observer)
    return {"base": Generator(run.base), "tuned": Generator(Decoder(run.tuned))}
