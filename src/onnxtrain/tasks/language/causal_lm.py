"""The loss and gradients of a causal language model, a slice of rows at a time."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from onnxtrain.arrays import Rows, flat_zeros
from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.plan import USUAL_TOKENS, Demand
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.runtime.slices import Slice, Sums
from onnxtrain.tasks.language import heads, training_graph
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.slices import Slicer
from onnxtrain.transforms.kernel_fusion import fuse_for_kernels
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.packing import map_tokens
from onnxtrain.transforms.tuning import Tuning


class CausalLM:
    """`trainable` and `lora` are as for `Module`. With no weights to train, it can only score.

    Without `hold`, the caller must call that method before training.
    """

    def __init__(
        self,
        decoder: Decoder,
        trainable: Sequence[str] = (),
        lora: LoRA | None = None,
        *,
        seed: int = 0,
        pack: bool = True,
        hold: bool = True,
        compute: Compute | None = None,
    ) -> None:
        self._decoder, compute = decoder, compute or Compute()
        self.tuning = Tuning(decoder.model(), trainable, lora)
        self.parameters = self.tuning.initial_parameters(seed)
        self.gradients: dict[str, Array] = {}
        model = self.tuning.training_model(self.parameters)
        self._graph = graph = training_graph.build(model, set(self.parameters), pack=pack)
        self.vocabulary, self.padded_because = graph.vocabulary, graph.padded_because
        self._hidden = name_of(graph.hidden)
        self._caches = [name_of(value) for value in graph.inputs if value.name in decoder.caches]
        weights = [value for value in graph.model.graph.inputs if value.name in self.parameters]
        if compute.fuses:
            fuse_for_kernels(graph.model, weights)
        self.program = Program(graph.model, graph.inputs, [graph.hidden], weights, compute)
        """Everything before the head."""
        self._trains_body = graph.hidden in self.program.reached
        self.head_weights = graph.vocabulary * graph.width
        wrt = [*weights, *([graph.hidden] if self._trains_body else [])]
        self._head = heads.head_for(graph, wrt, self.parameters, self.gradients, compute)
        self.program.require_gradients([v for v in weights if v not in self._head.reached])
        self.head_parameters = [name_of(v) for v in weights if v in self._head.reached]
        self._slicer = Slicer(
            not self.padded_because, decoder.takes_one_row, decoder.switch_lengths
        )
        self.slice_tokens = USUAL_TOKENS
        if self.padded_because:
            self._require_causal()
        if hold:
            self.hold()

    def hold(self, names: Collection[str] | None = None) -> None:
        """Make these parameters, or all, ready to train, and let go of the others."""
        self.tuning.hold(self.parameters, names)
        self.gradients.update(flat_zeros(self.parameters))

    def footprint(self) -> Footprint:
        def feeds(lengths: Sequence[int]) -> dict[str, Array]:
            return self._feeds([np.full(length, row) for row, length in enumerate(lengths)])[0]

        def between(tokens: int, most: int) -> float:
            # The hidden states, their gradient, and the supervised tokens' share of each.
            return self._head.bytes(tokens, most) + 4 * 4 * tokens * self._graph.width

        return Footprint(self.program, feeds, between)

    def demand(self, rows: int, longest: int) -> Demand:
        """For batches of that many rows, none of them longer."""
        return Demand(
            self.program,
            self.footprint(),
            lambda most: self._slicer.largest(most, rows, longest),
            heads.mapped_weights(self._graph),
        )

    def slices(self, rows: Sequence[Row], smoothing: float, share: float | None) -> Iterator[Slice]:
        """`share` is each supervised token's weight in the gradient, if one is wanted."""
        return (self._slice(part, smoothing, share) for part in self._slices(rows))

    def accumulate(self, rows: Sequence[Row], smoothing: float = 0.0) -> float:
        """Add the gradient of the mean loss over the rows' supervised tokens, and return it."""
        share = 1 / supervised_tokens(rows)
        return share * self._run(self.slices(rows, smoothing, share), self.gradients)

    def total_loss(self, rows: Sequence[Row]) -> float:
        """The sum of the losses of the rows' supervised tokens."""
        return self._run(self.slices(rows, 0.0, None), None)

    def _require_causal(self) -> None:
        """A model that sees the next token would learn to copy it, while its loss fell."""
        rows = [Row(np.array([3, 4, last, 0]), np.arange(4) > 0) for last in (5, 5, 6)]
        found, self.program.after_stage = [], mapping.release
        for part in self._slices(rows):
            feeds, tokens, _ = self._batch(part)
            outputs, _ = self.program.forward(feeds, self.parameters, Keep.NOTHING)
            found += np.split(outputs[self._hidden][0, tokens], len(part))
        self.program.after_stage = lambda: None
        first, again, other = (each[:2] for each in found)
        # Dynamic quantization takes its scale from all the tokens of a call, later ones too.
        allowed = (5e-2 if self._decoder.takes_one_row else 1e-4) * np.linalg.norm(first)
        if np.linalg.norm(other - first) > allowed + 10 * np.linalg.norm(again - first):
            raise OnnxTrainError(
                f"{self._decoder.folder.graph} is not causal: a token's logits depend on later "
                "tokens. For an encoder, pass --task classify. A decoder that was traced with "
                "one token has no mask: export it again with several."
            )

    def _slices(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        return self._slicer.slices(rows, self.slice_tokens)

    def _run(self, slices: Iterator[Slice], gradients: dict[str, Array] | None) -> float:
        return math.fsum(each.run(self.program, self.parameters, gradients)[0] for each in slices)

    def _slice(self, rows: Sequence[Row], smoothing: float, share: float | None) -> Slice:
        feeds, tokens, labels = self._batch(rows)

        def finish(outputs: dict[str, Array]) -> tuple[Sums, dict[str, Array]]:
            hidden, targets = outputs[self._hidden], heads.Targets(tokens, labels, smoothing)
            loss, slopes = self._head.loss(hidden[0], targets, share, self.slice_tokens)
            if slopes is None or not self._trains_body:
                return [loss], {}
            upstream = np.zeros_like(hidden)
            Rows(tokens, slopes).add_to(upstream[0])
            return [loss], {self._hidden: upstream}

        return Slice(feeds, finish)

    def _batch(self, rows: Sequence[Row]) -> tuple[dict[str, Array], Array, Array]:
        """The body's inputs, and for each supervised token the flat token before it and its id."""
        targets = [np.flatnonzero(row.supervised) for row in rows]
        # Nothing from the last target on is read, unless a row's length picks its rotary tables.
        ends = [None if self._decoder.switch_lengths else each[-1] for each in targets]
        feeds, flat = self._feeds([row.ids[:end] for row, end in zip(rows, ends, strict=True)])
        tokens = [flat[index, each - 1] for index, each in enumerate(targets)]
        labels = [row.ids[each] for row, each in zip(rows, targets, strict=True)]
        return feeds, np.concatenate(tokens), np.concatenate(labels)

    def _feeds(self, rows: Sequence[Array]) -> tuple[dict[str, Array], Array]:
        """The body's inputs, and the flat token at each place of the padded rows."""
        mapped = map_tokens(rows, share=self.padded_because is None)
        lengths = np.array([len(each) for each in rows])
        ids = np.zeros_like(mapped.tokens)
        ids[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
        caches = self._decoder.empty_caches(len(rows), self._caches)
        feeds = self._decoder.feeds(ids, lengths) | mapped.feeds
        return feeds | {name: a.astype(np.float32) for name, a in caches.items()}, mapped.tokens


def supervised_tokens(rows: Sequence[Row]) -> int:
    return sum(int(row.supervised.sum()) for row in rows)
