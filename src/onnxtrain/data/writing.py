"""Rows written to a file: JSONL, or a table that a spreadsheet opens as text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxtrain.data.labels import is_number
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_file

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")


def require_writable(path: Path) -> None:
    if path.suffix.lower() not in (".jsonl", ".ndjson", *_DELIMITERS):
        raise OnnxTrainError(f"{path} ends in none of .jsonl, .csv and .tsv. Name it so.")


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A table begins with a byte-order mark, without which Excel misreads UTF-8."""
    delimiter = _DELIMITERS.get(path.suffix.lower())
    path.absolute().parent.mkdir(parents=True, exist_ok=True)
    encoding = "utf-8-sig" if delimiter else "utf-8"
    with new_file(path) as raw, io.TextIOWrapper(raw, encoding, "backslashreplace", "") as file:
        if delimiter:
            table = csv.writer(file, delimiter=delimiter)
            table.writerow(map(_cell, columns))
            table.writerows([_cell(row.get(name)) for name in columns] for row in rows)
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not is_number(value)
    return f"'{value}" if is_formula else value
