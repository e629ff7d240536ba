"""JSON that is not one row to a line: an array of rows, or indented objects one after another."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from onnxtrain.data.records import DEEPEST_NESTING, LONGEST_ROW, TOO_LONG, Record, parse_json
from onnxtrain.errors import OnnxTrainError

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_CHUNK = 1 << 16


def json_rows(path: Path, text: str, file: TextIO) -> Iterator[Record]:
    """`text` is what has been read of the file. No more than a row or two is held at a time."""
    decoder, at, line, in_array = json.JSONDecoder(), 0, 1, False

    def refuse(where: int, cause: str) -> OnnxTrainError:
        # Where this row ends is unknown, so it cannot be skipped.
        return OnnxTrainError(f"{path}, line {line + text.count(chr(10), at, where)}: {cause}.")

    while True:
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            end = decoder.raw_decode(text, at)[1]
        except RecursionError:
            raise refuse(at, f"the nesting is deeper than {DEEPEST_NESTING}. Flatten it") from None
        except ValueError as error:
            is_long = len(text) - at > LONGEST_ROW
            if not is_long and (more := file.read(max(_CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            place, reason = getattr(error, "pos", at), getattr(error, "msg", "a long number")
            if is_long and (place > len(text) - 9 or reason.startswith("Unterminated")):
                raise refuse(at, TOO_LONG) from None
            if at == len(text):
                raise refuse(at, "the array has no end. Save or copy the file again") from None
            raise refuse(place, f"this is not valid JSON ({reason}). Fix it") from None
        yield Record(line, functools.partial(parse_json, text[at:end]))
        line, at = line + text.count("\n", at, end), end
