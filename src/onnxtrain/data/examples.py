"""The kinds of row that a language model learns from."""

import re
from typing import Any

from onnxtrain.data import conversations
from onnxtrain.data.chat import Message
from onnxtrain.data.conversations import text_of
from onnxtrain.data.records import BadRowError, tidy
from onnxtrain.data.tokenizer import Row, Tokenizer
from onnxtrain.errors import listing

_TURNS = ("messages", "conversations", "conversation")
_PAIRS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
"""Each name for a question, with those for its answer."""
_PACKED_TURNS = re.compile(r'\[\s*\{\s*"(role|content|from)"\s*:')
COLUMNS = (*_TURNS, *_PAIRS, "completion", "response", "output", "text")


def tokenize(fields: dict[str, Any], tokenizer: Tokenizer, text_column: str | None) -> Row:
    if text_column is not None:
        return tokenizer.text(text_of(fields, tidy(text_column)))
    # A table gives every row every column, with nothing where it does not apply.
    present = {key for key, value in fields.items() if value is not None and value != ""}
    if key := next(filter(present.__contains__, _TURNS), None):
        return _conversation(conversations.turns_of(fields, key), fields, tokenizer)
    pairs = [(asked, answer) for asked, answers in _PAIRS.items() for answer in answers]
    whole = [pair for pair in pairs if pair[0] in fields and pair[1] in present]
    halves = [] if "text" in present else [p for p in pairs if present.intersection(p)]
    if chosen := [pair for pair in whole if pair[0] in present] or halves:
        return _exchange(fields, *chosen[0], tokenizer)
    if "text" in fields:
        return tokenizer.text(text_of(fields, "text"))
    raise BadRowError(
        f"the row has {listing(sorted(present)) or 'nothing'}, but it needs "
        '"messages", "conversations", "prompt" with "completion", "instruction" with "output", '
        'or "text". Rename its keys'
    )


def _exchange(fields: dict[str, Any], asked: str, answered: str, tokenizer: Tokenizer) -> Row:
    given = fields.get(asked)
    if isinstance(given, list) or _PACKED_TURNS.match(str(given)):
        # Both are then turns, and only the answer's count.
        before = [turn | {"weight": 0} for turn in conversations.turns_of(fields, asked)]
        return _conversation(before + conversations.turns_of(fields, answered), fields, tokenizer)
    question, answer = _question(fields, asked), text_of(fields, answered)
    if not tokenizer.has_template and not fields.get("system") and not fields.get("history"):
        return tokenizer.completion(question + "\n\n" * (asked == "instruction"), answer)
    turns = conversations.from_pairs(fields.get("history") or [], question, answer)
    return _conversation(turns, fields, tokenizer)


def _conversation(turns: list[dict[str, Any]], fields: dict[str, Any], tokenizer: Tokenizer) -> Row:
    if not any(turn["role"] == "assistant" and turn.get("weight") != 0 for turn in turns):
        raise BadRowError("it has no assistant turn, so there is nothing to learn from it. Add one")
    turns = _with_system(turns, fields)
    return tokenizer.conversation(turns, conversations.unpacked(fields.get("tools")) or None)


def question_of(fields: dict[str, Any]) -> list[Message]:
    """The turns that a row wants answered: all but a last answer."""
    if key := next(filter(fields.get, _TURNS), None):
        turns = conversations.turns_of(fields, key)
        turns = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
    else:
        question = _question(fields, next(filter(fields.get, [*_PAIRS, "text"]), "prompt"))
        turns = conversations.from_pairs(fields.get("history") or [], question, "")[:-1]
    if not turns:
        raise BadRowError("it has no turn to answer. Add one")
    return _with_system(turns, fields)


def _question(fields: dict[str, Any], asked: str) -> str:
    parts = [text_of(fields, asked, blank=True)]
    parts += [text_of(fields, key, blank=True) for key in ("input", "context") if fields.get(key)]
    return "\n\n".join(filter(None, parts))


def _with_system(turns: list[Message], fields: dict[str, Any]) -> list[Message]:
    if fields.get("system") and turns[0]["role"] != "system":
        return [{"role": "system", "content": text_of(fields, "system", blank=True)}, *turns]
    return turns
