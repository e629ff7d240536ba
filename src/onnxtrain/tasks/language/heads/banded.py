"""The loss of a frozen linear head."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import INT64, Builder, Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.ops.cross_entropy import bands, cross_entropy
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks.language.heads.common import Targets, fed, loaded
from onnxtrain.tasks.language.training_graph import TrainingGraph
from onnxtrain.transforms.linear_head import LinearHead


class BandedHead:
    """A frozen linear head, a band of the vocabulary at a time, for all the tokens at once.

    Label smoothing moves the label's weights towards the mean of all, which is linear in both the
    loss and the gradient.
    """

    def __init__(self, graph: TrainingGraph, head: LinearHead, compute: Compute) -> None:
        self._graph, self._head = graph, head
        self._load = functools.partial(loaded, graph, Compute(compute.devices[-1:]))
        self.reached: set[ir.Value] = set()
        self._bands = bands(graph.vocabulary, graph.width)
        self._score = self._load(functools.partial(self._losses, gradient=False))
        self._train = loaded(
            graph, compute.for_loss(), functools.partial(self._losses, gradient=True)
        )

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        tokens, labels, smoothing = targets
        if labels.max() >= self._graph.vocabulary:
            raise OnnxTrainError(
                f"A label is {labels.max()}, and there are {self._graph.vocabulary} classes. "
                "Check the labels."
            )
        pairs, place = np.unique([tokens, labels], axis=1, return_inverse=True)
        scaled = hidden[pairs[0]] * np.float32(self._head.scale)
        feeds = {"hidden": scaled, "labels": pairs[1].astype(np.int64)}
        losses, *gradients = (self._score if share is None else self._train)(feeds)
        if smoothing:
            owns = zip(self._rows(feeds), self._means, strict=True)
            moved, offset = (np.float32(smoothing) * (own - mean) for own, mean in owns)
            losses = losses + np.einsum("ij,ij->i", scaled, moved, dtype=np.float64) + offset
            gradients = [gradient + moved for gradient in gradients]
        total = float(losses[place].sum(dtype=np.float64))
        if share is None:
            return total, None
        return total, gradients[0][place] * np.float32(share * self._head.scale)

    def bytes(self, tokens: int, most: int) -> float:
        band, width = self._bands[0][1], self._graph.width
        return 4 * (2 * band * width + 2 * tokens * band + 8 * tokens * width)

    @functools.cached_property
    def _rows(self) -> Callable[[dict[str, Array]], list[Array]]:
        return self._load(self._pick)

    @functools.cached_property
    def _means(self) -> list[Array]:
        add_up = self._load(self._add_up)
        edges = ({"start": np.array([start]), "end": np.array([end])} for start, end in self._bands)
        sums = zip(*map(add_up, edges), strict=True)
        return [np.asarray(np.sum(each, 0) / self._graph.vocabulary, np.float32) for each in sums]

    def _losses(self, builder: Builder, *, gradient: bool) -> list[Tensor]:
        tokens = fresh_symbol()
        hidden = fed(builder, "hidden", tokens, self._graph.width)
        labels = fed(builder, "labels", tokens, dtype=INT64)
        weights = self._head.weights(builder)
        return cross_entropy(hidden, weights, self._bias(builder), labels, gradient=gradient)

    def _pick(self, builder: Builder) -> list[Tensor]:
        labels, bias = fed(builder, "labels", fresh_symbol(), dtype=INT64), self._bias(builder)
        zeros = builder.full(labels.shape, 0, ir.DataType.FLOAT)
        rows = self._head.weights(builder).rows(labels)
        return [rows, bias.op("Gather", labels) if bias else zeros]

    def _add_up(self, builder: Builder) -> list[Tensor]:
        start, end = (fed(builder, name, 1, dtype=INT64) for name in ("start", "end"))
        weights, bias = self._head.weights(builder).band(start, end), self._bias(builder)
        zero = builder.full(builder.sizes(1), 0, ir.DataType.FLOAT)
        offsets = bias.slice(0, start, end) if bias else zero
        return [weights.sum(int(self._head.by_columns), keepdims=False), offsets.total()]

    def _bias(self, builder: Builder) -> Tensor | None:
        bias = self._head.bias
        return None if bias is None else Tensor(builder, bias) * self._head.scale
