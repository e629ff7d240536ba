"""A head with its cross-entropy on a GPU, which the hidden states never leave."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds, Rows
from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.losses.cross_entropy import GROUPS
from onnxtrain.partition.stages import StageGraph
from onnxtrain.runtime.device_math import added, mapped
from onnxtrain.runtime.devices import on_host
from onnxtrain.runtime.loss_stage import ChunkedLoss
from onnxtrain.runtime.ruler import Ruler, StageMemory
from onnxtrain.runtime.target import Target

LOGIT_BYTES = 1 << 28
_WHOLE = "whole"


class DeviceLossStage(ChunkedLoss):
    """An ordinary stage on a chunk of tokens at a time, so it has mixed precision as any does.

    One chunk saves what it needs. Of several, each runs forward again for its backward pass.
    """

    def __init__(
        self,
        graph: StageGraph,
        seeded: Collection[ir.Value],
        live: Collection[ir.Value],
        target: Target,
    ) -> None:
        super().__init__(graph, seeded, live, target)
        self._chunk = max(1, LOGIT_BYTES // (4 * self._classes))

    def memory(self, ruler: Ruler) -> StageMemory:
        return StageMemory(ruler.total(()), self._working(self._bytes_as_graph(ruler)))

    def forward(
        self, values: Mapping[str, Array], *, save: bool, exact: bool = False
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        groups, chunks = values.get(GROUPS), self._spans(values)
        if groups is None and len(chunks) == 1:
            outputs, saved = super().forward(values, save=save, exact=exact)
            return outputs, saved | {_WHOLE: np.array(True)}
        sums = np.zeros(() if groups is None else groups.max() + 1)
        for chunk, given in zip(chunks, self._parts(values, chunks), strict=True):
            (loss,) = super().forward(given, save=False, exact=exact)[0].values()
            sums[() if groups is None else groups[chunk.start]] += on_host(loss)
        kept = {name: values[name] for name in [*self.input_names, GROUPS] if name in values}
        return {self.output_names[0]: sums.astype(np.float32)}, kept if save else {}

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
        *,
        again: bool = False,
    ) -> dict[str, Array | Rows]:
        if _WHOLE in saved:
            return super().backward(parameters, saved, gradients, again=again)
        ((name, factors),), chunks, hidden = gradients.items(), self._spans(saved), self.hidden
        own = {each: parameters[each] for each in self.parameter_names}
        totals: dict[str, Any] = {}
        pieces = []
        for chunk, given in zip(chunks, self._parts({**own, **saved}, chunks), strict=True):
            factor = on_host(factors)[saved[GROUPS][chunk.start] if GROUPS in saved else ()]
            kept = super().forward(given, save=True)[1]
            found = super().backward(own, kept, {name: np.asarray(factor)})
            pieces += [found.pop(name_of(hidden))] if hidden in self.reached else []
            totals |= {n: added(totals[n], g) if n in totals else g for n, g in found.items()}
        if pieces:
            (totals[name_of(hidden)],) = next(mapped(_joined, self.device, [pieces]))
        return totals

    def _spans(self, values: Mapping[str, Array]) -> list[slice]:
        count = len(self._checked_labels(values))
        chunks = self._chunks(np.arange(count), values.get(GROUPS))
        return [slice(int(each[0]), int(each[-1]) + 1) for each in chunks] or [slice(0, 0)]

    def _parts(self, values: Mapping[str, Array], chunks: Sequence[slice]) -> Iterator[Feeds]:
        given = {name: values[name] for name in [*self.input_names, *self.parameter_names]}
        hidden, *others = map(name_of, (self.hidden, self.labels, self.weighing))
        on_the_host = {name: on_host(values[name]) for name in others}
        for chunk in chunks:
            edges = [chunk.start], [chunk.stop]
            (part,) = next(mapped(_sliced, self.device, [[values[hidden]]], *edges))
            yield given | {hidden: part} | {name: a[chunk] for name, a in on_the_host.items()}


def _sliced(edges: Sequence[Tensor], hidden: Tensor) -> list[Tensor]:
    return [hidden.op("Slice", *edges, hidden.builder.sizes(1))]


def _joined(shared: Sequence[Tensor], *pieces: Tensor) -> list[Tensor]:
    return [pieces[0].op("Concat", *pieces[1:], axis=1)]
