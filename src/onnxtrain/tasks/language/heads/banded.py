"""The loss of a frozen linear head."""

import functools

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.rules import quantized
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import INT64, Builder, Tensor, matmul
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.devices import Device, on_host
from onnxtrain.tasks.language.heads import common
from onnxtrain.tasks.language.heads.common import Targets, fed, loaded, softmax, summed_loss
from onnxtrain.tasks.language.training_graph import TrainingGraph
from onnxtrain.transforms.linear_head import LinearHead


class BandedHead:
    """A frozen linear head, a band of the vocabulary at a time, for all the tokens at once.

    A token's loss is `logsumexp(logits) - target . hidden`, where the target is its label's
    weights, smoothed towards the mean of all. The gradient is the softmax's average of the weights,
    less the target. That average builds up band by band, so each is dequantized once.
    """

    def __init__(self, graph: TrainingGraph, head: LinearHead, device: Device) -> None:
        self._graph, self._head = graph, head
        load = functools.partial(loaded, graph, device)
        self.reached: set[ir.Value] = set()
        width = min(common.BAND, max(1, quantized.BAND_WEIGHTS // graph.width))
        edges = [*range(0, graph.vocabulary, width), graph.vocabulary]
        self._bands = [
            {"start": np.array([start]), "end": np.array([min(start + width, edges[-1])])}
            for start in edges[:-1]
        ]
        self._band_width = min(width, graph.vocabulary)
        self._rows, self._sums = load(self._pick), load(self._add_up)
        self._score = load(lambda builder: self._extend(builder)[:1], stays=True)
        self._train = load(self._extend, stays=True)

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        tokens, labels, smoothing = targets
        distinct, place = np.unique(tokens, return_inverse=True)
        hidden = hidden[distinct] * np.float32(self._head.scale)
        lowest = np.finfo(np.float32).min / 2
        state = [np.full((len(hidden), 1), lowest, np.float32), np.zeros_like(hidden)]
        for band in self._bands:
            feeds = dict(zip(("log_sum", "average"), state, strict=False), hidden=hidden, **band)
            state = (self._score if share is None else self._train)(feeds)
        state = list(map(on_host, state))
        target, offset = self._rows({"tokens": labels})
        if smoothing:
            pairs = zip((target, offset), self._means, strict=True)
            target, offset = (own + np.float32(smoothing) * (mean - own) for own, mean in pairs)
        total = summed_loss(state[0][place, 0], hidden[place], target, offset)
        if share is None:
            return total, None
        return total, (state[1][place] - target) * np.float32(share * self._head.scale)

    def bytes(self, tokens: int, most: int) -> float:
        band, width = self._band_width, self._graph.width
        return 4 * (2 * band * width + 2 * tokens * band + 8 * tokens * width)

    @functools.cached_property
    def _means(self) -> list[Array]:
        sums = zip(*map(self._sums, self._bands), strict=True)
        return [np.asarray(np.sum(each, 0) / self._graph.vocabulary, np.float32) for each in sums]

    def _extend(self, builder: Builder) -> list[Tensor]:
        """Take one more band into the log of the sum, and into the average."""
        tokens, width = fresh_symbol(), self._graph.width
        hidden, average = (fed(builder, name, tokens, width) for name in ("hidden", "average"))
        before = fed(builder, "log_sum", tokens, 1)
        weights, bias = self._band(builder)
        by_columns = self._head.by_columns
        logits = hidden.op("Gemm", weights, bias, transB=int(not by_columns))
        shares, own = softmax(logits)
        larger = before.op("Max", own)
        old, new = (before - larger).op("Exp"), (own - larger).op("Exp")
        mixed = matmul(shares, weights, flip_b=by_columns)
        whole = old + new
        return [larger + whole.op("Log"), average * (old / whole) + mixed * (new / whole)]

    def _pick(self, builder: Builder) -> list[Tensor]:
        tokens = fed(builder, "tokens", fresh_symbol(), dtype=INT64)
        bias = self._bias(builder)
        zeros = builder.full(tokens.shape, 0, ir.DataType.FLOAT)
        return [self._head.rows(tokens), bias.op("Gather", tokens) if bias else zeros]

    def _add_up(self, builder: Builder) -> list[Tensor]:
        weights, bias = self._band(builder)
        zero = builder.full(builder.sizes(1), 0, ir.DataType.FLOAT)
        return [weights.sum(int(self._head.by_columns), keepdims=False), (bias or zero).total()]

    def _band(self, builder: Builder) -> tuple[Tensor, Tensor | None]:
        start, end = (fed(builder, name, 1, dtype=INT64) for name in ("start", "end"))
        bias = self._bias(builder)
        return self._head.band(start, end), bias and bias.slice(0, start, end)

    def _bias(self, builder: Builder) -> Tensor | None:
        bias = self._head.bias
        return None if bias is None else Tensor(builder, bias) * self._head.scale
