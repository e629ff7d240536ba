"""The training loop."""

import contextlib
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from onnxtrain.graph.mapping import ChangedFileError
from onnxtrain.runtime.devices import OutOfDeviceMemoryError
from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.step import Strategy
from onnxtrain.training.stopping import Abandoned, Stopping
from onnxtrain.training.validation import Validation

SECONDS_BETWEEN_CHECKPOINTS = 600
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
    validation: Validation
    validate: Callable[[int], dict[str, Any]]
    """Gives the log's line for a step."""
    around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def run(
        self, done: int, steps: int, report: Callable[[dict[str, Any]], None]
    ) -> tuple[int, int]:
        """Train until `steps` updates are made, or patience runs out.

        Returns the number of updates, and the signal that cut the run short, if one did.
        """
        strategy, validation, alone = self.strategy, self.validation, self.strategy.size == 1
        saved, saved_at, stop = done, time.monotonic(), 0
        is_over = done == steps or validation.is_out_of_patience
        with Stopping() as stopping:
            while not is_over and not stop:
                # Ranks can save only together, which is between steps.
                can_leave = alone or saved == done
                guard = stopping.abandonable if can_leave else contextlib.nullcontext
                try:
                    record = self._advance(done, guard)
                except (Abandoned, ChangedFileError, OutOfDeviceMemoryError) as error:
                    strategy.network.settle(keep=False)
                    if alone and saved < done:
                        self.save(done)
                    if isinstance(error, Abandoned):
                        return done, stopping.signal
                    raise
                done = record["step"]
                validation.note([record])
                try:
                    report(record)
                except KeyboardInterrupt:  # From a callback. The step is whole, and can be saved.
                    stopping.signal = signal.SIGINT
                overdue = time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
                overdue |= not alone and record.get("seconds", 0) > _LONG_STEP
                overdue, stop = strategy.from_all([overdue, stopping.signal]).max(0)
                is_over = done == steps or validation.is_out_of_patience
                is_wanted = done % self.save_every == 0 or done == validation.spared
                if saved < done and (is_wanted or is_over or overdue or stop):
                    self.save(done)
                    saved, saved_at = done, time.monotonic()
        return done, 0 if is_over else int(stop)

    def _advance(
        self, done: int, guard: Callable[[], AbstractContextManager[object]]
    ) -> dict[str, Any]:
        """Validate if that is due, and else make the next update."""
        if self.validation.is_due(done):
            with guard():
                return self.validate(done)
        with self.around_step():
            return self.strategy.step(self.optimizer, self.batch(done), done + 1, guard)
