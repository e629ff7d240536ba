"""Some rows of a batch, ready to run."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

from onnxtrain.graph.storage import Array
from onnxtrain.runtime.program import Keep, Program

Sums = Sequence[float]
"""The summed loss, then any other score."""


@dataclass(frozen=True)
class Slice:
    feeds: dict[str, Array]
    finish: Callable[[dict[str, Array]], tuple[Sums, dict[str, Array]]]
    """From the program's outputs to the sums, and in training to those outputs' gradients."""

    def run(
        self,
        program: Program,
        parameters: MutableMapping[str, Array],
        gradients: Mapping[str, Array] | None,
    ) -> Sums:
        """Add to the gradients, if they are given."""
        keep = Keep.NOTHING if gradients is None else Keep.ACTIVATIONS
        outputs, tape = program.forward(self.feeds, parameters, keep)
        sums, seeds = self.finish(outputs)
        outputs.clear()
        program.after_stage()
        if gradients is not None:
            program.backward(tape, seeds, parameters, gradients)
        return sums
