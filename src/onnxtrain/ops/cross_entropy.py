"""`LinearCrossEntropy`: a frozen head's loss for each token, and its gradient for the token.

The inputs are `hidden`, then `matrix`, `scales`, `zeros` and `bias` as for `Linear`, then `labels`
and `MatMulNBits`' `g_idx`. Logits exist for one band of the vocabulary at a time.
"""

from dataclasses import dataclass

import numpy as np

from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.ops import quantized
from onnxtrain.ops.quantized import Quantized
from onnxtrain.ops.registry import FLOAT, Shapes, define, is_plain

BAND = 2048
"""The most of the vocabulary that is taken at a time."""


@dataclass(frozen=True)
class HeadMatrix:
    stored: Tensor | Quantized
    by_columns: bool
    """Whether it has a column for each token, rather than a row."""

    def band(self, start: Tensor, end: Tensor) -> Tensor:
        """The weights of the tokens from `start` to `end`, laid out as they are stored."""
        if isinstance(self.stored, Quantized):
            return self.rows(start.reshape().op("Range", end.reshape(), 1))
        return self.stored.slice(int(self.by_columns), start, end).cast(FLOAT)

    def rows(self, tokens: Tensor) -> Tensor:
        if isinstance(self.stored, Quantized):
            return self.stored.dequantize(tokens)
        picked = self.stored.op("Gather", tokens, axis=int(self.by_columns))
        return (picked.transpose(1, 0) if self.by_columns else picked).cast(FLOAT)


def linear_cross_entropy(
    hidden: Tensor, head: HeadMatrix, bias: Tensor | None, labels: Tensor, *, gradient: bool
) -> list[Tensor]:
    stored, emit = head.stored, hidden.builder.emit
    if isinstance(stored, Quantized):
        inputs = [hidden, stored.codes, stored.scales, stored.zeros, bias, labels, stored.groups]
        return emit(LINEAR_CROSS_ENTROPY, inputs, 1 + gradient, transB=1, **stored.attributes)
    inputs = [hidden, stored, None, None, bias, labels]
    return emit(LINEAR_CROSS_ENTROPY, inputs, 1 + gradient, transB=int(not head.by_columns))


def bands(vocabulary: int, width: int) -> list[tuple[int, int]]:
    size = min(BAND, max(1, quantized.BAND_WEIGHTS // width))
    return [(start, min(start + size, vocabulary)) for start in range(0, vocabulary, size)]


def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's probabilities, and the logarithm of their sum before they were divided by it."""
    probabilities = logits.op("Softmax", axis=-1)
    return probabilities, logits.reduce("ReduceMax", 1) - probabilities.reduce("ReduceMax", 1).op(
        "Log"
    )


def _expansion(node: Node) -> list[Tensor]:
    """The gradient is the softmax's average of the weights, less the label's weights."""
    hidden, bias, labels = node.input(0), node.optional(4), node.input(5)
    by_columns, sizes = not node.attribute("transB"), node.builder.sizes
    stored = Quantized.of(node, node.optional(6)) if node.optional(2) else node.input(1)
    head = HeadMatrix(stored, by_columns)
    shape = (stored.rows, stored.columns) if isinstance(stored, Quantized) else stored.dims or ()
    vocabulary, width = map(int, shape[::-1] if by_columns else shape)
    log_sum, average = hidden.like(float(np.finfo(np.float32).min) / 2), hidden.like(0)
    for start, end in bands(vocabulary, width):
        # Each band waits for the last, in a runtime that picks its own order and would hold all.
        waited = average.op("Size") * 0
        weights = head.band(sizes(start) + waited, sizes(end))
        offsets = bias and bias.slice(0, start, end)
        probabilities, own = softmax(
            hidden.op("Gemm", weights, offsets, transB=int(not by_columns))
        )
        larger = log_sum.op("Max", own)
        old, new = (log_sum - larger).op("Exp"), (own - larger).op("Exp")
        whole = old + new
        log_sum = larger + whole.op("Log")
        mixed = matmul(probabilities, weights, flip_b=by_columns)
        average = average * (old / whole) + mixed * (new / whole)
    target = head.rows(labels)
    logit = (hidden * target).sum(1, keepdims=False) + (bias.op("Gather", labels) if bias else 0)
    losses = log_sum.reshape_like(labels) - logit
    # The two terms are rounded apart, so a sure answer may come out just below zero.
    return [(losses < 0).where(0, losses), average - target]


def _shapes(node: Node) -> Shapes:
    return [(FLOAT, node.input(5).dims), (FLOAT, node.input(0).dims)]


def _fits(node: Node) -> bool:
    return is_plain(node.optional(2) or node.input(1)) and not node.optional(6)


LINEAR_CROSS_ENTROPY = define("LinearCrossEntropy", _expansion, _shapes, _fits)
