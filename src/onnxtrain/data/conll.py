"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from onnxtrain.data.records import BadRowError, Record, decoded

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_COMMENT = re.compile(r"#\s*[\w.]+\s*=\s*\S|# (newdoc|newpar)\b|-DOCSTART-")
_RANGE = re.compile(r"\d+[-.]\d+")
_UNIVERSAL_COLUMNS = 10


def sentences(lines: Iterable[str]) -> Iterator[Record]:
    """Each has `tokens`, and `tags` unless its lines have only words."""
    numbered = ((n, line) for n, line in enumerate(lines, 1) if not _COMMENT.match(line))
    for is_blank, group in itertools.groupby(numbered, lambda each: not each[1].strip(" \t\r\n")):
        if not is_blank:
            own = list(group)
            yield Record(own[0][0], functools.partial(_sentence, own))


def _sentence(lines: list[tuple[int, str]]) -> dict[str, list[str]]:
    rows = {n: _cells(decoded(line)) for n, line in lines}
    if {len(cells) for cells in rows.values()} == {1}:
        return {"tokens": [cells[0] for cells in rows.values()]}
    width = max(map(len, rows.values()))
    for number in (number for number, cells in rows.items() if len(cells) < width):
        raise BadRowError(f"line {number} has fewer columns than the rest of its sentence. Fix it")
    words = list(rows.values())
    if is_universal := width == _UNIVERSAL_COLUMNS:  # CoNLL-U also lists words that it has joined.
        words = [cells for cells in words if not _RANGE.fullmatch(cells[0])]
    is_numbered = width > 2 and all(cells[0] == str(n) for n, cells in enumerate(words, 1))
    tag = 3 if is_universal and is_numbered else -1
    return {"tokens": [each[is_numbered] for each in words], "tags": [each[tag] for each in words]}


def _cells(line: str) -> list[str]:
    line = line.strip(" \t\r\n")
    return [cell.strip(" ") for cell in re.split(r"\t+" if "\t" in line else " +", line)]
