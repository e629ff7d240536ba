"""Telling a data file's format, and which files of a folder hold the data."""

import functools
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal, TextIO

from onnxtrain.data import tables
from onnxtrain.data.encodings import open_text
from onnxtrain.data.json_stream import json_rows
from onnxtrain.data.parquet import parquet_rows
from onnxtrain.data.records import LONGEST_ROW, TOO_LONG, Record, decoded, parse_json
from onnxtrain.errors import OnnxTrainError, listing

Split = Literal["train", "valid", "test"]

_JSON, _TABLES, _PROSE = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".text", ".md")
_SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev|eval", "test": "test"}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the file",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
}
_SPREAD_JSON = re.compile(r"\[\s*(?:[{\]]|$)|\{(?:.*[{\[,])?[ \t]*\n")
"""The start of an array of rows, or of an object that goes on in the next line."""
_PEEK = 1 << 16


def files_of(path: Path, split: Split) -> list[Path]:
    """A folder's files for the split, such as `train.jsonl` or `data/train-00000.parquet`."""
    if not path.is_dir():
        return [path]
    named = re.compile(rf"(?:{_SPLITS[split]})(?:[-_.]\d.*)?", re.IGNORECASE)
    suffixes = {*_JSON, *_TABLES, *_PROSE, ".parquet"}
    found = sorted(
        file
        for file in [*path.glob("*"), *path.glob("data/*")]
        if file.suffix.lower() in suffixes and named.fullmatch(file.stem)
    )
    if len({(file.parent, file.suffix) for file in found}) > 1:
        names = listing(str(file.relative_to(path)) for file in found)
        raise OnnxTrainError(f"{path} has {names}, and it is not clear which to read. Name one.")
    return found


def read_rows(
    path: Path, columns: Collection[str], notify: Callable[[str], None], *, prose: bool = False
) -> Iterator[Record]:
    """The rows that are not blank. With `prose`, plain text gives a row `text` for each line."""
    suffix, magic = path.suffix.lower(), _magic(path)
    if suffix == ".parquet" or magic == b"PAR1":
        yield from parquet_rows(path)
        return
    for mark, what in _NOT_TEXT.items():
        if magic.startswith(mark):
            raise OnnxTrainError(f"{path} is {what}.")
    with open_text(path, notify) as file:
        peeked = file.read(_PEEK)
        start = peeked.lstrip("\ufeff \t\n")
        if suffix not in _TABLES and _SPREAD_JSON.match(start):
            yield from json_rows(path, peeked, file)
            return
        lines = _lines(path, peeked, file)
        head = list(itertools.islice(lines, tables.HEADER_WITHIN_LINES))
        numbered = enumerate(itertools.chain(head, lines), 1)
        filled = ((number, text.strip()) for number, text in numbered if text.strip())
        if suffix in _JSON or not start or (suffix not in _TABLES and re.match(r'\{\s*"', start)):
            yield from (Record(n, functools.partial(parse_json, text)) for n, text in filled)
        elif prose and suffix in _PROSE and not tables.has_clear_header(head, columns):
            notify(f"{path} is read as plain text, with a row for each line.")
            yield from (Record(n, functools.partial(_as_text, text)) for n, text in filled)
        else:
            yield from tables.table_rows(path, head, lines, columns)


def _magic(path: Path) -> bytes:
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:  # A pipe reads only once.
            return bytes(file.read(4))
    except OSError:
        return b""  # Opening it as text will say why.


def _lines(path: Path, peeked: str, file: TextIO) -> Iterator[str]:
    read = functools.partial(file.readline, LONGEST_ROW + 1)
    for number, line in enumerate(itertools.chain(io.StringIO(peeked + read()), iter(read, "")), 1):
        if len(line) > LONGEST_ROW:
            raise OnnxTrainError(f"{path}, line {number}: {TOO_LONG}.")
        yield line.lstrip("\ufeff")  # Files that were joined have a byte-order mark at each seam.


def _as_text(line: str) -> dict[str, str]:
    return {"text": decoded(line)}
