"""CSV and its like, with whatever delimiter and titles a spreadsheet gave them."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxtrain.data.quoting import Dialect, Lines, dialect_of
from onnxtrain.data.records import LONGEST_ROW, BadRowError, Columns, Record, decoded, tidy
from onnxtrain.errors import OnnxTrainError, listing

_HEADER_WITHIN_LINES = 30
_DELIMITERS = ",;\t|"
_PACKED_ROWS = re.compile(r'"?\[\s*\{')


@dataclass(frozen=True)
class _Header:
    number: int
    line: str
    dialect: Dialect
    names: list[str]

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.names))

    def known(self, columns: Columns) -> int:
        return sum(name in columns for name in self.names)


def table_rows(
    path: Path, lines: Lines, columns: Columns, notify: Callable[[str], None]
) -> Iterator[Record]:
    """The header is the first line with one of `columns`. A title may stand above it."""
    candidates = _candidates(lines)
    header = _header(path, candidates, columns)
    # One usual name among others may as well be a row, whose label is "question" or "review".
    is_sure = header.known(columns) >= min(2, len(header.filled))
    above = [
        c
        for c in candidates
        if c.number < header.number and c.dialect.delimiter == header.dialect.delimiter
    ]
    if not is_sure and any(len(each.filled) >= len(header.filled) for each in above):
        raise _no_header(path, header, columns)
    if titles := [each.number for each in above if each.filled and each.line[:4] != "sep="]:
        notify(
            f"{path}: line {header.number} is the header, and {len(titles)} above it are left out."
        )

    def body() -> Iterator[str]:
        return itertools.islice(lines(), header.number, None)

    dialect = dialect_of(path, body, header.dialect, len(header.names), header.line, notify)
    reader, number, repeats = dialect.reader(body()), header.number + 1, 0
    line_end = header.line[len(header.line.rstrip("\r\n")) :]
    try:
        for cells in reader:
            pairs = zip(header.names, cells, strict=False)
            same = [name for name, cell in pairs if name and len(cell) < 64 and tidy(cell) == name]
            if same == header.filled:
                repeats += 1
            elif not is_sure and any(name in columns for name in same):
                raise _no_header(path, header, columns)
            elif any(cell.strip() for cell in cells):
                yield Record(number, functools.partial(_named, header, cells, line_end))
            number = header.number + reader.line_num + 1
    except csv.Error as error:
        # Where this row ends is unknown, so it cannot be skipped.
        raise OnnxTrainError(
            f"{path}, line {number}: the row's quotes do not pair up ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None
    if repeats:
        notify(f"{path}: the header stands again on {repeats} later lines, which are left out.")


def has_clear_header(lines: Lines, columns: Columns) -> bool:
    """Prose may have such names between commas, but it puts spaces there and other words."""
    for each in _candidates(lines):
        has_tabs = each.dialect.delimiter == "\t"
        is_bare = has_tabs or " " not in each.line.strip() or each.known(columns) == len(each.names)
        if len(each.names) > 1 and is_bare and each.known(columns) >= (1 if has_tabs else 2):
            return True
    first, second = itertools.islice(itertools.chain(lines(), ["", ""]), 2)
    return tidy(first) in columns and bool(_PACKED_ROWS.match(second))


def _named(header: _Header, cells: list[str], line_end: str) -> dict[str, str | None]:
    decoded("".join(cells))
    width = max(index for index, name in enumerate(header.names, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        raise BadRowError(
            f"the row has {len(cells)} cells and the header {width}. "
            "Put quotes around a cell that holds the separator"
        )
    row: dict[str, str | None] = {}
    for place, (name, cell) in enumerate(itertools.zip_longest(header.names, cells[:width]), 1):
        if cell and line_end not in ("", "\n"):
            cell = cell.replace(line_end, "\n")
        if name and name not in row:
            row[name] = cell.rstrip(" ") if cell and header.dialect.is_padded else cell
        elif cell and not cell.strip().isdecimal():  # Row numbers often have no title.
            row[f"column_{place}"] = cell
    return row


def _candidates(lines: Lines) -> list[_Header]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 1))
    found = []
    for number, line in enumerate(itertools.islice(lines(), _HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            quote = "'" if re.fullmatch(r"'.*'\s*", line) else '"'
            (names,) = csv.reader(
                [line], delimiter=delimiter, quotechar=quote, skipinitialspace=True
            )
            # Spaces around a cell are its own, unless the header shows that they line things up.
            spaced = len(re.findall(rf" {re.escape(delimiter)}|{re.escape(delimiter)} ", line))
            dialect = Dialect(delimiter, quote, is_padded=0 < spaced >= len(names) - 1)
            found.append(_Header(number, line, dialect, list(map(tidy, names))))
    return found


def _header(path: Path, candidates: list[_Header], columns: Columns) -> _Header:
    named = [each for each in candidates if each.known(columns)]
    if not named:
        widest = max(candidates, key=lambda each: (len(each.filled) > 1, -each.number))
        raise OnnxTrainError(
            f"{path} has no header that names a column to read: line {widest.number} has "
            f"{listing(name[:30] for name in widest.names)}. Name yours with {columns.flags}; "
            "or add a header."
        )
    # A line with several names wins over a title that happens to be one of the names.
    header = min(named, key=lambda each: len(each.filled) < 2)
    if twice := {n for n in header.names if n in columns and header.names.count(n) > 1}:
        raise OnnxTrainError(
            f"{path}, line {header.number}: two columns are called {listing(twice)}. Rename one."
        )
    return header


def _no_header(path: Path, header: _Header, columns: Columns) -> OnnxTrainError:
    return OnnxTrainError(
        f"{path}, line {header.number}: this may be the header or a row, since the other lines "
        f"look like it ({listing(name[:30] for name in header.filled)}). Add a header. If this is "
        f"one, name its columns with {columns.flags}."
    )
