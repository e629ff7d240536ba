"""Which rows make up each update. The step and the seed decide, so resuming needs no state."""

import math

import numpy as np

from onnxtrain.graph.storage import Array

_HELD_OUT_FRACTION = 0.05
_MOST_HELD_OUT = 200
_FEWEST_TO_HOLD_OUT_FROM = 8


def hold_out(count: int, seed: int) -> tuple[Array, Array]:
    """The rows to train on and the rows to validate on, each in the file's order."""
    held = min(math.ceil(count * _HELD_OUT_FRACTION), _MOST_HELD_OUT)
    held = held if count >= _FEWEST_TO_HOLD_OUT_FROM else 0
    order = _shuffled(count, [seed])
    return np.sort(order[held:]), np.sort(order[:held])


class Batches:
    """Every row comes once in an epoch, whose last batch may be short."""

    def __init__(self, rows: Array, size: int, seed: int | None) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self.per_epoch = math.ceil(len(rows) / size)
        self._epoch, self._order = -1, rows

    def __getitem__(self, step: int) -> list[int]:
        epoch, batch = divmod(step, self.per_epoch)
        if self._seed is not None and epoch != self._epoch:
            order = _shuffled(len(self._rows), [self._seed, epoch + 1])
            self._epoch, self._order = epoch, self._rows[order]
        return [int(row) for row in self._order[batch * self._size : (batch + 1) * self._size]]


def _shuffled(count: int, seed: list[int]) -> Array:
    # NumPy keeps a bit generator's stream the same between releases, but not `permutation`'s.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")
