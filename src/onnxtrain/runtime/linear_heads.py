"""The two fast forms of a linear head's cross-entropy: for a frozen matrix, and a trained one.

Label smoothing moves a label's weights towards the mean of all, which is linear in both the loss
and the gradient.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.graph.dims import fresh_symbol, known
from onnxtrain.graph.expression import INT64, Builder, Tensor, matmul
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import free_values, nodes_for
from onnxtrain.losses.linear_head import LinearHead
from onnxtrain.ops import cross_entropy
from onnxtrain.ops.cross_entropy import bands, linear_cross_entropy
from onnxtrain.ops.registry import FLOAT
from onnxtrain.runtime.target import Target
from onnxtrain.runtime.weights import Weight

_Graph = Callable[[Feeds], list[Array]]


class Chunk(NamedTuple):
    hidden: Array
    labels: Array
    weights: Array
    smoothing: float


class _Head:
    """`label` names the head in a profile."""

    def __init__(self, head: LinearHead, target: Target, label: str) -> None:
        self._head, self._target, self._label = head, target, label
        self._classes, self._width = head.classes, head.width

    def _load(self, build: Callable[[Builder], list[Tensor]], *, int8: bool = False) -> _Graph:
        """A function that runs what `build` makes. It feeds the frozen weights itself."""
        target = replace(self._target, int8=int8)
        outputs = [tensor.value for tensor in build(Builder(target.opset))]
        nodes = nodes_for(outputs)
        inputs = [value for value in free_values(nodes) if known(value) is None]
        weights = {name_of(v): Weight.of(tensor_of(v)) for v in inputs if v.const_value}
        run = target.load(target.lower(nodes), inputs, outputs)[0].run
        return lambda feeds: [*run(weights | feeds, counted_as=(self._label, "forward")).values()]


class FrozenHead(_Head):
    """A chunk of the vocabulary at a time for all tokens, so each weight is dequantized once."""

    def __init__(self, head: LinearHead, target: Target, label: str) -> None:
        super().__init__(head, target, label)
        self._bands = bands(self._classes, self._width)
        self._score = self._load(functools.partial(self._losses, gradient=False))
        self._train = self._load(functools.partial(self._losses, gradient=True), int8=target.int8)

    def loss(
        self, exact: bool, chunk: Chunk, values: Mapping[str, Array], into: Feeds | None
    ) -> tuple[Array, Array | None]:
        """The weighted losses and, unless `into` is None, their gradient for the hidden states."""
        scale = np.float32(self._head.scale)
        feeds = {"hidden": chunk.hidden * scale, "labels": chunk.labels}
        run = self._train if into is not None else self._score
        if into is None and self._target.int8 and not exact:
            run = self._rounded
        losses, *gradients = run(feeds)
        if chunk.smoothing:
            owns = zip(self._rows(feeds), self._means, strict=True)
            moved, offset = (np.float32(chunk.smoothing) * (own - mean) for own, mean in owns)
            losses = losses + _dots(feeds["hidden"], moved) + offset
            gradients = [gradient + moved for gradient in gradients]
        gradient = gradients[0] * (scale * chunk.weights[:, None]) if gradients else None
        return losses * chunk.weights, gradient

    def bytes(self, tokens: int) -> float:
        band, width = self._bands[0][1], self._width
        return 4 * (2 * band * width + 2 * tokens * band + 8 * tokens * width)

    @functools.cached_property
    def _rounded(self) -> _Graph:
        return self._load(functools.partial(self._losses, gradient=False), int8=True)

    @functools.cached_property
    def _rows(self) -> _Graph:
        return self._load(self._pick)

    @functools.cached_property
    def _means(self) -> list[Array]:
        add_up = self._load(self._add_up)
        edges = ({"start": np.array([start]), "end": np.array([end])} for start, end in self._bands)
        sums = zip(*map(add_up, edges), strict=True)
        return [np.asarray(np.sum(each, 0) / self._classes, np.float32) for each in sums]

    def _losses(self, builder: Builder, *, gradient: bool) -> list[Tensor]:
        tokens = fresh_symbol()
        hidden = builder.input("hidden", FLOAT, tokens, self._width)
        labels, weights = builder.input("labels", INT64, tokens), self._head.weights(builder)
        return linear_cross_entropy(hidden, weights, self._bias(builder), labels, gradient=gradient)

    def _pick(self, builder: Builder) -> list[Tensor]:
        labels, bias = builder.input("labels", INT64, fresh_symbol()), self._bias(builder)
        offsets = bias.op("Gather", labels) if bias else builder.full(labels.shape, 0, FLOAT)
        return [self._head.weights(builder).rows(labels), offsets]

    def _add_up(self, builder: Builder) -> list[Tensor]:
        start, end = (builder.input(name, INT64, 1) for name in ("start", "end"))
        weights, bias = self._head.weights(builder).band(start, end), self._bias(builder)
        offsets = bias.slice(0, start, end) if bias else builder.full(builder.sizes(1), 0, FLOAT)
        return [weights.sum(int(self._head.by_columns), keepdims=False), offsets.total()]

    def _bias(self, builder: Builder) -> Tensor | None:
        bias = self._head.bias
        return None if bias is None else Tensor(builder, bias) * self._head.scale


class TrainedHead(_Head):
    """The gradient is added up a band of the vocabulary at a time, and so exists only once."""

    def __init__(self, head: LinearHead, target: Target, label: str) -> None:
        super().__init__(head, target, label)
        self._score = self._load(lambda builder: self._softmax(builder)[:1])
        self._train, self._band = self._load(self._softmax), self._load(self._band_gradients)

    def loss(
        self, exact: bool, chunk: Chunk, values: Mapping[str, Array], into: Feeds | None
    ) -> tuple[Array, Array | None]:
        """As `FrozenHead.loss`. It also adds the head's own gradients `into` their arrays."""
        head, (hidden, labels, weights, smoothing) = self._head, chunk
        scale, matrix = np.float32(head.scale), values[name_of(head.matrix)]
        bias = np.zeros(self._classes, np.float32)
        if (own := head.bias) is not None:
            bias = scale * (tensor_of(own).numpy() if own.const_value else values[name_of(own)])
        feeds = {"hidden": hidden * scale, "matrix": matrix, "bias": bias}
        log_sums, *others = (self._score if into is None else self._train)(feeds)
        target, offset = (
            (1 - smoothing) * each[labels] + (smoothing * each.mean(0) if smoothing else 0)
            for each in (matrix.T if head.by_columns else matrix, bias)
        )
        # The two terms are rounded apart, so a sure answer may come out just below zero.
        losses = np.maximum(log_sums[:, 0] - _dots(feeds["hidden"], target) - offset, 0)
        if into is None:
            return losses * weights, None
        (probabilities, average), factors = others, scale * weights[:, None]
        probabilities[np.arange(len(labels)), labels] -= 1 - smoothing
        feeds = {"errors": probabilities, "hidden": hidden * factors, "factors": factors}
        self._add_gradients(feeds | {"spread": np.array(smoothing / self._classes, "f")}, into)
        return losses * weights, (average - target) * factors

    def bytes(self, tokens: int) -> float:
        band, width = min(cross_entropy.BAND, self._classes), self._width
        return 4 * (2 * tokens * self._classes + band * (width + 3 * tokens) + 6 * tokens * width)

    def _add_gradients(self, feeds: Feeds, into: Feeds) -> None:
        head = self._head
        matrix, bias = (into.get(name_of(v)) if v else None for v in (head.matrix, head.bias))
        for start in range(0, self._classes, cross_entropy.BAND) if into else ():
            band = slice(start, start + cross_entropy.BAND)
            edges = {"start": np.array([band.start]), "end": np.array([band.stop])}
            of_matrix, of_bias = self._band(feeds | edges)
            if matrix is not None:
                matrix[(slice(None), band) if head.by_columns else band] += of_matrix
            if bias is not None:
                bias[band] += of_bias[0]

    def _softmax(self, builder: Builder) -> list[Tensor]:
        """The log of each token's sum, its probabilities, and the weights that those average to."""
        shape, by_columns = (self._classes, self._width), self._head.by_columns
        hidden = builder.input("hidden", FLOAT, fresh_symbol(), self._width)
        matrix = builder.input("matrix", FLOAT, *(shape[::-1] if by_columns else shape))
        bias = builder.input("bias", FLOAT, self._classes)
        p, log_sums = cross_entropy.softmax(hidden.op("Gemm", matrix, bias, transB=1 - by_columns))
        return [log_sums, p, matmul(p, matrix, flip_b=by_columns)]

    def _band_gradients(self, builder: Builder) -> list[Tensor]:
        tokens = fresh_symbol()
        hidden = builder.input("hidden", FLOAT, tokens, self._width)
        start, end = (builder.input(name, INT64, 1) for name in ("start", "end"))
        band = builder.input("errors", FLOAT, tokens, self._classes).slice(1, start, end)
        band -= builder.input("spread", FLOAT)
        first, second = (hidden, band) if self._head.by_columns else (band, hidden)
        factors = builder.input("factors", FLOAT, tokens, 1)
        return [matmul(first, second, flip_a=True), matmul(factors, band, flip_a=True)]


def _dots(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", first, second, dtype=np.float64))
