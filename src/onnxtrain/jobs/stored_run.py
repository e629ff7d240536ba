"""A run opened after training: what it started from, what it made, and its rows."""

import datetime
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.data.corpus import Corpus, Selection
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph.storage import Array
from onnxtrain.jobs.comparing import was_read_otherwise
from onnxtrain.jobs.resolving import scoring_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.hub import locate
from onnxtrain.observer import Observer
from onnxtrain.tasks.task import Recipe, Task, task_named
from onnxtrain.training import checkpoints
from onnxtrain.training.run_folder import RunFolder


class StoredRun:
    """`base` stands in for the model that the run started from, if that has moved."""

    def __init__(
        self, path: StrPath, base: StrPath | None, observer: Observer, **changes: Any
    ) -> None:
        self.folder, self._base, self._observer = RunFolder(Path(path)), base, observer
        self._description = self.folder.describe()
        stored = Settings.stored_in(self._description)
        for name in ("data", "valid"):  # Rows that the run keeps move along with it.
            own, was = self.folder.rows(name), Path(getattr(stored, name) or "")
            if was.parts[-2:] == own.parts[-2:] and own.exists():
                changes[name] = str(own)
        self.settings = replace(stored, **changes)
        self.kind = task_named(self.settings.task or "causal-lm")

    def task(self, folder: ModelFolder, recipe: Recipe | None = None) -> Task[Any, Any]:
        """The run's task and rows, on this model."""
        today = datetime.date.fromisoformat(self._description["date"])
        return scoring_task(self.settings, folder, today, self._observer, recipe)

    def require_language_model(self) -> None:
        if self.kind.opens is not Decoder:
            raise OnnxTrainError(
                f"{self.folder.path} trained a classifier, and this is for language models. "
                f"Deploy {self.folder.model}."
            )

    def base_task(self, recipe: Recipe | None = None) -> Task[Any, Any]:
        self.require_language_model()
        path = self._base or self._description["base"]
        if self._base is None and not Path(path).exists():
            raise OnnxTrainError(
                f"{self.folder.path} was trained from {path}, which is gone. Pass --base with "
                "its new place."
            )
        task = self.task(locate(str(path), None, self._observer.notify), recipe)
        if task.model.fingerprint != self._description["fingerprints"]["model"]:
            raise OnnxTrainError(
                f"{task.model.folder.graph} is not the model that {self.folder.path} was trained "
                "from. Pass --base with that model."
            )
        return task

    def first_task(self) -> Task[Any, Any]:
        """On the base model if that can be scored, and else on the tuned one."""
        return self.base_task() if self.kind.compares_with_base else self.task(self.tuned)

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

    def validation(self, corpus: Corpus[Any], data: str | None) -> Selection[Any] | None:
        """The rows of `data`, or else the run's own validation rows if they are still there."""
        if data is not None:
            return corpus.read(Path(data))
        source = self.settings.valid or self.settings.data
        is_old = was_read_otherwise(self._description)
        try:
            rows = corpus.valid if source != "none" and Path(source).exists() else None
        except OnnxTrainError as error:
            self._observer.notify(f"The run's validation rows no longer read. {error}")
            return None
        if rows and rows.fingerprint != self._description["fingerprints"]["validation data"]:
            cause = ", or the reading of it has been corrected" if is_old else ""
            self._observer.notify(f"{source} has changed since the run{cause}, so the rows differ.")
        return rows
