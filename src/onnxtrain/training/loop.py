"""The training loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.step import Strategy

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass(frozen=True)
class Loop:
    strategy: Strategy
    optimizer: AdamW
    batch: Callable[[int], list[Any]]
    """A step's rows, for all the ranks."""
    save: Callable[[int], None]
    save_every: int
    around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def run(
        self, done: int, steps: int, report: Callable[[dict[str, Any]], None]
    ) -> tuple[int, int]:
        """Train until `steps` updates are made. Returns their number, and any signal to stop."""
        saved_at, stop = time.monotonic(), 0
        with _stop_requests() as requests:
            while done < steps and not stop:
                with self.around_step():
                    record = self.strategy.step(self.optimizer, self.batch(done), done + 1)
                done += 1
                try:
                    report(record)
                except KeyboardInterrupt:  # From a callback. The step is whole, and can be saved.
                    requests.append(signal.SIGINT)
                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                overdue, stop = self.strategy.from_all([overdue, max(requests, default=0)]).max(0)
                if done % self.save_every == 0 or done == steps or overdue or stop:
                    self.save(done)
                    saved_at = time.monotonic()
        return done, int(stop)


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM lets the step finish and save. A second stops at once."""
    requests: list[int] = []

    def request(number: int, _: object) -> None:
        if requests:
            raise KeyboardInterrupt
        requests.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requests
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
