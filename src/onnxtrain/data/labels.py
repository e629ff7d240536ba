"""Telling apart a class, a score, a list and a gap."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any

from onnxtrain.data.records import BadRowError, parse_cell
from onnxtrain.errors import OnnxTrainError, listing

GAPS = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n"}
"""How programs write a missing value. Among words, each may also be a class."""
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[+-]\d+)?", re.IGNORECASE)
_WHOLE = re.compile(r"([+-]?\d+)[.,]0*")
_LIST = re.compile(r"""[\[({]\s*(?:["'\d].*|.*,.*)?[\])}]""", re.DOTALL)
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-\d.]+"""
_WITHOUT_COMMAS = re.compile(rf"(?:{_ITEM})(?:\s+(?:{_ITEM}))+")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_LARGEST = 1e15
"""Its square still fits in float32."""


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def is_fraction(value: Any) -> bool:
    text = str(value).strip()
    return is_number(text) and not _WHOLE.fullmatch(text) and not text.lstrip("+-").isdecimal()


def number_in(value: Any, column: str) -> float:
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if value is None or not text:
        raise BadRowError(f'"{column}" is empty. Fill it in')
    if _THOUSANDS.fullmatch(text):
        raise BadRowError(f'"{column}" is {text}, whose comma may mark thousands. Write it without')
    try:
        number = float(text.replace(",", ".") if is_number(text) else text)
    except ValueError:
        number = math.nan
    if not abs(number) < _LARGEST:
        raise BadRowError(
            f'"{column}" is "{text[:40]}", and needs a plain number such as -1234.5. Fix it'
        )
    return number


def list_in(value: Any, column: str) -> list[Any] | None:
    """A list, or what a table's cell makes of one. None if the value is no list."""
    if isinstance(value, str) and _LIST.fullmatch(text := value.strip()):
        inner = text[1:-1].strip()
        if _WITHOUT_COMMAS.fullmatch(inner):  # As NumPy writes it. Python would join its texts.
            inner = ", ".join(re.findall(_ITEM, inner))
        try:
            return list(parse_cell(f"[{inner}]"))
        except BadRowError:
            raise BadRowError(
                f'"{column}" is a list of another form than ["a", "b"]. Fix it'
            ) from None
    return value if isinstance(value, list) else None


def label_of(value: Any, column: str, place: str, among_numbers: Callable[[], bool]) -> str:
    """A score is an error of the whole file, since skipping would keep the odd rows."""
    if isinstance(value, float):  # A column of numbers with a gap in it is one of floats.
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    label = "" if value is None else str(value).strip()
    if isinstance(value, list | dict):
        raise BadRowError(f'"{column}" holds neither a label nor a list of them. Fix it')
    if not label or (label.lower() in GAPS and among_numbers()):
        raise BadRowError(f'"{column}" is empty. Fill it in')
    if whole := _WHOLE.fullmatch(label):
        return str(int(whole[1]))
    if is_fraction(label):
        raise OnnxTrainError(
            f'{place}: "{column}" is {label}, which is a score and not a whole number. Pass '
            "--task regress, or put a word before each if they are classes."
        )
    return label


def doubts_about(labels: Collection[str], path: object, *, lists: bool = False) -> list[str]:
    """Notices on the whole set of labels. In real `lists`, a comma is part of a name."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        parts = [part.strip() for part in re.split(r"[,;|]", label)]
        if len(parts) > 1 and not lists and any(part in labels for part in parts):
            raise OnnxTrainError(
                f'{path}: "{label}" seems to be a list of several labels. Write it like '
                '["a", "b"], or rename the class if it is one.'
            )
        plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        spellings.setdefault(plain, []).append(label)
    notices = []
    if alike := [" and ".join(each) for each in spellings.values() if len(each) > 1]:
        notices.append(f"{path}: these count as separate labels: {listing(alike, 3)}.")
    if gaps := [label for label in labels if label.lower() in GAPS]:
        notices.append(f"{path}: {listing(gaps)} counts as a class, and not as a missing label.")
    return notices
