"""CSV and its like, with whatever delimiter and titles a spreadsheet gave them."""

import csv
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from onnxtrain.data.records import LONGEST_ROW, BadRowError, Record, decoded, tidy
from onnxtrain.errors import OnnxTrainError, listing

HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"

_Header = tuple[int, str, list[str]]
"""A line's number, the delimiter, and the names."""


def table_rows(
    path: Path, head: list[str], rest: Iterable[str], columns: Collection[str]
) -> Iterator[Record]:
    """The header is the first line with one of `columns`. A title may stand above it."""
    skipped, delimiter, header = _header(path, head, columns)
    body = itertools.chain(head[skipped:], rest)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            repeats_header = list(map(tidy, cells)) == header
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield Record(number, functools.partial(_named, header, cells))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        # Where this row ends is unknown, so it cannot be skipped.
        raise OnnxTrainError(
            f"{path}, line {number}: the row's quotes do not pair up ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def has_clear_header(head: list[str], columns: Collection[str]) -> bool:
    """A line of prose may have one of the names between two commas, but hardly two."""
    first = next(filter(str.strip, head), "")
    return tidy(first) in columns or any(
        len(names) > 1 and sum(name in columns for name in names) >= (1 if delimiter == "\t" else 2)
        for _, delimiter, names in _candidates(head)
    )


def _named(header: list[str], cells: list[str]) -> dict[str, str | None]:
    decoded("".join(cells))
    width = max(index for index, name in enumerate(header, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        raise BadRowError(
            f"the row has {len(cells)} cells and the header {width}. "
            "Put quotes around a cell that holds the separator"
        )
    pairs = itertools.zip_longest(header, cells[:width])
    return {name: cell and cell.strip() for name, cell in pairs if name}


def _candidates(head: list[str]) -> list[_Header]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 1))
    return [
        (number, delimiter, [tidy(name) for name in names])
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]


def _header(path: Path, head: list[str], columns: Collection[str]) -> _Header:
    candidates = _candidates(head)
    # A line with several names wins over a title that happens to be one of the names.
    named = [each for each in candidates if any(name in columns for name in each[2])]
    named.sort(key=lambda each: sum(map(bool, each[2])) < 2)
    if not named:
        widest = max(candidates, key=lambda each: (sum(map(bool, each[2])) > 1, -each[0]))
        raise OnnxTrainError(
            f"{path} has no header that names a column to read: line {widest[0]} has "
            f"{listing(name[:30] for name in widest[2])}. Pass --text-column and --label-column "
            "with the names of yours, or add a header."
        )
    number, _, names = named[0]
    if twice := {name for name in names if name in columns and names.count(name) > 1}:
        raise OnnxTrainError(
            f"{path}, line {number}: two columns are called {listing(twice)}. Rename one."
        )
    return named[0]
