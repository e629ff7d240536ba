"""Which rows of a batch run together."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxtrain.data.tokenizer import Row
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.ruler import Extent

_PADDED_FACTOR = 4
"""Attention's padded rows hold at most this many times a micro-batch's tokens."""


@dataclass(frozen=True)
class Batcher:
    unpads: bool
    one_row: bool
    switch_lengths: Sequence[int]
    """Rows on either side of one of these lengths use other rotary tables."""

    def micro_batches(self, rows: Sequence[Row], most: int) -> Iterator[list[Row]]:
        """Rows of like length, with at most `most` tokens to compute. A longer row goes alone."""
        part: list[Row] = []
        distinct = total = 0
        for row in sorted(rows, key=lambda row: len(row.ids)):
            length = len(row.ids)
            new = length - max((_shared(row.ids, other.ids) for other in part), default=0)
            padded = (len(part) + 1) * length
            # Attention runs padded, so half of its work may be padding but no more.
            area = (
                min(_PADDED_FACTOR * most, 2 * max(most, total + length)) if self.unpads else most
            )
            fits = distinct + new <= most and padded <= area and not self.one_row
            if part and not (fits and self._table(part[0]) == self._table(row)):
                yield part
                part, distinct, total, new = [], 0, 0, length
            part.append(row)
            distinct, total = distinct + new, total + length
        yield part

    def largest(self, most: int, rows: int, longest: int) -> list[Extent]:
        """Bounds on the micro-batches of that many rows: one long row, and several rows."""
        rows, length = 1 if self.one_row else rows, min(longest, most)
        area = min(most * (_PADDED_FACTOR if self.unpads else 1), rows * length)
        return [Extent(1, longest, longest), Extent(area / length, length, min(most, area))]

    def _table(self, row: Row) -> int:
        return bisect.bisect_left(self.switch_lengths, len(row.ids))


def _shared(ids: Array, shorter: Array) -> int:
    differs = np.flatnonzero(ids[: len(shorter)] != shorter)
    # A row's last token is never computed, so it cannot stand in for another row's.
    return int(differs[0]) if differs.size else len(shorter) - 1
