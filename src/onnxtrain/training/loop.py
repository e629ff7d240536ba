"""The training loop."""

import contextlib
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from onnxtrain.graph.mapping import ChangedFileError
from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.step import Strategy
from onnxtrain.training.stopping import Abandoned, Stopping

_SECONDS_BETWEEN_CHECKPOINTS = 600
_LONG_STEP = 15
"""In seconds. A launcher would not wait for such a step to end."""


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
        strategy, alone = self.strategy, self.strategy.size == 1
        saved, saved_at, stop = done, time.monotonic(), 0
        with Stopping() as stopping:
            while done < steps and not stop:
                # Ranks can save only together, which is between steps.
                can_leave = alone or saved == done
                guard = stopping.abandonable if can_leave else contextlib.nullcontext
                try:
                    with self.around_step():
                        record = strategy.step(self.optimizer, self.batch(done), done + 1, guard)
                except (Abandoned, ChangedFileError) as error:
                    strategy.network.settle(keep=False)
                    if alone and saved < done:
                        self.save(done)
                    if isinstance(error, Abandoned):
                        return done, stopping.signal
                    raise
                done += 1
                try:
                    report(record)
                except KeyboardInterrupt:  # From a callback. The step is whole, and can be saved.
                    stopping.signal = signal.SIGINT
                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                overdue |= not alone and record["seconds"] > _LONG_STEP
                overdue, stop = strategy.from_all([overdue, stopping.signal]).max(0)
                if done % self.save_every == 0 or done == steps or overdue or stop:
                    self.save(done)
                    saved, saved_at = done, time.monotonic()
        return done, int(stop)
