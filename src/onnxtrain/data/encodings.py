"""Opening a text file in whichever encoding it was saved."""

import codecs
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from onnxtrain.errors import OnnxTrainError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


@contextlib.contextmanager
def open_text(path: Path, notify: Callable[[str], None]) -> Iterator[TextIO]:
    """Bytes that do not decode become lone surrogates, so that their row can be named."""
    try:
        encoding = _encoding(path)
        if encoding == "cp1252":
            notify(f"{path} is not UTF-8, and was read as Windows-1252.")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Give a file of examples.") from error
    except UnicodeError as error:
        raise OnnxTrainError(f"{path} is not text ({error}). Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    if not path.is_file():  # A pipe can be read only once.
        return "utf-8-sig"
    with path.open("rb") as file:
        start = file.read(4)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        if len(start) == 4 and start[:2].count(0) == 1:
            return "utf-16-le" if start[0] else "utf-16-be"
        file.seek(0)
        # One character of real UTF-8 settles it: any other byte is then damage to its own row.
        decoder, stray = codecs.getincrementaldecoder("utf-8")("ignore"), False
        for chunk in iter(functools.partial(file.read, 1 << 20), b""):
            if not decoder.decode(chunk).isascii():
                return "utf-8-sig"
            stray |= not chunk.isascii()
    return "cp1252" if stray else "utf-8"
