"""A text encoder's interface: what its inputs mean, and what it ships with."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from onnxtrain.arrays import Feeds
from onnxtrain.data.tokenizer import load_backend, saved_side
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array
from onnxtrain.models.backbone import Backbone
from onnxtrain.models.folder import ModelFolder
from onnxtrain.passes.unpadding import map_real_tokens
from onnxtrain.runtime.ruler import Extent

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
_PADDED_FACTOR = 2
"""Attention's padded rows hold at most this many times a micro-batch's tokens."""
_MICRO_BATCH_COST = 160
"""What one more micro-batch costs, in tokens: mostly its own copy of every weight's gradient."""
_SCORES_PER_TOKEN = 1024
"""About how many pairs of positions cost attention as much as one token costs the layers."""


class Encoder(Backbone):
    """A row has `ids`, and `types` that tell a pair's two texts apart, or None."""

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        if IDS not in self._types or set(self._types) - {IDS, MASK, TYPES}:
            raise OnnxTrainError(
                f"{folder.graph} takes {listing(self._types)}, and a text encoder takes {IDS}, "
                f"{MASK} and {TYPES}. Train it from Python, with onnxtrain.Module."
            )
        self._rows, self._length = self.shapes[IDS] or (None, None)
        limits = [
            self._length,
            self.config.get("max_position_embeddings"),
            folder.config("tokenizer_config.json").get("model_max_length"),
        ]
        self.longest = min(filter(None, limits), default=math.inf)

    def needs_padding(self) -> str | None:
        """Why the inputs alone rule out running on the real tokens only, if they do."""
        if MASK not in self._types:
            return f"the model takes no {MASK}"
        return "the model's inputs have fixed sizes" if self._rows or self._length else None

    def tokenizer(self, max_length: int) -> tokenizers.Tokenizer:
        backend = load_backend(self.folder.tokenizer)
        side = self.folder.config("tokenizer_config.json").get("truncation_side")
        backend.enable_truncation(max_length, direction=side or saved_side(self.folder.tokenizer))
        return backend

    def micro_batches(
        self, rows: Sequence[Any], most_tokens: int, *, unpadded: bool = False
    ) -> Iterator[tuple[list[Any], Feeds]]:
        """Rows of like length go together.

        An `unpadded` model computes padding in attention only, and takes maps of the real tokens.
        """
        rows = sorted(rows, key=lambda row: len(row.ids))
        ends = self._cheapest_ends([len(row.ids) for row in rows], most_tokens, unpadded)
        for start, end in itertools.pairwise([0, *ends]):
            own = rows[start:end]
            filled = own + own[:1] * ((self._rows or len(own)) - len(own))
            feeds = self.feeds([row.ids for row in filled], [row.types for row in filled])
            yield own, feeds | map_real_tokens(feeds[MASK]) if unpadded else feeds

    def sample(self, lengths: Sequence[int], *, unpadded: bool) -> Feeds:
        feeds = self.feeds([np.zeros(min(n, self._length or n), np.int64) for n in lengths])
        return feeds | map_real_tokens(feeds[MASK]) if unpadded else feeds

    def largest(self, most: int, rows: int, longest: int, *, unpadded: bool) -> list[Extent]:
        """One long row, many short ones, and several long ones."""
        area = min(most * (_PADDED_FACTOR if unpadded else 1), rows * longest)
        count, tokens = min(rows, most), min(most, area)
        return [
            Extent(1, longest, longest),
            Extent(count, area // count, tokens),  # The logits grow with the rows.
            Extent(area / longest, longest, tokens),
        ]

    def feeds(self, rows: Sequence[Array], types: Sequence[Array | None] = ()) -> Feeds:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(self._length or lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.config.get("pad_token_id") or 0)
        ids[mask] = np.concatenate(rows)
        feeds = {IDS: ids, MASK: mask, TYPES: np.zeros_like(ids)}
        for index, own in enumerate(types):
            if own is not None and self.config.get("type_vocab_size") != 1:
                feeds[TYPES][index, : len(own)] = own
        return {name: feeds[name].astype(dtype) for name, dtype in self._types.items()}

    def _cheapest_ends(self, lengths: Sequence[int], most_tokens: int, unpadded: bool) -> list[int]:
        """Where to cut sorted rows, weighing padding against the cost of a micro-batch."""
        before = [0, *itertools.accumulate(lengths)]
        best: list[tuple[float, list[int]]] = [(0, [])]
        for end, longest in enumerate(lengths, 1):
            width = self._length or longest
            most = self._rows or max(1, most_tokens * (_PADDED_FACTOR if unpadded else 1) // width)
            # Without a mask, padding would change a row's result.
            starts = [
                start
                for start in range(max(0, end - most), end)
                if MASK in self._types or self._length or lengths[start] == longest
                if not unpadded or before[end] - before[start] <= max(most_tokens, longest)
            ]
            row = width * width / _SCORES_PER_TOKEN if unpadded else width
            cost, start = min((best[s][0] + (end - s) * row + _MICRO_BATCH_COST, s) for s in starts)
            best.append((cost, [*best[start][1], end]))
        return best[-1][1]
