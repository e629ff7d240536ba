"""Which rows of a batch run together."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxtrain.data.tokenizer import Row, shared_tokens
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
        return self.of_bundles([[row] for row in rows], most)

    def of_bundles(self, bundles: Sequence[Sequence[Row]], most: int) -> Iterator[list[Row]]:
        """The same for rows that stay together, which `can_bundle` has allowed."""
        part: list[Row] = []
        distinct = total = 0
        for bundle in sorted(bundles, key=_longest):
            new, length = _distinct(bundle, part), sum(len(row.ids) for row in bundle)
            padded = (len(part) + len(bundle)) * _longest(bundle)
            # Attention runs padded, so half of its work may be padding but no more.
            area = (
                min(_PADDED_FACTOR * most, 2 * max(most, total + length)) if self.unpads else most
            )
            fits = distinct + new <= most and padded <= area and not self.one_row
            if part and not (fits and self._table(part[0]) == self._table(bundle[0])):
                yield part
                part, distinct, total, new = [], 0, 0, _distinct(bundle, [])
            part += bundle
            distinct, total = distinct + new, total + length
        yield part

    def can_bundle(self, rows: Sequence[Row]) -> bool:
        return not self.one_row and len(set(map(self._table, rows))) == 1

    def largest(self, most: int, rows: int, longest: int) -> list[Extent]:
        """Bounds on the micro-batches of that many rows: one long row, and several rows."""
        rows, length = 1 if self.one_row else rows, min(longest, most)
        area = min(most * (_PADDED_FACTOR if self.unpads else 1), rows * length)
        return [Extent(1, longest, longest), Extent(area / length, length, min(most, area))]

    def _table(self, row: Row) -> int:
        return bisect.bisect_left(self.switch_lengths, len(row.ids))


def _longest(rows: Sequence[Row]) -> int:
    return max(len(row.ids) for row in rows)


def _distinct(rows: Sequence[Row], before: Sequence[Row]) -> int:
    """The tokens that these rows add to those `before` them."""
    return sum(
        len(row.ids)
        - max((shared_tokens(row.ids, o.ids) for o in [*before, *rows[:index]]), default=0)
        for index, row in enumerate(rows)
    )
