"""Ending this rank when another falls silent, which would leave a collective waiting for ever."""

import contextlib
import os
import sys
import threading
import time
from typing import Any, Self

SILENCE = 30.0
"""In seconds."""
LOST = (
    "Rank {own} lost {other}, which was killed, failed or cannot be reached, and so it stops too. "
    "Start the ranks again with --resume, to continue from the last checkpoint."
)
_BEATS = 15
"""In one stretch of silence."""


class Watchdog:
    """Each rank counts up in the shared store, and watches the others' counts."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        # A connection of its own, since a call that waits in the store holds up all others.
        self._store, self._rank = store.clone(), rank
        self._heard = dict.fromkeys(range(size), time.monotonic())
        self._done = threading.Event()
        # Two threads, since the first hangs when the store's machine is the one that is gone.
        self._threads = [threading.Thread(target=t, daemon=True) for t in (self._beat, self._watch)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(1)

    def _beat(self) -> None:
        counts = dict.fromkeys(self._heard, 0)
        while not self._done.wait(SILENCE / _BEATS):
            with contextlib.suppress(RuntimeError):  # A store that is gone counts as silence.
                for rank, before in counts.items():
                    counts[rank] = self._store.add(f"beats/{rank}", int(rank == self._rank))
                    if counts[rank] != before:
                        self._heard[rank] = time.monotonic()

    def _watch(self) -> None:
        awake = checked = time.monotonic()
        while not self._done.wait(SILENCE / _BEATS):
            now = time.monotonic()
            if now - checked > SILENCE / 2:  # It was this process that stood still.
                awake = now
            checked = now
            if silent := [r for r, at in self._heard.items() if now - max(at, awake) > SILENCE]:
                # Its own count stands still when the store is gone, and rank 0's machine has that.
                other = 0 if self._rank in silent else silent[0]
                print(
                    LOST.format(own=self._rank, other=f"rank {other}"), file=sys.stderr, flush=True
                )
                os._exit(1)  # The main thread cannot be interrupted inside a collective.
