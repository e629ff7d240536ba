"""Reading JSONL, CSV and TSV a row at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxtrain.data.encodings import open_text
from onnxtrain.errors import OnnxTrainError, listing

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_LONGEST_CELL = 1 << 24


class BadRowError(Exception):
    """What is wrong with one row, and how to mend it. The caller adds the file and line."""


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def fields(self) -> dict[str, Any]:
        """The row's values, under keys made by `tidy`."""
        _require_decoded(self.text)
        try:
            record = json.loads(self.text)
        except json.JSONDecodeError as error:
            raise BadRowError(
                f"the row is not valid JSON ({error.msg} at column {error.colno}). "
                "Put one whole JSON object on each line"
            ) from None
        except (RecursionError, ValueError):
            raise BadRowError(
                "the row has too deep a nesting or too long a number. Fix it"
            ) from None
        if not isinstance(record, dict):
            raise BadRowError("the row is not a JSON object. Put one {...} on each line")
        return tidy_keys(record)


@dataclass(frozen=True)
class Cells:
    number: int
    header: list[str]
    cells: list[str]

    def fields(self) -> dict[str, Any]:
        _require_decoded("".join(self.cells))
        width = max(index for index, name in enumerate(self.header, 1) if name)
        if any(cell.strip() for cell in self.cells[width:]):
            raise BadRowError(
                f"the row has {len(self.cells)} cells and the header {width}. "
                "Put quotes around a cell that holds the separator"
            )
        pairs = itertools.zip_longest(self.header, self.cells[:width])
        return {name: cell and cell.strip() for name, cell in pairs if name}


def tidy(key: str) -> str:
    """A name in lower case, with one underscore for any spaces inside it."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def tidy_keys(record: dict[str, Any]) -> dict[str, Any]:
    tidied = {tidy(key): value for key, value in record.items()}
    if len(tidied) < len(record):
        raise BadRowError("two keys differ only in case or spaces. Keep one")
    return tidied


def read_rows(
    path: Path, columns: Collection[str], notify: Callable[[str], None]
) -> Iterator[Line | Cells]:
    """The rows that are not blank. A table's header is the first line with one of `columns`."""
    with open_text(path, notify) as file:
        # Files that were joined together have a byte-order mark at each seam.
        lines = (line.lstrip("\ufeff") for line in file)
        head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
        suffix, start = path.suffix.lower(), "".join(head).lstrip()[:1]
        is_table = suffix in (".csv", ".tsv") or (
            suffix not in (".jsonl", ".json", ".ndjson") and start not in "{["
        )
        if is_table and start:
            yield from _table(path, head, lines, columns)
        else:
            numbered = enumerate(itertools.chain(head, lines), 1)
            yield from (Line(number, text.strip()) for number, text in numbered if text.strip())


def _table(
    path: Path, head: list[str], rest: Iterable[str], columns: Collection[str]
) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    skipped, delimiter, header = _header(path, head, columns)
    body = itertools.chain(head[skipped:], rest)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            repeats_header = list(map(tidy, cells)) == header
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield Cells(number, header, cells)
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        # Where this row ends is unknown, so it cannot be skipped.
        raise OnnxTrainError(
            f"{path}, line {number}: the row's quotes do not pair up ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from None


def _header(path: Path, head: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the names. A title may stand above it."""
    candidates = [
        (number, delimiter, [tidy(name) for name in names])
        for number, line in enumerate(head, 1)
        for delimiter in _DELIMITERS
        for names in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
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


def _require_decoded(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("the row is not UTF-8 text. Save the file as UTF-8") from None
