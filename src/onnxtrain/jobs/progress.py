"""Progress and messages, on standard error."""

import contextlib
import math
import sys
import time
from typing import Any, Self

from tqdm import tqdm

from onnxtrain import machine
from onnxtrain.errors import plain
from onnxtrain.observer import Observer
from onnxtrain.units import show_seconds

_SECONDS_BETWEEN_LINES = 10
_BAR = "{desc} {bar} {n_fmt}/{total_fmt}{postfix}"


class Progress(Observer):
    """A bar on a terminal or in a notebook, and a line now and then anywhere else."""

    def __init__(self, *, silent: bool = False) -> None:
        super().__init__()
        self._silent = silent
        self._is_live = not silent and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._bar: tqdm[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def notify(self, message: str) -> None:
        if not self._silent:
            with contextlib.suppress(OSError):  # A run outlives its pipe or its terminal.
                tqdm.write(plain(self.aliased(message)), sys.stderr)

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self.__exit__()
        if self._is_live:
            self._bar = tqdm(desc=activity, total=total, initial=done, leave=False, bar_format=_BAR)
        self._total, self._done, self._done_before = total, done, done
        self._began, self._printed = time.monotonic(), -math.inf

    def advance(self, count: int, record: dict[str, Any] | None = None) -> None:
        self._done += count
        now = time.monotonic()
        pace = (now - self._began) / (self._done - self._done_before)
        status = f"{show_seconds(pace * (self._total - self._done))} left"
        if record:
            speed, memory = record["tokens"] / record["seconds"], machine.resident_bytes() / 1e9
            loss = math.nan if record["loss"] is None else record["loss"]
            status = f"loss {loss:.3f}  {speed:,.0f} tokens/s  {memory:.2f} GB  {status}"
        is_due = now - self._printed >= _SECONDS_BETWEEN_LINES or self._done == self._total
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(count)
        elif record and is_due:
            self.notify(f"step {self._done}/{self._total}  {status}")
            self._printed = now
