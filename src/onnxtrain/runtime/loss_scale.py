"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

import numpy as np

from onnxtrain.errors import GradientError
from onnxtrain.graph.storage import Array

_FIRST, _LEAST, _MOST = 2.0**16, 2.0**-8, 2.0**24
GROWTH_INTERVAL = 2000


class LossScale:
    """A backward pass multiplies what it is given by `value`, and divides what it finds."""

    def __init__(self) -> None:
        self.value, self._good_steps = _FIRST, 0

    def update(self, *, overflowed: bool) -> None:
        if overflowed and self.value <= _LEAST:
            raise GradientError(
                "The gradients are not finite at any loss scale, so nothing was updated. The "
                "activations may be too large for fp16: use bf16 or fp32."
            )
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.value /= 2
        elif self._good_steps == GROWTH_INTERVAL:
            self.value, self._good_steps = min(2 * self.value, _MOST), 0

    def state(self) -> Array:
        return np.array([self.value, self._good_steps], np.float64)

    def restore(self, state: Array) -> None:
        self.value, self._good_steps = float(state[0]), int(state[1])
