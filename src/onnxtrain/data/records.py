"""A row of a data file, whatever its format, and the limits on one."""

import ast
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from onnxtrain.errors import listing

LONGEST_ROW = 4_000_000
"""In characters: about a million tokens."""
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters. Split it"
DEEPEST_NESTING = 64

_TOO_DEEP = f"the row has a nesting deeper than {DEEPEST_NESTING}. Flatten it"
_BOOKKEEPING = re.compile(
    r"(?:.*_)?(?:id|ids|idx|uuid|uid|index|hash|url|date|time|timestamp|at|count|length|tokens)"
    r"|source|split|dataset|origin|license|lang|language|meta|metadata|model|notes?|comments?"
    r"|unnamed:_\d+|_index_level_\d+_"
)


class BadRowError(Exception):
    """What is wrong with one row, and how to mend it. The caller adds the file and line."""


class SkippedRowError(Exception):
    """A sound row that is not for learning. The message follows "3 rows" in a notice."""


class Columns(frozenset[str]):
    """The names that a reader looks for. `flags` are those with which a user gives others.

    If the rows are `tagged`, a file with no header is read as CoNLL.
    """

    flags: str
    tagged: bool

    def __new__(cls, names: Iterable[str | None], flags: str, *, tagged: bool = False) -> Self:
        columns = super().__new__(cls, map(tidy, filter(None, names)))
        columns.flags, columns.tagged = flags, tagged
        return columns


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


@functools.lru_cache(1024)
def tidy(key: str) -> str:
    """A name in lower case, with one underscore for any spaces inside it."""
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def tidy_keys(record: dict[str, Any]) -> dict[str, Any]:
    tidied = {tidy(key): value for key, value in record.items()}
    if len(tidied) < len(record):
        raise BadRowError("two keys differ only in case or spaces. Keep one")
    return tidied


def is_bookkeeping(key: str) -> bool:
    """Whether nobody would expect a field of this name to be trained on."""
    return bool(_BOOKKEEPING.fullmatch(key))


def is_filled(value: Any) -> bool:
    """Zero and false are values."""
    return value not in (None, "", [], {})


def column_in(fields: Collection[str], names: Sequence[str], flag: str) -> str:
    """The first of these names that the row has. With `flag`, a user gives another."""
    for name in filter(fields.__contains__, names):
        return name
    raise BadRowError(
        f'"{names[0]}" is missing, and the row has {listing(fields, 12) or "nothing"}. '
        f"Add it, or name the right column with {flag}"
        + ", or pass --task preference"
        * ("rejected" in fields)
    )


def text_of(fields: dict[str, Any], key: str, *, blank: bool = False) -> str:
    value = fields.get(key)
    if value is None:
        raise BadRowError(f'"{key}" is missing. Add it')
    if not isinstance(value, str):
        raise BadRowError(f'"{key}" is not a string. Put it in quotes')
    if not blank and not value.strip():
        raise BadRowError(f'"{key}" is empty, so there is nothing to learn from it. Fill it in')
    return value


def take_text(fields: dict[str, Any], key: str, *, blank: bool = False) -> str:
    """Also removes it, since the fields that a row has left are reported as not read."""
    text = text_of(fields, key, blank=blank)
    del fields[key]
    return text


def parse_cell(text: str) -> Any:
    """JSON, or a list or a dictionary as pandas writes it. NumPy leaves out a list's commas."""
    try:
        return parse_json(text)
    except BadRowError as error:
        try:
            literal = ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text.strip()))
            return parse_json(json.dumps(literal))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise error from None


def parse_json(text: str) -> Any:
    """A value that is not a number, as pandas writes for a missing one, becomes None."""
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
        raise BadRowError(_TOO_DEEP) from None
    except ValueError:
        raise BadRowError("the row has too long a number. Put it in quotes") from None
    if text.count("[") + text.count("{") <= DEEPEST_NESTING:
        return value
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return value
        level = [item for n in nests for item in (n.values() if isinstance(n, dict) else n)]
    raise BadRowError(_TOO_DEEP)


def decoded(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError(
            "the row is not UTF-8 text. Save the file as UTF-8 or pass --encoding"
        ) from None
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise BadRowError("the row has one key twice. Keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None)
