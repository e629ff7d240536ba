"""A head with its cross-entropy, as a stage. The logits of all its tokens never exist at once."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds, Rows
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import OWN_STAGE, reads
from onnxtrain.losses.cross_entropy import GROUPS
from onnxtrain.losses.linear_head import linear_head
from onnxtrain.partition.stages import StageGraph
from onnxtrain.runtime.devices import CPU, on_host
from onnxtrain.runtime.linear_heads import Chunk, FrozenHead, TrainedHead
from onnxtrain.runtime.ruler import Extent, Ruler, StageMemory, terms_of
from onnxtrain.runtime.stage import Stage
from onnxtrain.runtime.target import Target

LOGIT_BYTES = 1 << 26
"""A chunk has as many tokens as have this many bytes of logits."""


class ChunkedLoss(Stage):
    """What the loss does alike on any device."""

    _chunk: int
    """The most tokens whose logits exist at once."""

    def __init__(
        self,
        graph: StageGraph,
        seeded: Collection[ir.Value],
        live: Collection[ir.Value],
        target: Target,
    ) -> None:
        super().__init__(graph, seeded, live, target, {})
        loss = graph.nodes[-1]
        self.hidden: ir.Value = loss.meta[OWN_STAGE]
        logits, self.labels, self.weighing, *smoothing = reads(loss)
        self._smoothing = next(iter(smoothing), None)
        self._logits, self._target = logits, target
        self._label, self.repeatable = name_of(logits), False
        self._classes, self._width = (int((dims_of(v) or ())[-1]) for v in (logits, self.hidden))

    def _checked_labels(self, values: Mapping[str, Array]) -> Array:
        labels, count = (
            on_host(values[name_of(self.labels)]),
            values[name_of(self.hidden)].shape[1],
        )
        if labels.shape != (count,) or (labels >= self._classes).any():
            raise OnnxTrainError(
                f"The loss needs one label for each of {count} tokens, each one of the "
                f"{self._classes} classes or the ignored value. Check the labels."
            )
        return labels

    def _chunks(self, tokens: Array, groups: Array | None) -> Iterator[Array]:
        """The graph gives one sum for a chunk, so chunks keep within the `groups`, if given."""
        edges: Any = [] if groups is None else np.flatnonzero(np.diff(groups[tokens])) + 1
        for part in np.split(tokens, edges):
            count = math.ceil(len(part) / self._chunk_within(self.most_tokens))
            yield from np.array_split(part, count) if count else ()

    def _chunk_within(self, most_tokens: int) -> int:
        return max(1, min(self._chunk, math.ceil(most_tokens / 2)))

    def _working(self, of_chunk: Callable[[int], float]) -> Callable[[Extent, int], float]:
        """What a chunk of so many tokens takes, and three copies of all the hidden states."""

        def working(extent: Extent, most_tokens: int) -> float:
            tokens = min(extent.tokens, self._chunk_within(most_tokens))
            return 4 * 3 * extent.tokens * self._width + of_chunk(tokens)

        return working

    def _bytes_as_graph(self, ruler: Ruler) -> Callable[[int], float]:
        memory = Stage.memory(self, ruler)

        def of_chunk(tokens: int) -> float:
            chunk = Extent(1, tokens, tokens)
            return float(memory.saved @ terms_of(chunk) + memory.working(chunk, 0))

        return of_chunk


class LossStage(ChunkedLoss):
    """On the host, the forward pass finds the gradients along with the loss, and saves those.

    A linear head has a faster form. Any other runs as an ordinary stage, a chunk at a time.
    """

    def __init__(
        self,
        graph: StageGraph,
        seeded: Collection[ir.Value],
        live: Collection[ir.Value],
        target: Target,
    ) -> None:
        super().__init__(graph, seeded, live, target := replace(target, half=None))
        self._trained = [value for value in self.reached if value is not self.hidden]
        self._chunk = LOGIT_BYTES // (4 * self._classes)
        self._head: FrozenHead | TrainedHead | None = None
        self.linear = linear = linear_head(self.hidden, self._logits, self.parameter_names)
        if linear and linear.matrix.name not in self.parameter_names:
            self._head = FrozenHead(linear, target, self._label)
        elif linear and target.device == CPU:
            self._head = TrainedHead(linear, target, self._label)
        if self._trained:  # Each chunk passes over the head's whole gradient, so none is small.
            self._chunk = max(self._chunk, self._width // (3 if self._head else 2))

    def load(self) -> Counter[str]:
        return Counter() if self._head else super().load()

    def memory(self, ruler: Ruler) -> StageMemory:
        of_chunk = self._head.bytes if self._head else self._bytes_as_graph(ruler)
        return StageMemory(ruler.total(self.reached), self._working(of_chunk))

    def forward(
        self, values: Mapping[str, Array], *, save: bool, exact: bool = False
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        if (groups := values.get(GROUPS)) is None:
            losses, found = self._losses(values, save, exact)
            total = np.array(losses.sum(), self._given(values)[0].dtype)
            return {self.output_names[0]: total}, found
        # Each group's weight comes only with the backward pass. The head's own gradient needs it.
        losses, found = self._losses(values, save and not self._trained, exact)
        if save and self._trained:
            found = {name: values[name] for name in self.input_names}
        sums = np.bincount(groups, losses).astype(np.float32)
        return {self.output_names[0]: sums}, found | {GROUPS: groups}

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
        *,
        again: bool = False,
    ) -> dict[str, Array | Rows]:
        (factor,) = map(on_host, gradients.values())
        if GROUPS in saved and self._trained:
            weights = {name_of(self.weighing): self._given(saved)[2] * factor[saved[GROUPS]]}
            return {**self._losses({**parameters, **saved, **weights}, True, False)[1]}
        if GROUPS in saved:
            factor = factor[saved[GROUPS], None]
        found = ((name, gradient) for name, gradient in saved.items() if name != GROUPS)
        return {n: np.multiply(g, factor, out=None if again else g) for n, g in found}

    def _losses(
        self, values: Mapping[str, Array], save: bool, exact: bool
    ) -> tuple[Array, dict[str, Array]]:
        """Terms that add up to each group's loss, and if asked to `save`, the gradients."""
        hidden, labels, weights = self._given(values)
        self._checked_labels(values)
        values = {name: on_host(values[name]) for name in self.parameter_names} | {
            name: values[name] for name in [*self.input_names, GROUPS] if name in values
        }
        given = self._smoothing
        smoothing = float(on_host(values.get(name_of(given), known(given)))) if given else 0.0
        found = {name_of(v): np.zeros_like(values[name_of(v)]) for v in self._trained if save}
        d_hidden, terms = np.zeros_like(hidden), np.zeros(len(labels))
        run = self._head.loss if self._head else self._as_graph
        for tokens in self._chunks(
            np.flatnonzero(weights), None if self._head else values.get(GROUPS)
        ):
            chunk = Chunk(hidden[0, tokens], labels[tokens], weights[tokens], smoothing)
            losses, gradient = run(exact, chunk, values, found if save else None)
            terms[tokens[: len(losses)]] = losses
            if gradient is not None:
                d_hidden[0, tokens] = gradient
        if save and self.hidden in self.reached:
            found[name_of(self.hidden)] = d_hidden
        return terms, found

    def hits(self, values: Mapping[str, Array]) -> float:
        """The summed weights of the labels that the head finds likeliest."""
        hidden, labels, weights = self._given(values)
        total, size = 0.0, max(1, self._chunk)
        for tokens in (slice(start, start + size) for start in range(0, len(labels), size)):
            given = {**values, name_of(self.hidden): hidden[:, tokens]}
            (logits,) = self._head_alone.forward(given, save=False, exact=True)[0].values()
            total += float((on_host(logits)[0].argmax(-1) == labels[tokens]) @ weights[tokens])
        return total

    @functools.cached_property
    def _head_alone(self) -> Stage:
        graph = StageGraph(self.graph.nodes[:-1], [self.hidden], [self._logits])
        return Stage(graph, (), (), self._target, {})

    def _given(self, values: Mapping[str, Array]) -> list[Array]:
        return [on_host(values[name_of(v)]) for v in (self.hidden, self.labels, self.weighing)]

    def _chunk_within(self, most_tokens: int) -> int:
        if isinstance(self._head, FrozenHead):  # It takes the vocabulary in chunks instead.
            return sys.maxsize
        return super()._chunk_within(most_tokens)

    def _as_graph(
        self, exact: bool, chunk: Chunk, values: Mapping[str, Array], into: Feeds | None
    ) -> tuple[Array, Array | None]:
        names = map(name_of, (self.hidden, self.labels, self.weighing))
        own = dict(zip(names, (chunk.hidden[None], chunk.labels, chunk.weights), strict=True))
        outputs, saved = super().forward({**values, **own}, save=into is not None, exact=exact)
        (loss,) = map(on_host, outputs.values())
        if into is None:
            return loss.reshape(1), None
        found = super().backward(values, saved, dict.fromkeys(outputs, np.ones_like(loss)))
        for name, total in into.items():
            total += on_host(found[name])
        gradient = found.get(name_of(self.hidden))
        return loss.reshape(1), None if gradient is None else on_host(gradient)[0]
