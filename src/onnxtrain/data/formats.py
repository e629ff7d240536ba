"""Telling a data file's format."""

import contextlib
import functools
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from onnxtrain.data import conll, tables
from onnxtrain.data.encodings import encoding_of, open_text
from onnxtrain.data.json_stream import json_rows
from onnxtrain.data.parquet import parquet_rows
from onnxtrain.data.records import LONGEST_ROW, TOO_LONG, Columns, Record, decoded, parse_json
from onnxtrain.errors import OnnxTrainError

_JSON, _TABLES, _PROSE = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".text", ".md")
SUFFIXES = {*_JSON, *_TABLES, *_PROSE, *conll.SUFFIXES, ".parquet"}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack the file",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
}
_SPREAD_JSON = re.compile(r"\[\s*(?:[{\]]|$)|\{(?:.*[{\[,])?[ \t]*[\r\n]")
"""The start of an array of rows, or of an object that goes on in the next line."""
_PEEK = 1 << 16


def read_rows(
    path: Path,
    columns: Columns,
    notify: Callable[[str], None],
    *,
    encoding: str | None = None,
    prose: bool = False,
) -> Iterator[Record]:
    """The rows that are not blank. With `prose`, plain text gives a row `text` for each line."""
    with _rereadable(path) as source:
        with source.open("rb") as file:
            magic = file.read(4)
        if path.suffix.lower() == ".parquet" or magic == b"PAR1":
            yield from parquet_rows(path, source)
            return
        for mark, what in _NOT_TEXT.items():
            if magic.startswith(mark):
                raise OnnxTrainError(f"{path} is {what}.")
        encoding = encoding or encoding_of(source, notify)
        opened = functools.partial(open_text, source, encoding)
        yield from _text_rows(path, opened, columns, notify, prose)


def _text_rows(
    path: Path,
    opened: Callable[[], contextlib.AbstractContextManager[TextIO]],
    columns: Columns,
    notify: Callable[[str], None],
    prose: bool,
) -> Iterator[Record]:
    def lines() -> Iterator[str]:
        with opened() as file:
            yield from _lines(path, file)

    if (suffix := path.suffix.lower()) in conll.SUFFIXES:
        yield from conll.sentences(lines())
        return
    with opened() as file:
        peeked = file.read(_PEEK)
        start = peeked.lstrip("\ufeff \t\r\n")
        if suffix not in _TABLES and _SPREAD_JSON.match(start):
            yield from json_rows(path, peeked, file)
            return
    filled = (
        (number, text) for number, text in enumerate(lines(), 1) if not text.isspace() and text
    )
    if suffix in _JSON or not start or (suffix not in _TABLES and re.match(r'\{\s*"', start)):
        yield from (Record(n, functools.partial(parse_json, text.strip())) for n, text in filled)
    elif columns.tagged and suffix != ".csv" and not tables.has_clear_header(lines, columns):
        yield from conll.sentences(lines())
    elif prose and suffix in _PROSE and not tables.has_clear_header(lines, columns):
        notify(f"{path} is read as plain text, with a row for each line.")
        yield from (Record(n, functools.partial(_as_text, text)) for n, text in filled)
    else:
        yield from tables.table_rows(path, lines, columns, notify)


@contextlib.contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """The file, or a copy of what a pipe gives."""
    try:
        if path.is_file():
            yield path
            return
        with path.open("rb") as pipe, tempfile.TemporaryDirectory() as folder:
            with (copy := Path(folder, path.name)).open("wb") as file:
                shutil.copyfileobj(pipe, file)
            yield copy
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Give a file of examples.") from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    read = functools.partial(file.readline, LONGEST_ROW + 1)
    for number, line in enumerate(iter(read, ""), 1):
        if len(line) > LONGEST_ROW:
            raise OnnxTrainError(f"{path}, line {number}: {TOO_LONG}.")
        yield line.lstrip("\ufeff")  # Files that were joined have a byte-order mark at each seam.


def _as_text(line: str) -> dict[str, str]:
    return {"text": decoded(line.rstrip("\r\n"))}
