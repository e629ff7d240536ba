"""The loss of a linear head whose matrix is a parameter."""

import functools
import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.dims import fresh_symbol
from onnxtrain.graph.expression import INT64, Builder, Tensor, matmul
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.ops import cross_entropy
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks.language.heads import common
from onnxtrain.tasks.language.heads.common import Targets, fed, loaded
from onnxtrain.tasks.language.training_graph import TrainingGraph
from onnxtrain.transforms.linear_head import LinearHead


class VariableHead:
    """A few tokens at a time, on the CPU.

    The matrix's gradient is added up a band of the vocabulary at a time, so that no second array
    of its size exists.
    """

    def __init__(
        self,
        graph: TrainingGraph,
        head: LinearHead,
        wrt: Collection[ir.Value],
        parameters: dict[str, Array],
        gradients: dict[str, Array],
    ) -> None:
        self._graph, self._head = graph, head
        self._parameters, self._gradients = parameters, gradients
        self.reached = {value for value in (head.matrix, head.bias) if value and value in wrt}
        # Each slice makes a pass over the whole gradient, which must be worth its while.
        self._most = max(1, common.LOGIT_BYTES // (4 * graph.vocabulary), graph.width // 3)
        load = functools.partial(loaded, graph, Compute())
        self._score = load(lambda builder: self._shares(builder)[:1])
        self._train, self._band = load(self._shares), load(self._band_gradients)

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        head, (tokens, labels, smoothing) = self._head, targets
        if labels.max() >= self._graph.vocabulary:
            raise OnnxTrainError(
                f"A label is {labels.max()}, and there are {self._graph.vocabulary} classes. "
                "Check the labels."
            )
        matrix, bias = self._parameters[name_of(head.matrix)], self._bias()
        rows = matrix.T if head.by_columns else matrix
        means = [smoothing * each.mean(0) if smoothing else 0 for each in (rows, bias)]
        total, slopes = 0.0, []
        for part in np.array_split(
            np.arange(len(labels)), math.ceil(len(labels) / self._piece(most))
        ):
            scaled = hidden[tokens[part]] * np.float32(head.scale)
            feeds = {"hidden": scaled, "matrix": matrix, "bias": bias}
            log_sums, *others = (self._score if share is None else self._train)(feeds)
            target, offset = (
                (1 - smoothing) * each[labels[part]] + mean
                for each, mean in zip((rows, bias), means, strict=True)
            )
            total += summed_loss(log_sums[:, 0], scaled, target, offset)
            if share is not None:
                slopes.append((others.pop() - target) * np.float32(share * head.scale))
                self._add_gradients(others.pop(), scaled, labels[part], smoothing, share)
        return total, np.concatenate(slopes) if slopes else None

    def bytes(self, tokens: int, most: int) -> float:
        piece, width = min(tokens, self._piece(most)), self._graph.width
        band = min(cross_entropy.BAND, self._graph.vocabulary)
        return 4 * (
            2 * piece * self._graph.vocabulary + band * (width + 3 * piece) + 6 * piece * width
        )

    def _piece(self, most: int) -> int:
        return min(self._most, math.ceil(most / 2))

    def _bias(self) -> Array:
        if (bias := self._head.bias) is None:
            return np.zeros(self._graph.vocabulary, np.float32)
        stored = tensor_of(bias).numpy() if bias.const_value else self._parameters[name_of(bias)]
        return np.asarray(stored * np.float32(self._head.scale))

    def _add_gradients(
        self, shares: Array, scaled: Array, labels: Array, smoothing: float, share: float
    ) -> None:
        head, size = self._head, self._graph.vocabulary
        shares[np.arange(len(labels)), labels] -= 1 - smoothing
        feeds = {"shares": shares, "hidden": scaled * np.float32(share)}
        feeds["spread"] = np.array(smoothing / size, np.float32)
        for start in range(0, size, cross_entropy.BAND) if self.reached else ():
            band = slice(start, start + cross_entropy.BAND)
            edges = {"start": np.array([band.start]), "end": np.array([band.stop])}
            of_matrix, of_bias = self._band(feeds | edges)
            if head.matrix in self.reached:
                place = (slice(None), band) if head.by_columns else (band,)
                self._gradients[name_of(head.matrix)][place] += of_matrix
            if head.bias is not None and head.bias in self.reached:
                self._gradients[name_of(head.bias)][band] += of_bias * np.float32(
                    share * head.scale
                )

    def _shares(self, builder: Builder) -> list[Tensor]:
        """The log of each token's sum, its shares, and the weights that those average to."""
        size, width, by_columns = self._graph.vocabulary, self._graph.width, self._head.by_columns
        hidden, bias = fed(builder, "hidden", fresh_symbol(), width), fed(builder, "bias", size)
        matrix = fed(builder, "matrix", *((width, size) if by_columns else (size, width)))
        logits = hidden.op("Gemm", matrix, bias, transB=int(not by_columns))
        shares, log_sums = cross_entropy.softmax(logits)
        return [log_sums, shares, matmul(shares, matrix, flip_b=by_columns)]

    def _band_gradients(self, builder: Builder) -> list[Tensor]:
        tokens = fresh_symbol()
        hidden = fed(builder, "hidden", tokens, self._graph.width)
        start, end = (fed(builder, name, 1, dtype=INT64) for name in ("start", "end"))
        band = fed(builder, "shares", tokens, self._graph.vocabulary).slice(1, start, end)
        band -= fed(builder, "spread")
        first, second = (hidden, band) if self._head.by_columns else (band, hidden)
        return [matmul(first, second, flip_a=True), band.sum(0, keepdims=False)]


def summed_loss(log_sums: Array, hidden: Array, target: Array, offset: Array) -> float:
    """`target` and `offset` are the weights and the bias of each token's smoothed label."""
    wanted = np.einsum("ij,ij->i", hidden, target, dtype=np.float64) + offset
    # The two terms are rounded apart, so a sure answer may come out just below zero.
    return float(np.maximum(log_sums - wanted, 0).sum())
