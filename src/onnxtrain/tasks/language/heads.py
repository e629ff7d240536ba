"""The loss of supervised tokens, from their hidden states. The full logits never exist."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.rules import quantized
from onnxtrain.graph.dims import fresh_symbol, known
from onnxtrain.graph.expression import INT64, Builder, Tensor, matmul
from onnxtrain.graph.mapping import mapped_bytes
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.walk import free_values, nodes_for
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import Device, on_host
from onnxtrain.runtime.footprint import Extent, Footprint
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.weights import Weight
from onnxtrain.tasks.language.training_graph import LABELS, SMOOTHING, TrainingGraph
from onnxtrain.transforms.linear_head import LinearHead

LOGIT_BYTES = 1 << 26
"""A sliced head takes as many tokens at a time as have this many bytes of logits."""
BAND = 2048
"""A banded head takes at most this much of the vocabulary at a time."""


class Targets(NamedTuple):
    """A token that rows share may come several times, with a label for each row."""

    tokens: Array
    labels: Array
    smoothing: float


class Head(Protocol):
    reached: set[ir.Value]
    """The weights that it gives a gradient."""

    def loss(
        self, hidden: Array, targets: Targets, share: float | None, most: int
    ) -> tuple[float, Array | None]:
        """The summed loss, and `share` times its gradient for each target's hidden state.

        `most` is the number of tokens that the plan allows a slice.
        """

    def bytes(self, tokens: int, most: int) -> float:
        """What `loss` holds at its peak."""


def mapped_weights(graph: TrainingGraph) -> dict[ir.Value, int]:
    """The head's weights that lie in a mapped file, with their sizes."""
    values = free_values(nodes_for([graph.logits], {graph.hidden}))
    return {value: mapped_bytes(value.const_value) for value in values if value.const_value}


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
        self._most = max(1, max([LOGIT_BYTES, sum(trained) // 2]) // (4 * graph.vocabulary))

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


class BandedHead:
    """A frozen linear head, a band of the vocabulary at a time, for all the tokens at once.

    A token's loss is `logsumexp(logits) - target . hidden`, where the target is its label's
    weights, smoothed towards the mean of all. The gradient is the softmax's average of the weights,
    less the target. That average builds up band by band, so each is dequantized once.
    """

    def __init__(self, graph: TrainingGraph, head: LinearHead, device: Device) -> None:
        self._graph, self._head, self._device = graph, head, device
        self.reached: set[ir.Value] = set()
        width = min(BAND, max(1, quantized.BAND_WEIGHTS // graph.width))
        edges = [*range(0, graph.vocabulary, width), graph.vocabulary]
        self._bands = [
            {"start": np.array([start]), "end": np.array([min(start + width, edges[-1])])}
            for start in edges[:-1]
        ]
        self._band_width = min(width, graph.vocabulary)
        self._rows, self._sums = self._load(self._pick), self._load(self._add_up)
        self._score = self._load(lambda builder: self._extend(builder)[:1], stays=True)
        self._train = self._load(self._extend, stays=True)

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
        wanted = np.einsum("ij,ij->i", hidden[place], target, dtype=np.float64) + offset
        losses = state[0][place, 0] - wanted
        # The two terms are rounded apart, so a sure answer may come out just below zero.
        total = float(np.maximum(losses, 0).sum())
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
        hidden, average = (_input(builder, name, tokens, width) for name in ("hidden", "average"))
        before = _input(builder, "log_sum", tokens, 1)
        weights, bias = self._band(builder)
        by_columns = self._head.by_columns
        logits = hidden.op("Gemm", weights, bias, transB=int(not by_columns))
        shares = logits.op("Softmax", axis=-1)
        own = logits.reduce("ReduceMax", 1) - shares.reduce("ReduceMax", 1).op("Log")
        larger = before.op("Max", own)
        old, new = (before - larger).op("Exp"), (own - larger).op("Exp")
        mixed = matmul(shares, weights, flip_b=by_columns)
        whole = old + new
        return [larger + whole.op("Log"), average * (old / whole) + mixed * (new / whole)]

    def _pick(self, builder: Builder) -> list[Tensor]:
        tokens = _input(builder, "tokens", fresh_symbol(), dtype=INT64)
        bias = self._bias(builder)
        zeros = builder.full(tokens.shape, 0, ir.DataType.FLOAT)
        return [self._head.rows(tokens), bias.op("Gather", tokens) if bias else zeros]

    def _add_up(self, builder: Builder) -> list[Tensor]:
        weights, bias = self._band(builder)
        zero = builder.full(builder.sizes(1), 0, ir.DataType.FLOAT)
        return [weights.sum(int(self._head.by_columns), keepdims=False), (bias or zero).total()]

    def _band(self, builder: Builder) -> tuple[Tensor, Tensor | None]:
        start, end = (_input(builder, name, 1, dtype=INT64) for name in ("start", "end"))
        bias = self._bias(builder)
        return self._head.band(start, end), bias and bias.slice(0, start, end)

    def _bias(self, builder: Builder) -> Tensor | None:
        bias = self._head.bias
        return None if bias is None else Tensor(builder, bias) * self._head.scale

    def _load(
        self, build: Callable[[Builder], list[Tensor]], *, stays: bool = False
    ) -> Callable[[dict[str, Array]], list[Array]]:
        opsets = self._graph.model.opset_imports
        outputs = [tensor.value for tensor in build(Builder(opsets[""]))]
        nodes = nodes_for(outputs)
        inputs = [value for value in free_values(nodes) if known(value) is None]
        weights = {name_of(v): Weight.of(tensor_of(v)) for v in inputs if v.const_value}
        session = Session(to_proto(nodes, inputs, outputs, opsets), self._device)
        stay = session.output_names if stays else []
        counted_as = name_of(self._graph.logits), "forward"
        return lambda feeds: list(
            session.run(weights | feeds, stay=stay, counted_as=counted_as).values()
        )


def _input(
    builder: Builder, name: str, *dims: int | str, dtype: ir.DataType = ir.DataType.FLOAT
) -> Tensor:
    return Tensor(builder, ir.val(name, dtype, dims))
