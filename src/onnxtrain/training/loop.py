"""The training loop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from onnxtrain.arrays import clear
from onnxtrain.training.optimizers import AdamW, limit_norm, step_by_norm
from onnxtrain.training.strategy import Strategy

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass(frozen=True)
class Loop:
    strategy: Strategy
    optimizer: AdamW
    batch: Callable[[int], list[Any]]
    """A step's rows, for all the ranks."""
    save: Callable[[int], None]
    save_every: int
    max_norm: float = 1.0
    around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def run(self, done: int, steps: int, report: Callable[[dict[str, Any]], None]) -> int:
        """Train until `steps` updates are made, or a signal asks to stop. Returns their number."""
        saved_at, stops = time.monotonic(), False
        with _stop_requests() as stop:
            while done < steps and not stops:
                with self.around_step():
                    record = self._step(done)
                done += 1
                report(record)
                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                overdue, stops = self.strategy.from_all([overdue, stop.is_set()]).max(0)
                if done % self.save_every == 0 or done == steps or overdue or stops:
                    self.save(done)
                    saved_at = time.monotonic()
        return done

    def _step(self, done: int) -> dict[str, Any]:
        began, strategy, rows = time.perf_counter(), self.strategy, self.batch(done)
        clear(strategy.gradients.values())
        loss = strategy.accumulate(rows, done)
        norm = strategy.gradient_norm()
        limit_norm(strategy.gradients, norm, self.max_norm)
        scale = {"loss_scale": strategy.scale.value} if strategy.scale else {}
        updated, lr = step_by_norm(self.optimizer, norm)
        return {
            "step": done + 1,
            "loss": loss if math.isfinite(loss) else None,
            "grad_norm": norm if updated else None,
            "lr": lr,
            "seconds": round(time.perf_counter() - began, 6),
            "tokens": sum(len(row.ids) for row in rows),
            **scale,
            **({} if updated else {"skipped": True}),
        }


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish and save. A second stops at once."""
    stop = threading.Event()

    def request(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
