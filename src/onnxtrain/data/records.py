"""Reading data files a row at a time, in whichever encoding they were saved."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxtrain.errors import OnnxTrainError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class BadRowError(Exception):
    """What is wrong with one row, and how to mend it. The caller adds the file and line."""


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def fields(self) -> dict[str, Any]:
        """The row's JSON object, with its keys in lower case and without stray spaces."""
        try:
            self.text.encode()
            record = json.loads(self.text)
        except UnicodeEncodeError:
            raise BadRowError("the row is not UTF-8 text. Save the file as UTF-8") from None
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


def tidy_keys(record: dict[str, Any]) -> dict[str, Any]:
    tidy = {key.strip().lower(): value for key, value in record.items()}
    if len(tidy) < len(record):
        raise BadRowError("two keys differ only in case or spaces. Keep one")
    return tidy


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank."""
    try:
        with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                # Files that were joined together have a byte-order mark at each seam.
                if text := text.lstrip("\ufeff").strip():
                    yield Line(number, text)
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Give a file of examples.") from error
    except UnicodeError as error:
        raise OnnxTrainError(f"{path} is not text ({error}). Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    if not path.is_file():  # A pipe can be read only once.
        return "utf-8"
    with path.open("rb") as file:
        start = file.read(4)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) == 4 and start[:2].count(0) == 1:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8"
