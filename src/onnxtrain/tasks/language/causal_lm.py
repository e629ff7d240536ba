"""The loss and gradients of a causal language model, a slice of rows at a time."""

import bisect
import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxtrain.data.tokenizer import Row
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.tasks.language import training_graph
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.transforms.lora import LoRA
from onnxtrain.transforms.packing import map_tokens
from onnxtrain.transforms.tuning import Tuning

SLICE_TOKENS = 1024
SAVED_BYTES = 1 << 30
"""A slice saves at most this much for its backward pass. A row that needs more is recomputed."""
LOGIT_BYTES = 1 << 26
"""The head takes as many supervised tokens at a time as have this many bytes of logits."""


class CausalLM:
    """`trainable` and `lora` are as for `Module`. With no weights to train, it can only score."""

    def __init__(
        self,
        decoder: Decoder,
        trainable: Sequence[str] = (),
        lora: LoRA | None = None,
        *,
        seed: int = 0,
        pack: bool = True,
    ) -> None:
        self._decoder = decoder
        self.tuning = Tuning(decoder.model(), trainable, lora)
        self.parameters = self.tuning.initial_parameters(seed)
        self.gradients = {name: np.zeros(a.shape, a.dtype) for name, a in self.parameters.items()}
        model = self.tuning.training_model(self.parameters)
        graph = training_graph.build(model, set(self.parameters), pack=pack)
        self.vocabulary, self.padded_because = graph.vocabulary, graph.padded_because
        self._hidden, self._losses = name_of(graph.hidden), name_of(graph.losses)
        self._caches = [name_of(value) for value in graph.inputs if value.name in decoder.caches]
        weights = [value for value in graph.model.graph.inputs if value.name in self.parameters]
        self._body = Program(graph.model, graph.inputs, [graph.hidden], weights)
        self._trains_body = graph.hidden in self._body.reached
        wrt = [*weights, *([graph.hidden] if self._trains_body else [])]
        self._head = Program(graph.model, graph.head_inputs, [graph.losses], wrt)
        self._body.require_gradients([v for v in weights if v not in self._head.reached])
        self._saved = [self._body.saved_bytes_per_token(length) for length in (0, 1)]
        if self.padded_because:
            self._require_causal()

    def accumulate(self, rows: Sequence[Row], smoothing: float = 0.0) -> float:
        """Add the gradient of the mean loss over the rows' supervised tokens, and return it."""
        share = 1 / sum(int(row.supervised.sum()) for row in rows)
        return share * math.fsum(self._run(part, smoothing, share) for part in self._slices(rows))

    def total_loss(self, rows: Sequence[Row]) -> float:
        """The sum of the losses of the rows' supervised tokens."""
        return math.fsum(self._run(part, 0.0, None) for part in self._slices(rows))

    def _require_causal(self) -> None:
        """A model that sees the next token would learn to copy it, while its loss fell."""
        rows = [Row(np.array([3, 4, last, 0]), np.arange(4) > 0) for last in (5, 5, 6)]
        found = []
        for part in self._slices(rows):
            feeds, tokens, _ = self._batch(part)
            outputs, _ = self._body.forward(feeds, self.parameters, Keep.NOTHING)
            found += np.split(outputs[self._hidden][0, tokens], len(part))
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
        """Rows of like length go together, and never with rows that use other rotary tables."""
        switches = self._decoder.switch_lengths
        part: list[Row] = []
        for row in sorted(rows, key=lambda row: len(row.ids)):
            lengths = [len(each.ids) for each in [*part, row]]
            padded = len(lengths) * lengths[-1]
            tables = {bisect.bisect_left(switches, length) for length in lengths}
            size = padded if self.padded_because else max(sum(lengths), padded // 2)
            full = size > SLICE_TOKENS or not self._fits(size, lengths[-1])
            if part and (full or len(tables) > 1 or self._decoder.takes_one_row):
                yield part
                part = []
            part.append(row)
        yield part

    def _fits(self, tokens: int, length: int) -> bool:
        """Whether this many tokens can save their activations. Unfused attention saves scores."""
        least, with_one_key = self._saved
        return tokens * (least + length * (with_one_key - least)) <= SAVED_BYTES

    def _run(self, rows: Sequence[Row], smoothing: float, share: float | None) -> float:
        """The summed loss. `share` is each token's weight in the gradient, if one is wanted."""
        feeds, tokens, labels = self._batch(rows)
        keep = Keep.NOTHING
        if share is not None:
            lengths = [len(row.ids) for row in rows]
            keep = Keep.ACTIVATIONS if self._fits(sum(lengths), max(lengths)) else Keep.INPUTS
        outputs, tape = self._body.forward(feeds, self.parameters, keep)
        hidden = outputs[self._hidden]
        upstream, total = np.zeros_like(hidden), 0.0
        pieces = math.ceil(len(labels) / max(1, LOGIT_BYTES // (4 * self.vocabulary)))
        for picked, wanted in zip(
            *(np.array_split(a, pieces) for a in (tokens, labels)), strict=True
        ):
            loss, gradient = self._head_loss(hidden[:, picked], wanted, smoothing, share)
            total += loss
            if gradient is not None:
                np.add.at(upstream[0], picked, gradient[0])  # A shared token has several labels.
        if share is not None and self._trains_body:
            self._body.backward(tape, {self._hidden: upstream}, self.parameters, self.gradients)
        return total

    def _head_loss(
        self, hidden: Array, labels: Array, smoothing: float, share: float | None
    ) -> tuple[float, Array | None]:
        feeds = {
            self._hidden: np.ascontiguousarray(hidden),
            training_graph.LABELS: labels[None],
            training_graph.SMOOTHING: np.array(smoothing, hidden.dtype),
        }
        keep = Keep.NOTHING if share is None else Keep.ACTIVATIONS
        outputs, tape = self._head.forward(feeds, self.parameters, keep)
        losses, gradients = outputs[self._losses], {}
        if share is not None:
            seed = {self._losses: np.full_like(losses, share)}
            gradients = self._head.backward(tape, seed, self.parameters, self.gradients)
        return float(losses.sum(dtype=np.float64)), gradients.get(self._hidden)

    def _batch(self, rows: Sequence[Row]) -> tuple[dict[str, Array], Array, Array]:
        """The body's inputs, and for each supervised token the flat token before it and its id."""
        targets = [np.flatnonzero(row.supervised) for row in rows]
        # Nothing from the last target on is read, unless a row's length picks its rotary tables.
        ends = [None if self._decoder.switch_lengths else each[-1] for each in targets]
        read = [row.ids[:end] for row, end in zip(rows, ends, strict=True)]
        mapped = map_tokens(read, share=self.padded_because is None)
        lengths = np.array([len(each) for each in read])
        ids = np.zeros_like(mapped.tokens)
        ids[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(read)
        caches = self._decoder.empty_caches(len(rows), self._caches)
        feeds = self._decoder.feeds(ids, lengths) | mapped.feeds
        feeds |= {name: cache.astype(np.float32) for name, cache in caches.items()}
        tokens = [mapped.tokens[index, each - 1] for index, each in enumerate(targets)]
        labels = [row.ids[each] for row, each in zip(rows, targets, strict=True)]
        return feeds, np.concatenate(tokens), np.concatenate(labels)
