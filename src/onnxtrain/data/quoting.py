"""What quotes and backslashes mean in a table. Only the whole file can tell."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxtrain.errors import OnnxTrainError

if TYPE_CHECKING:
    from _csv import Reader

Lines = Callable[[], Iterator[str]]
"""Reads a file from the start, each time."""

_ESCAPED = re.compile(r"""\\[\\"',;|\t\r\n]""")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None
    escape: str | None = None
    is_padded: bool = False

    def reader(self, lines: Iterable[str]) -> "Reader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.is_padded,
            strict=True,
        )


def dialect_of(
    path: Path, body: Lines, usual: Dialect, width: int, header: str, notify: Callable[[str], None]
) -> Dialect:
    """`usual`, unless the rows make sense only in another. `width` is the header's."""
    if usual.delimiter == "\t" and header[0] != usual.quote and width > 1:
        literal = replace(usual, quote=None)
        if _quotes_are_text(path, body, usual, literal, width, notify):
            return literal
    escaping = replace(usual, escape="\\")
    backslashes = {"\\" in _ESCAPED.sub("", line) for line in body() if "\\" in line}
    if backslashes != {False} or _rows(body, escaping, width) is None:
        return usual
    if _rows(body, usual, width) is None:
        notify(f"{path} is read with backslashes as escapes, since its rows fit no other way.")
        return escaping
    notify(f"{path} has backslashes that may be escapes. They are read as text.")
    return usual


def _quotes_are_text(
    path: Path,
    body: Lines,
    usual: Dialect,
    literal: Dialect,
    width: int,
    notify: Callable[[str], None],
) -> bool:
    """Many programs write a TSV with no quoting at all."""
    if not any('"' in line for line in body()):
        return False
    lines, rows = _rows(body, literal, width), _rows(body, usual, width)
    if lines is None or any(0 < len(cells) < width for cells in literal.reader(body())):
        return False
    if rows is None:
        return True
    if rows != lines:
        raise OnnxTrainError(
            f"{path} has {lines} rows if its quotes are text, and {rows} if they enclose cells. "
            "Save it as CSV or JSONL, where quotes have one meaning."
        )
    kinds = {_kind(cell) for cells in literal.reader(body()) for cell in cells if '"' in cell}
    if "escaped" not in kinds and "bare" in kinds:
        return True
    if "escaped" not in kinds:
        notify(f"{path} has whole cells in quotes, which are taken off. Double any that are text.")
    return False


def _kind(cell: str) -> str:
    """A program that quotes never leaves a quote bare, and one that does not never doubles it."""
    if not _QUOTED_CELL.fullmatch(cell):
        return "bare"
    return "escaped" if '""' in cell[1:-1] else "enclosed"


def _rows(body: Lines, dialect: Dialect, width: int) -> int | None:
    """How many there are, unless one is broken or too wide."""
    count = 0
    try:
        for cells in dialect.reader(body()):
            if any(map(str.strip, cells[width:])):
                return None
            count += bool(cells)
    except csv.Error:
        return None
    return count
