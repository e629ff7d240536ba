"""Telling a class from what only looks like one: a score, a list, or a gap."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError, listing

GAPS = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"}
"""How programs write a missing value. Among words, each may also be a class."""
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[+-]\d+)?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d+)[.,]0*")
_LIST = re.compile(r"""[\[({]\s*(?:["'\d].*|.*,.*)?[\])}]""", re.DOTALL)
_ONE_LABEL = "`classify` learns one class for each text"


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def label_of(value: Any, column: str, place: str, among_numbers: Callable[[], bool]) -> str:
    """A score or a list is an error of the whole file, since skipping would keep the odd rows."""
    if isinstance(value, float):  # A column of numbers with a gap in it is one of floats.
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    label = "" if value is None else str(value).strip()
    if isinstance(value, list | dict) or _LIST.fullmatch(label):
        raise OnnxTrainError(
            f'{place}: "{column}" holds a list, as for several labels, and {_ONE_LABEL}. '
            "Give each row one label."
        )
    if not label or (label.lower() in GAPS and among_numbers()):
        raise BadRowError(f'"{column}" is empty. Fill it in')
    if whole := _WHOLE.fullmatch(label):
        return str(int(whole[1]))
    if is_number(label) and not label.lstrip("+-").isdecimal():
        raise OnnxTrainError(
            f'{place}: "{column}" is {label}, which is a score and not a whole number, and '
            f"{_ONE_LABEL}. Round the scores, or put a word before each if they are classes."
        )
    return label


def doubts_about(labels: Collection[str], path: object) -> list[str]:
    """Notices on the whole set of labels."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        parts = [part.strip() for part in re.split(r"[,;|]", label)]
        if len(parts) > 1 and any(part in labels for part in parts):
            raise OnnxTrainError(
                f'{path}: "{label}" seems to be a list of several labels, and {_ONE_LABEL}. '
                "Give each row one, or rename the class if it is one."
            )
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        spellings.setdefault(plain, []).append(label)
    notices = []
    if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
        notices.append(f"{path}: these count as separate labels: {listing(alike, 3)}.")
    if gaps := [label for label in labels if label.lower() in GAPS]:
        notices.append(f"{path}: {listing(gaps)} counts as a class, and not as a missing label.")
    return notices
