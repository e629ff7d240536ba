"""A run opened after training, and comparing what it made with what it started from."""

import datetime
import functools
from pathlib import Path
from typing import Any

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.corpus import Corpus, Selection, mean_loss
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.generate import Generator
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
from onnxtrain.training import checkpoints
from onnxtrain.training.run_folder import RunFolder


class TrainedRun:
    """`base` stands in for the model that the run started from, if that has moved."""

    def __init__(self, path: Path, base: str | None, observer: Observer) -> None:
        self.folder, self._base, self._observer = RunFolder(path), base, observer
        self._description = self.folder.describe()
        self.settings = Settings(**self._description["settings"])
        self.date = datetime.date.fromisoformat(self._description["date"])

    @functools.cached_property
    def base(self) -> Decoder:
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
    def tuned(self) -> Decoder:
        if not self.folder.model.exists():
            raise OnnxTrainError(f"{self.folder.path} has not finished. Continue it with --resume.")
        return Decoder(ModelFolder.at(self.folder.model))

    def restore(self, parameters: dict[str, Array]) -> None:
        checkpoint = checkpoints.latest(self.folder.checkpoints, self._observer.notify)
        if checkpoint is None:
            raise OnnxTrainError(
                f"{self.folder.path} has no checkpoint. Continue it with --resume."
            )
        if checkpoint.step < self._description["steps"]:
            self._observer.notify(f"The run is unfinished, so this uses step {checkpoint.step}.")
        checkpoint.restore(parameters)

    def validation(self, data: Path | None, vocabulary: int) -> Selection | None:
        """The rows of `data`, or else the run's own validation rows if they are still there."""
        corpus = Corpus(self.settings, self.base, vocabulary, self.date, self._observer)
        if data is not None:
            return corpus.read(data)
        source = self.settings.valid or self.settings.data
        rows = corpus.valid if source != "none" and Path(source).exists() else None
        if rows and rows.fingerprint != self._description["fingerprints"]["validation data"]:
            self._observer.notify(f"{source} has changed since the run, so the rows differ.")
        return rows


def evaluate(
    target: str, data: Path | None, base: str | None, subfolder: str | None, observer: Observer
) -> dict[str, Any]:
    """The loss of a run's base and tuned models, or of one model."""
    if RunFolder(Path(target)).exists:
        run = TrainedRun(Path(target), base, observer)
        models = {"base": CausalLM(run.base), "tuned": CausalLM(run.tuned)}
        rows = run.validation(data, models["base"].vocabulary)
    else:
        decoder = Decoder(locate(target, subfolder, observer.notify))
        models = {"model": CausalLM(decoder)}
        settings, today = Settings(model=target, data=str(data)), datetime.date.today()
        corpus = Corpus(settings, decoder, models["model"].vocabulary, today, observer)
        rows = corpus.read(data) if data else None
    if rows is None:
        raise OnnxTrainError(f"{target} has no validation rows at hand. Pass --data FILE.")
    losses = {
        f"{name}_loss".removeprefix("model_"): mean_loss(model, rows, f"Scoring {name}", observer)
        for name, model in models.items()
    }
    return {"rows": len(rows), **losses}


def generators(
    target: str, base: str | None, subfolder: str | None, observer: Observer
) -> dict[str, Generator]:
    """A run's base and tuned models, or one model."""
    if not RunFolder(Path(target)).exists:
        return {"model": Generator(Decoder(locate(target, subfolder, observer.notify)))}
    run = TrainedRun(Path(target), base, observer)
    return {"base": Generator(run.base), "tuned": Generator(run.tuned)}
