"""Progress and messages, on standard error. Results go to standard output."""

import math
import time
from types import TracebackType
from typing import Any, Self

import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
from rich.text import Text

from onnxtrain.cli.profiles import profile_text
from onnxtrain.errors import plain
from onnxtrain.tasks.observer import Observer

_SECONDS_BETWEEN_LINES = 10


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, soft_wrap=True, markup=False, highlight=False, emoji=False)


class Display(Observer):
    """A bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, *, silent: bool = False) -> None:
        self._console = console(stderr=True)
        self._console.quiet = silent
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
        )
        self._task: TaskID | None = None
        self._began = self._printed = 0.0
        self._total = self._done = self._done_before = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def notify(self, message: str) -> None:
        self._console.print(Text(plain(message)))

    def profiled(self, profile: dict[str, Any]) -> None:
        self.notify(profile_text(profile))

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        if self._task is not None:
            self._progress.remove_task(self._task)
        self._task = self._progress.add_task(activity, total=total, completed=done, status="")
        self._total, self._done, self._done_before = total, done, done
        self._began, self._printed = time.monotonic(), -_SECONDS_BETWEEN_LINES

    def advance(self, count: int, record: dict[str, Any] | None = None) -> None:
        assert self._task is not None
        self._done += count
        now = time.monotonic()
        pace = (now - self._began) / (self._done - self._done_before)
        minutes, seconds = divmod(round(pace * (self._total - self._done)), 60)
        status = f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        if record:
            speed = record["tokens"] / record["seconds"]
            memory = psutil.Process().memory_info().rss / 1e9
            loss = math.nan if record["loss"] is None else record["loss"]
            status = f"loss {loss:.3f}  {speed:,.0f} tokens/s  {memory:.2f} GB  {status}"
            due = now - self._printed >= _SECONDS_BETWEEN_LINES or self._done == self._total
            if due and not self._console.is_terminal:
                self.notify(f"step {self._done}/{self._total}  {status}")
                self._printed = now
        self._progress.update(self._task, completed=self._done, status=status)
