"""Progress and messages, on standard error."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from tqdm import tqdm

from onnxtrain import machine
from onnxtrain.errors import plain
from onnxtrain.observer import Observer
from onnxtrain.units import show_seconds

_SECONDS_BETWEEN_LINES = 10
_BAR = "{desc} {bar} {n_fmt}/{total_fmt}{postfix}"


@dataclass
class _Stretch:
    total: int
    done: int
    done_before: int
    began: float
    bar: "tqdm[Any] | None"
    printed: float = -math.inf


class Progress(Observer):
    """A bar on a terminal or in a notebook, and a line now and then anywhere else."""

    def __init__(self, *, silent: bool = False) -> None:
        super().__init__()
        self._silent = silent
        self._is_live = not silent and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._stretch: _Stretch | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stretch and self._stretch.bar is not None:
            self._stretch.bar.close()

    def notify(self, message: str) -> None:
        if not self._silent:
            with contextlib.suppress(OSError):  # A run outlives its pipe or its terminal.
                tqdm.write(plain(self.aliased(message)), sys.stderr)

    def begin(self, activity: str, total: int, done: int = 0) -> None:
        self.__exit__()
        bar = None
        if self._is_live:
            # Always on the same line, since a notebook cannot move up to another.
            bar = tqdm(None, activity, total, False, initial=done, bar_format=_BAR, position=0)
        self._stretch = _Stretch(total, done, done, time.monotonic(), bar)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        outer, self._stretch = self._stretch, None
        if outer and outer.bar is not None:
            outer.bar.clear()
        try:
            yield
        finally:
            self.__exit__()
            self._stretch = outer

    def advance(self, count: int, record: dict[str, Any] | None = None) -> None:
        stretch, now = self._stretch, time.monotonic()
        assert stretch is not None
        stretch.done += count
        pace = (now - stretch.began) / (stretch.done - stretch.done_before)
        status = f"{show_seconds(pace * (stretch.total - stretch.done))} left"
        if record:
            speed, memory = record["tokens"] / record["seconds"], machine.resident_bytes() / 1e9
            loss = math.nan if record["loss"] is None else record["loss"]
            parts = f"loss {loss:.3f}", self.remark, f"{speed:,.0f} tokens/s", f"{memory:.2f} GB"
            status = "  ".join(filter(None, (*parts, status)))
        is_due = now - stretch.printed >= _SECONDS_BETWEEN_LINES or stretch.done == stretch.total
        if stretch.bar is not None:
            stretch.bar.set_postfix_str(status, refresh=False)
            stretch.bar.update(count)
        elif record and is_due:
            self.notify(f"step {stretch.done}/{stretch.total}  {status}")
            stretch.printed = now
