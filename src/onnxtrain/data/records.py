"""A row of a data file, whatever its format, and the limits on one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

LONGEST_ROW = 4_000_000
"""In characters: about a million tokens."""
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters. Split it"
DEEPEST_NESTING = 64


class BadRowError(Exception):
    """What is wrong with one row, and how to mend it. The caller adds the file and line."""


@dataclass(frozen=True)
class Record:
    number: int
    read: Callable[[], Any]
    """Gives the row's value, or raises `BadRowError`."""
    unit: str = "line"

    def fields(self) -> dict[str, Any]:
        """The row's values, under keys made by `tidy`."""
        if not isinstance(value := self.read(), dict):
            raise BadRowError("the row is not a JSON object. Write each row as one {...}")
        return tidy_keys(value)


def tidy(key: str) -> str:
    """A name in lower case, with one underscore for any spaces inside it."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def tidy_keys(record: dict[str, Any]) -> dict[str, Any]:
    tidied = {tidy(key): value for key, value in record.items()}
    if len(tidied) < len(record):
        raise BadRowError("two keys differ only in case or spaces. Keep one")
    return tidied


def parse_json(text: str) -> Any:
    """A value that is not a number, as pandas writes for a missing one, becomes None."""
    too_deep = BadRowError(f"the row has a nesting deeper than {DEEPEST_NESTING}. Flatten it")
    try:
        value = _DECODER.decode(decoded(text))
    except json.JSONDecodeError as error:
        if text.startswith(("```", "//", "#")):
            raise BadRowError("JSON has no comments and no Markdown fences. Remove it") from None
        raise BadRowError(
            f"the row is not valid JSON ({error.msg} at column {error.colno}). "
            "Put one whole JSON object on each line"
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise BadRowError("the row has too long a number. Put it in quotes") from None
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return value
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
    raise too_deep


def decoded(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("the row is not UTF-8 text. Save the file as UTF-8") from None
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise BadRowError("the row has one key twice. Keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
