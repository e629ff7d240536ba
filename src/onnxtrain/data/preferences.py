"""Rows with a prompt and two answers, of which one is preferred."""

import copy
import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Encoding

from onnxtrain.data.conversations import unpacked
from onnxtrain.data.dataset import Drafts
from onnxtrain.data.examples import ALL_PAIRS, Mapped, draft_of, holds_turns
from onnxtrain.data.records import BadRowError, Columns, SkippedRowError, is_filled, take_text
from onnxtrain.data.tokenizer import Draft, Row, shared_tokens
from onnxtrain.errors import listing
from onnxtrain.graph.storage import Array

SIDES = ("chosen", "rejected")
_PROMPTS = (*ALL_PAIRS, "messages", "conversations")


@dataclass(frozen=True)
class Pair:
    answers: list[Row]
    """The chosen one first, each after the prompt."""
    reference: Array
    """Their losses under the reference model, or NaN. A view of the dataset's `references`."""
    policy: Array | None = None
    """Their losses now, where a first pass has had to find those."""
    without_adapters: bool = False

    @functools.cached_property
    def ids(self) -> Array:
        return np.concatenate([each.ids for each in self.answers])


class Preferences(Drafts):
    most_distinct = 0
    """No pair has more tokens, if those that both begin with count once."""

    def __getitem__(self, index: int) -> Pair:
        return Pair(self._sequences(index), self.references[index])

    @functools.cached_property
    def references(self) -> Array:
        return np.full((len(self), 2), np.nan, np.float32)

    def _columns(self) -> Columns:
        flags = 'a header that has "chosen" and "rejected", and --prompt-column'
        return Columns([self._mapped.prompt, *_PROMPTS, *SIDES], flags)

    def _drafts(self, fields: dict[str, Any]) -> list[Draft]:
        if missing := [side for side in SIDES if not is_filled(fields.get(side))]:
            raise BadRowError(
                f'"{missing[0]}" is missing or empty. The row has {listing(fields, 12)}, and needs '
                '"prompt", "chosen" and "rejected". Fix it'
            )
        asked = self._mapped.prompt or next(filter(fields.get, _PROMPTS), None)
        if asked is None and not holds_turns(fields[SIDES[0]]):
            return self._whole_texts(fields)
        asked = _take_shared_turns(fields, asked or "prompt")
        chosen = copy.deepcopy(fields)
        del fields[SIDES[0]]
        sides = zip((chosen, fields), SIDES, strict=True)
        return [draft_of(row, self._tokenizer, Mapped(None, asked, side)) for row, side in sides]

    def _whole_texts(self, fields: dict[str, Any]) -> list[Draft]:
        """With no prompt, the words that both texts begin with are the prompt."""
        texts = [take_text(fields, side) for side in SIDES]
        end = max(map(os.path.commonprefix(texts).rfind, " \n"))  # noqa: RUF071 (They are no paths.)
        if end < 1:
            raise BadRowError('it has no "prompt", and its texts begin differently. Add one')
        return [self._tokenizer.completion(text[:end], text[end:]) for text in texts]

    def _numbers(self, parsed: list[Draft], encodings: list[Encoding], line: int) -> list[Array]:
        numbers = super()._numbers(parsed, encodings, line)
        if np.array_equal(numbers[0], numbers[1]):
            raise SkippedRowError("skipped, since both answers have the same tokens")
        shared = shared_tokens(numbers[0] // 2, numbers[1] // 2)
        self.most_distinct = max(self.most_distinct, sum(map(len, numbers)) - shared)
        return numbers


def _take_shared_turns(fields: dict[str, Any], asked: str) -> str:
    """Answers that are whole conversations lose the turns before them. Returns the prompt's key."""
    for side in SIDES:
        if isinstance(fields[side], dict):  # ShareGPT has one turn, and no list.
            fields[side] = [fields[side]]
    if not all(holds_turns(fields[side]) for side in SIDES):
        return asked
    chosen, rejected = (unpacked(fields[side]) for side in SIDES)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    turns, given = chosen[:shared], fields.get(asked)
    if not turns or _begins_with_an_answer(turns):
        return asked
    given = unpacked(given) if holds_turns(given) else given
    if given in (None, turns, *(turn.get("content") for turn in turns)):
        fields.pop(asked, None)  # It only says the same again. Any other is reported as not read.
    fields |= {"shared_turns": turns, SIDES[0]: chosen[shared:], SIDES[1]: rejected[shared:]}
    return "shared_turns"


def _begins_with_an_answer(turns: list[dict[str, Any]]) -> bool:
    return str(turns[0].get("role") or turns[0].get("from")).lower() in ("assistant", "gpt")
