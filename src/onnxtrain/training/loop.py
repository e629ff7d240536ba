"""The training loop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from onnxtrain.arrays import clear
from onnxtrain.graph.storage import Array
from onnxtrain.training import checkpoints
from onnxtrain.training.optimizers import AdamW, Trainable, clip_grad_norm
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.schedules import Schedule

_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass(frozen=True)
class Loop:
    model: Trainable
    optimizer: AdamW
    schedule: Schedule
    accumulate: Callable[[int], tuple[float, int]]
    """Adds one step's gradients to the model's. Returns the loss and the number of tokens."""
    state: Mapping[str, Array]
    """What a checkpoint holds of the model."""
    folder: RunFolder
    save_every: int
    max_norm: float = 1.0
    around_step: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

    def run(self, done: int, steps: int, report: Callable[[dict[str, Any]], None]) -> int:
        """Train until `steps` updates are made, or a signal asks to stop. Returns their number."""
        saved_at = time.monotonic()
        with _stop_requests() as stop:
            while done < steps and not stop.is_set():
                with self.around_step():
                    record = self._step(done)
                done += 1
                self.folder.log(record)
                report(record)
                overdue = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                if done % self.save_every == 0 or done == steps or overdue or stop.is_set():
                    self._save(done)
                    saved_at = time.monotonic()
        return done

    def _step(self, done: int) -> dict[str, Any]:
        began = time.perf_counter()
        clear(self.model.gradients.values())
        loss, tokens = self.accumulate(done)
        norm = clip_grad_norm(self.model, self.max_norm)
        self.optimizer.step()
        return {
            "step": done + 1,
            "loss": loss,
            "grad_norm": norm,
            "lr": self.schedule(done),
            "seconds": round(time.perf_counter() - began, 6),
            "tokens": tokens,
        }

    def _save(self, step: int) -> None:
        state = self.state, self.optimizer.state_dict()
        checkpoint = checkpoints.Checkpoint(step, self.folder.settle_log(), *state)
        checkpoints.save(self.folder.checkpoints, checkpoint)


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
