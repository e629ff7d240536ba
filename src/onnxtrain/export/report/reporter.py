"""Keeps a run's log, and whatever else is to show its progress."""

import importlib.util
import shutil
from collections.abc import Callable
from typing import Any

from onnxtrain.choices import ReportTo
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import Findings
from onnxtrain.export.report.page import write_page
from onnxtrain.observer import Observer
from onnxtrain.training.run_folder import RunFolder

UNFINISHED = Findings(left_out="the run has not finished")


class Reporter:
    """TensorBoard comes on top of the page. Only the leading rank should call the methods."""

    def __init__(
        self,
        folder: RunFolder,
        to: ReportTo,
        observer: Observer,
        on_log: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        if to == "tensorboard" and importlib.util.find_spec("tensorboard") is None:
            raise OnnxTrainError(
                "--report-to tensorboard needs the `tensorboard` extra (onnxtrain[tensorboard])."
            )
        self._folder, self._to, self._observer, self._on_log = folder, to, observer, on_log
        self._events: Any = None

    def begin(self) -> None:
        """The events are written anew from the log, so that a resumed run has no step twice."""
        if self._to == "tensorboard":
            from tensorboard.summary import Writer

            shutil.rmtree(self._folder.events, ignore_errors=True)
            self._events = Writer(str(self._folder.events))
            for record in self._folder.records():
                self._plot(record)

    def log(self, record: dict[str, Any]) -> None:
        self._folder.log(record)
        if self._events:
            self._plot(record)
            self._events.flush()
        if self._on_log:
            self._on_log(dict(record))

    def finish(self, find: Callable[[], Findings] = lambda: UNFINISHED) -> str | None:
        """Returns the page's path, if one is wanted."""
        if self._events:
            self._events.close()
        if self._to == "none":
            return None
        try:
            findings = find()
        except OnnxTrainError as error:  # The curves are worth having all the same.
            findings = Findings(left_out=f"of this: {str(error).rstrip('.')}")
        if findings.left_out and findings is not UNFINISHED:
            self._observer.notify(f"The report has no answers, because {findings.left_out}.")
        write_page(self._folder, findings)
        return str(self._folder.report)

    def _plot(self, record: dict[str, Any]) -> None:
        for key, value in record.items():
            if key != "step" and value is not None:
                self._events.add_scalar(key, float(value), record["step"])
