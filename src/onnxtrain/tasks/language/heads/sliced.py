"""The loss of any head."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Extent, Footprint
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.tasks.language.heads import common
from onnxtrain.tasks.language.heads.common import Targets
from onnxtrain.tasks.language.training_graph import LABELS, SMOOTHING, TrainingGraph


class SlicedHead:
    """Any head, a few tokens at a time."""

    def __init__(
        self,
        graph: TrainingGraph,
        wrt: Sequence[ir.Value],
        parameters: dict[str, Array],
        gradients: dict[str, Array],
        compute: Compute,
    ) -> None:
        self._graph, self._parameters, self._gradients = graph, parameters, gradients
        self._program = Program(
            graph.model, graph.head_inputs, [graph.losses], wrt, compute.for_loss()
        )
        self.reached = self._program.reached
        trained = [parameters[name_of(v)].nbytes for v in self.reached if v.name in parameters]
        # Each slice makes a gradient for all of a trained head, which must be worth its while.
        self._most = max(1, max([common.LOGIT_BYTES, sum(trained) // 2]) // (4 * graph.vocabulary))

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        name, total, slopes = name_of(self._graph.hidden), 0.0, []
        tokens, labels, smoothing = targets
        for part in np.array_split(
            np.arange(len(labels)), math.ceil(len(labels) / self._piece(most))
        ):
            keep = Keep.NOTHING if share is None else Keep.ACTIVATIONS
            feeds = self._feeds(hidden[tokens[part]], labels[part], smoothing)
            outputs, tape = self._program.forward(feeds, self._parameters, keep)
            total += sum(float(losses.sum(dtype=np.float64)) for losses in outputs.values())
            if share is not None:
                seeds = {name: np.full_like(losses, share) for name, losses in outputs.items()}
                found = self._program.backward(tape, seeds, self._parameters, self._gradients)
                slopes += [found[name][0]] if name in found else []
        return total, np.concatenate(slopes) if slopes else None

    def bytes(self, tokens: int, most: int) -> float:
        piece = min(tokens, self._piece(most))
        return float(self._footprint.peaks(Extent(1, piece, piece))[0])

    def _piece(self, most: int) -> int:
        return min(self._most, math.ceil(most / 2))

    @functools.cached_property
    def _footprint(self) -> Footprint:
        def feeds(lengths: Sequence[int]) -> dict[str, Array]:
            hidden = np.zeros((sum(lengths), self._graph.width), np.float32)
            return self._feeds(hidden, np.zeros(len(hidden), np.int64), 0)

        return Footprint(self._program, feeds)

    def _feeds(self, hidden: Array, labels: Array, smoothing: float) -> dict[str, Array]:
        return {
            name_of(self._graph.hidden): hidden[None],
            LABELS: labels[None],
            SMOOTHING: np.array(smoothing, hidden.dtype),
        }
