"""Which columns of a table hold an encoder's text, the second text of a pair, and the label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxtrain.data.corpus import Reading
from onnxtrain.data.records import BadRowError, Columns, is_bookkeeping, tidy
from onnxtrain.data.tokenizer import Text
from onnxtrain.errors import OnnxTrainError, listing, suggestion

TEXTS = ("text", "sentence", "review", "query", "question", "utterance", "message", "content")
LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target")
SCORES = (
    "score",
    "similarity",
    "similarity_score",
    "relatedness_score",
    "rating",
    "stars",
    "value",
)
_FOUND = ("passage", "document", "doc", "answer", "response", "context", "sentence", "text")
_PAIRS = (
    *((f"{n}{a}", f"{n}{b}") for n in TEXTS[:5] for a, b in ("12", ("_1", "_2"), ("_a", "_b"))),
    *((asked, found) for asked in ("query", "question") for found in _FOUND),
    *(("text", "text_pair"), ("premise", "hypothesis")),
)
_OF_A_PAIR = re.compile(
    r"(?:text|sentence|question)_?(?:[12ab]|pair)|passage|doc(?:ument)?|premise|hypothesis|answer"
)
_OTHER_TASKS = "For rows of another kind, pass --task regress, embed or tag."


@dataclass(frozen=True)
class Chosen:
    text: str
    pair: str | None
    label: str = ""
    notice: str | None = None

    def take_text(self, fields: dict[str, Any]) -> Text:
        texts = [_take(fields, name) for name in (self.text, self.pair) if name]
        return (texts[0], texts[1]) if self.pair else texts[0]


def known_columns(reading: Reading, labels: Sequence[str]) -> Columns:
    asked = reading.text_column, reading.pair_column, reading.label_column
    flags = "--text-column and --label-column; or pass --task regress, embed or tag"
    paired = (name for pair in _PAIRS for name in pair if name not in _FOUND)
    return Columns([*asked, *TEXTS, *paired, *labels], flags if labels else "--text-column")


def labelled_columns(
    fields: Mapping[str, Any], reading: Reading, labels: Sequence[str], path: Path
) -> Chosen:
    """From a file's first row. `labels` are the usual names of that column."""
    names, notice = list(fields), None
    asked = [
        n and tidy(n) for n in (reading.text_column, reading.pair_column, reading.label_column)
    ]
    for name in filter(None, asked):
        if name not in names:
            raise OnnxTrainError(f'{path} has no column "{name}". {suggestion(name, names)}')
    text = asked[0] or _usual(names, TEXTS, asked)
    label = asked[2] or _usual(names, labels, [text, asked[1]])
    if len(names) == 2 and bool(text) != bool(label):
        (other,) = (name for name in names if name != (text or label))
        if text and len(other.split("_")) > 2:
            raise OnnxTrainError(
                f"{path} seems to have no header: it begins with {listing(names)}. "
                "Add one, or pass --text-column and --label-column if that is one."
            )
        text, label = text or other, label or other
        notice = f'{path}: the text is "{text}", and the label "{label}".'
    texts = [
        n for n in names if n not in (label, asked[1]) and (n == text or _is_text(n, fields[n]))
    ]
    pair = asked[1]
    if not asked[0] and not pair and (found := _pair_among(texts)):
        text, pair = found
        notice = f'{path}: "{text}" and "{pair}" are read as a pair.'
    elif not asked[0] and len(texts) > 1:
        raise OnnxTrainError(
            f"{path} has the texts {listing(texts)}. Pass --text-column for one alone, or with "
            f"--pair-column for pairs. {_OTHER_TASKS}"
        )
    text = text or next(iter(texts), None) if pair else text
    if text is None or label is None or text == label:
        kind = "text" if text is None else "label"
        raise OnnxTrainError(
            f"{path} has {listing(names)}, and it is not clear which holds the {kind}. "
            f"Pass --{kind}-column. {_OTHER_TASKS}"
        )
    return Chosen(text, pair, label, notice)


def unlabelled_columns(fields: Mapping[str, Any], reading: Reading, *, pairs: bool) -> Chosen:
    text, pair = (name and tidy(name) for name in (reading.text_column, reading.pair_column))
    names = [name for name in fields if name != pair]
    if pairs and not pair and (found := _pair_among(names)):
        text, pair = found
    text = text or _usual(names, TEXTS, ()) or _only([n for n in names if _is_text(n, fields[n])])
    if not (text := text or _only(names)) or (pairs and not pair):
        what = "are the two texts. Pass --pair-column and" if pairs else "is the text. Pass"
        raise BadRowError(f"it is not clear which of {listing(fields)} {what} --text-column")
    return Chosen(text, pair if pairs else None)


def _take(fields: dict[str, Any], name: str) -> str:
    if not isinstance(text := fields.pop(name, None), str) or not text.strip():
        raise BadRowError(f'"{name}" holds no text. Fill it in')
    return text


def _usual(names: Sequence[str], usual: Sequence[str], taken: Sequence[str | None]) -> str | None:
    found = [name for name in usual if name in names and name not in taken]
    return found[0] if len(found) == 1 or usual[0] in found else None


def _only(names: Sequence[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _pair_among(names: Sequence[str]) -> tuple[str, str] | None:
    found = [pair for pair in _PAIRS if {*pair} <= {*names}]
    return found[0] if len(found) == 1 else None


def _is_text(name: str, value: Any) -> bool:
    if not isinstance(value, str) or is_bookkeeping(name) or name.startswith(LABELS):
        return False
    is_named = name in TEXTS or _OF_A_PAIR.fullmatch(name) or any(name == a for a, _ in _PAIRS)
    return bool(is_named) or len(value.split()) > 3
