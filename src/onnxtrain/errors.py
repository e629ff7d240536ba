"""The errors that users can act on."""

import difflib
from collections.abc import Iterable


class OnnxTrainError(Exception):
    """Bad input or an unsupported model. The message says what, where and what to do."""


class GradientError(OnnxTrainError):
    """A gradient cannot be computed, or would be cut off."""


def plain(text: str) -> str:
    """Users' text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(
        ascii(c)[1:-1] if (c < " " and c not in "\n\t") or "\x7f" <= c < "\xa0" else c for c in text
    )


def listing(names: Iterable[str], most: int = 6) -> str:
    """A short comma-separated list for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known names, or the first few."""
    known = list(known)
    if close := difflib.get_close_matches(name, known):
        return f"Did you mean {' or '.join(close)}?"
    return f"Choose from: {listing(known) or 'nothing'}."
