"""A run opened after training: what it started from, what it made, and its rows."""

import datetime
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.data.corpus import Corpus, Selection
from onnxtrain.data.sources import is_there
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.jobs.comparing import was_read_otherwise
from onnxtrain.jobs.resolving import scoring_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.hub import locate
from onnxtrain.observer import Observer
from onnxtrain.tasks.task import Task, task_named
from onnxtrain.training import checkpoints
from onnxtrain.training.checkpoints import Checkpoint
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.validation import Validation


class StoredRun:
    """`base` stands in for the model that the run started from, if that has moved."""

    def __init__(
        self, path: StrPath, base: StrPath | None, observer: Observer, **changes: Any
    ) -> None:
        self.folder, self._base, self._observer = RunFolder(Path(path)), base, observer
        self._description = self.folder.describe()
        # Other rows may be of the other kind: whole texts, or questions with answers.
        if "text_column" in changes:
            changes = {"prompt_column": None, "completion_column": None} | changes
        elif "prompt_column" in changes or "completion_column" in changes:
            changes["text_column"] = None
        changes |= self.folder.copies_in(self._description["settings"])
        self.settings = replace(Settings.stored_in(self._description), **changes)
        self.kind = task_named(self.settings.task or "causal-lm")

    def task(self, folder: ModelFolder, *, trained: bool = False) -> Task[Any, Any]:
        """The run's task and rows, on this model."""
        today = datetime.date.fromisoformat(self._description["date"])
        return scoring_task(self.settings, folder, today, self._observer, trained=trained)

    def require_language_model(self) -> None:
        if self.kind.opens is not Decoder:
            raise OnnxTrainError(
                f"{self.folder.path} trained {self.kind.makes}, and this is for language models. "
                f"Deploy {self.folder.model}."
            )

    def base_task(self, *, trained: bool = False) -> Task[Any, Any]:
        path = self._base or self._description["base"]
        if self._base is None and not Path(path).exists():
            raise OnnxTrainError(
                f"{self.folder.path} was trained from {path}, which is gone. Pass --base with "
                "its new place."
            )
        task = self.task(locate(str(path), None, self._observer.notify), trained=trained)
        if task.model.fingerprint != self._description["fingerprints"]["model"]:
            raise OnnxTrainError(
                f"{task.model.folder.graph} is not the model that {self.folder.path} was trained "
                "from. Pass --base with that model."
            )
        return task

    def first_task(self) -> Task[Any, Any]:
        """On the base model if that can be scored, and else on the tuned one."""
        return self.base_task() if self.kind.compares_with_base else self.task(self.tuned)

    @functools.cached_property
    def tuned(self) -> ModelFolder:
        if not self.folder.model.exists():
            raise OnnxTrainError(f"{self.folder.path} has not finished. Continue it with --resume.")
        if self.folder.shipped_step is None:
            self._observer.notify(
                "The run has gone on since its model was written, and is unfinished."
            )
        return ModelFolder.at(self.folder.model)

    def checkpoint(self, step: int | None) -> Checkpoint:
        """By default that of the step that shipped, or of the step that would if the run ended."""
        folder, notify = self.folder.checkpoints, self._observer.notify
        kept, shipped = checkpoints.steps_in(folder), self.folder.shipped_step
        if step is not None and step not in kept:
            others = listing(map(str, sorted(kept))) or "none"
            raise OnnxTrainError(f"{self.folder.path} has not kept step {step}. It has: {others}.")
        (validation := Validation()).note(self.folder.records())
        usual = validation.ranked if self.settings.keep == "best" else kept
        wanted = dict.fromkeys(usual if shipped is None else [shipped, *usual])
        checkpoint = checkpoints.first_whole(folder, wanted if step is None else [step], notify)
        if checkpoint is None:
            which = "" if step is None else f" of step {step}"
            raise OnnxTrainError(
                f"{self.folder.path} has no whole checkpoint{which}. Continue it with --resume."
            )
        if step is None and checkpoint.step != shipped:
            cause = "The run is unfinished" if shipped is None else f"Step {shipped} is lost"
            notify(f"{cause}, so this uses step {checkpoint.step}.")
        return checkpoint

    def validation(self, corpus: Corpus[Any], data: str | None) -> Selection[Any] | None:
        """The rows of `data`, or else the run's own validation rows if they are still there."""
        if data is not None:
            return corpus.read(Path(data))
        source = self.settings.valid or self.settings.data
        is_old = was_read_otherwise(self._description)
        try:
            rows = corpus.valid if source != "none" and is_there(source) else None
        except OnnxTrainError as error:
            self._observer.notify(f"The run's validation rows no longer read. {error}")
            return None
        if rows and rows.fingerprint != self._description["fingerprints"]["validation data"]:
            cause = ", or the reading of it has been corrected" if is_old else ""
            self._observer.notify(f"{source} has changed since the run{cause}, so the rows differ.")
        return rows
