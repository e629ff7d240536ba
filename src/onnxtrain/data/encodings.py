"""Opening a text file in whichever encoding it was saved."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import chardet

from onnxtrain.errors import OnnxTrainError

_UNICODE = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_NARROW = ["cp1252", "cp1251", "cp1253", "cp932", "gb18030", "cp949"]
"""With more to choose from, short Western files are misread."""
_SAMPLE = 200_000


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Bytes that do not decode become lone surrogates, so that their row can be named."""
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            yield file
    except UnicodeError as error:
        raise OnnxTrainError(
            f"{path} is not text in {encoding} ({error}). Save it as UTF-8, or pass --encoding."
        ) from error


def text_in_file(path: Path) -> str:
    """A small file that a person has written, in any form of Unicode."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeError:
        raise OnnxTrainError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def encoding_of(path: Path, notify: Callable[[str], None]) -> str:
    with path.open("rb") as file:
        if b"\0" in (start := file.read(4096)) or start[:2] in (b"\xff\xfe", b"\xfe\xff"):
            return _detected(start, _UNICODE)
        file.seek(0)
        # The library reads only the start of what it is given, so it gets what is not ASCII.
        lines, size = [], 0
        for line in iter(functools.partial(file.readline, _SAMPLE), b""):
            if not line.isascii():
                lines.append(line)
                if (size := size + len(line)) > _SAMPLE:
                    break
    # It also takes UTF-8 with one stray byte for Western text. That is a bad row instead.
    sound = sum(line.decode(errors="ignore").encode() == line for line in lines)
    if 10 * sound >= len(lines) or _is_mostly_utf8(b"".join(lines)):
        return "utf-8"
    # The first line gives a lone accent some context. More ASCII would drown any other script.
    context = start.splitlines(keepends=True)[0][:80]
    found = _detected(b"".join([context * context.isascii(), *lines]), _NARROW)
    word = next(w for w in lines[0].decode(found, "replace").split(" ") if not w.isascii())
    notify(
        f"{path} is not UTF-8, and was read as {found}, which gives words such as "
        f"{word.strip()[:40]!r}. If that is wrong, pass --encoding."
    )
    return found


def _is_mostly_utf8(data: bytes) -> bool:
    sound = data.decode(errors="ignore")
    return len(sound) - len(sound.encode("ascii", "ignore")) >= len(data) - len(sound.encode())


def _detected(data: bytes, among: list[str]) -> str:
    found = chardet.detect(data, include_encodings=among, no_match_encoding=among[0])
    return found["encoding"] or among[0]
