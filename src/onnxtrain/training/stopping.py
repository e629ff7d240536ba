"""Signals that ask a run to stop."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

GRACE = 5.0
"""The seconds that a step is given to finish. Launchers kill 10 to 30 seconds after a signal."""


class Abandoned(BaseException):
    """Raised inside a step that has outlasted the grace."""


class Stopping:
    """Notes Ctrl-C, SIGTERM and a closed terminal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._may_abandon = self._is_late = False
        self._timer = threading.Timer(GRACE, self._expire)
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # Unless the run is under `nohup`.
        if hasattr(signal, "SIGBREAK"):  # Ctrl-Break, and all that one program can send on Windows.
            numbers.append(signal.SIGBREAK)
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        self._may_abandon = True
        try:
            yield
        finally:
            self._may_abandon = False

    def _note(self, number: int, _: object) -> None:
        if not self.signal:
            self.signal = number
            self._timer.start()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        elif self._is_late and self._may_abandon:
            raise Abandoned

    def _expire(self) -> None:
        self._is_late = True
        _thread.interrupt_main(signal.SIGTERM)
