"""Giving each word a tag, from the logits of its first token."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.columns import LABELS
from onnxtrain.data.corpus import Progress
from onnxtrain.data.records import Columns
from onnxtrain.data.tagged import TAGS, WORDS, Sentence, Tagged, Words, first_tokens
from onnxtrain.data.tokenizer import encodable, encode
from onnxtrain.export.report.findings import Findings
from onnxtrain.graph.storage import Array
from onnxtrain.tasks.encoder_task import pieces
from onnxtrain.tasks.head_task import HeadTask
from onnxtrain.tasks.scores import Matches
from onnxtrain.tasks.task import Peek

_PREFIXED, _OUTSIDE = re.compile(r"([BIESLU])(?:[-_](.+))?"), "O"


class Tag(HeadTask[Sentence]):
    makes = "a tagger"
    options = ("text_column", "label_column", "label_smoothing")
    validated = ("loss", "f1", "accuracy")
    per_token = True

    @staticmethod
    def recognises(peek: Peek) -> bool:
        """Beside a label for the whole sentence, there is doubt."""
        lists = {name for name, value in peek.rows[0].items() if str(value).startswith("[")}
        words = {peek.named["text_column"]} if "text_column" in peek.named else {*WORDS}
        tags = {peek.named["label_column"]} if "label_column" in peek.named else {*TAGS}
        return peek.has(words & lists, tags & lists) and not peek.has({*LABELS} - tags)

    def dataset(self, files: list[Path], progress: Progress) -> Tagged:
        return Tagged(files, self._words, self.reading, self.head.classes or None, progress)

    def first_row(self) -> dict[str, Any]:
        row = self.corpus.train[0]
        words = [self.text_of(ids).strip() for ids in np.split(row.ids, row.starts)[1:]]
        tagged = (pieces(f" {word}", tag) for word, tag in zip(words, row.tags, strict=True))
        shown = list(itertools.chain(*tagged))
        return {"ids": row.ids.tolist(), "tags": list(row.tags), "pieces": shown}

    def count(self, rows: Sequence[Sentence]) -> int:
        return sum(len(row.starts) for row in rows)

    def places(self, rows: Sequence[Sentence]) -> Array:
        return np.array([(index, start) for index, row in enumerate(rows) for start in row.starts])

    def truth(self, rows: Sequence[Sentence], smoothing: float) -> Feeds:
        return self.class_truth((tag for row in rows for tag in row.tags), smoothing)

    def judged(self, outcomes: Iterable[tuple[Sentence, Array]]) -> dict[str, Any]:
        matches, right, words = Matches(), 0, 0
        for row, logits in outcomes:
            tags = self.answer(logits)["tags"]
            true, predicted = set(self._entities(row.tags)), set(self._entities(tags))
            matches.add(
                *([kind for kind, *_ in each] for each in (true, predicted, true & predicted))
            )
            right, words = right + sum(map(str.__eq__, row.tags, tags)), words + len(tags)
        return {**matches.overall(), "accuracy": right / words, **matches.by_class()}

    def reported(self, outcomes: Iterable[tuple[Sentence, Array]]) -> Findings:
        scores, names = self.judged(outcomes), ("precision", "recall", "f1")
        return Findings(
            title="By kind",
            summary=f"has an F1 of {scores['f1']:.3f} on",
            heads=("Kind", "Precision", "Recall", "F1", "In the data"),
            cells=[
                (kind, *(f"{each[name]:.3f}" for name in names), each["support"])
                for kind, each in scores["classes"].items()
            ],
        )

    def answer(self, logits: Array) -> dict[str, Any]:
        classes = self.head.classes
        return {"tags": [classes[each] for each in logits.reshape(-1, len(classes)).argmax(1)]}

    @property
    def config(self) -> dict[str, Any]:
        return {"problem_type": None, "finetuning_task": "tag"}

    @property
    def question_columns(self) -> Columns:
        return self._words.question_columns

    def question(self, fields: dict[str, Any]) -> list[str]:
        encodable("".join(words := self._words.asked_in(fields)))
        return words

    def answers(self, questions: Iterable[list[str]], most_tokens: int) -> Iterator[dict[str, Any]]:
        for some in self.grouped(questions):
            windows = [list(self._windows(words)) for words in some]
            results = iter(self.deployed([row for own in windows for _, row in own]))
            for words, own in zip(some, windows, strict=True):
                tags: list[str | None] = [_OUTSIDE if self._has_entities else None] * len(words)
                for places, _ in own:
                    for place, tag in zip(places, self.answer(next(results))["tags"], strict=True):
                        tags[place] = tag
                entities = [
                    {"text": " ".join(words[start:end]), "label": kind, "start": start, "end": end}
                    for kind, start, end in self._entities(tags)
                ]
                yield {"tags": tags, "entities": entities}

    @functools.cached_property
    def _words(self) -> Words:
        return Words(self.tokenizer, self.reading)

    @functools.cached_property
    def _has_entities(self) -> bool:
        return any(tag == _OUTSIDE or tag[:2] == "B-" for tag in self.head.classes)

    def _windows(self, words: list[str], first: int = 0) -> Iterator[tuple[list[int], Sentence]]:
        """Parts that the model can read whole, each with the numbers of its words."""
        (encoding,) = encode(self.tokenizer, [self._words.spaced(words)], special=True)
        if encoding.overflowing and (half := len(words) // 2):
            yield from self._windows(words[:half], first)
            yield from self._windows(words[half:], first + half)
            return
        found, starts = first_tokens(encoding)
        if found:
            yield [first + each for each in found], Sentence(np.array(encoding.ids), starts)

    def _entities(self, tags: Sequence[str | None]) -> list[tuple[str, int, int]]:
        """Each one's kind, first word and end, as CoNLL's scorer finds them."""
        if not self._has_entities:  # Parts of speech, say.
            return [(tag, place, place + 1) for place, tag in enumerate(tags) if tag]
        found: list[tuple[str, int, int]] = []
        going_on = None
        for place, tag in enumerate(tags):
            if tag is None or tag == _OUTSIDE:
                going_on = None
                continue
            match = _PREFIXED.fullmatch(tag)
            prefix, kind = (match[1], match[2] or "entity") if match else ("I", tag)
            start = found.pop()[1] if kind == going_on and prefix in "IEL" else place
            found.append((kind, start, place + 1))
            going_on = kind if prefix in "BI" else None
        return found
