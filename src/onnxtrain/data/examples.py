"""The kinds of row that a language model learns from. Each takes the fields that it reads."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from onnxtrain.data import conversations
from onnxtrain.data.chat import Conversation
from onnxtrain.data.conversations import unpacked
from onnxtrain.data.corpus import Reading
from onnxtrain.data.marks import REASONING_KEYS
from onnxtrain.data.records import (
    BadRowError,
    Columns,
    SkippedRowError,
    column_in,
    is_filled,
    take_text,
    tidy,
)
from onnxtrain.data.tokenizer import Draft, Tokenizer
from onnxtrain.errors import listing

_TURNS = ("messages", "conversations", "conversation")
_PAIRS = {"prompt": ("completion", "response"), "instruction": ("output", "response")}
"""Each name for a question, with those for its answer."""
_PAIRS_WITHOUT_TEXT = {
    **dict.fromkeys(("question", "query"), ("answer", "response")),
    "problem": ("solution",),
    "input": ("output",),
}
ALL_PAIRS = _PAIRS | _PAIRS_WITHOUT_TEXT
_VERDICTS = ("label", "kto_tag")
_PACKED_TURNS = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ANSWERS = list(dict.fromkeys(name for names in ALL_PAIRS.values() for name in names))
_FLAGS = "--prompt-column and --completion-column, or --text-column"


@dataclass(frozen=True)
class Mapped:
    """The columns that the user has named."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    @classmethod
    def of(cls, reading: Reading) -> Self:
        names = reading.text_column, reading.prompt_column, reading.completion_column
        return cls(*(name and tidy(name) for name in names))

    @property
    def columns(self) -> Columns:
        usual = [self.prompt, self.completion, *_TURNS, *ALL_PAIRS, *_ANSWERS, "text"]
        return Columns([self.text] if self.text else usual, _FLAGS)


def draft_of(fields: dict[str, Any], tokenizer: Tokenizer, mapped: Mapped) -> Draft:
    if mapped.text is not None:
        return tokenizer.text(take_text(fields, mapped.text))
    # A table gives every row every column, with nothing where it does not apply.
    present = {key for key, value in fields.items() if is_filled(value)}
    turns = next(filter(present.__contains__, _TURNS), None)
    named = {*filter(None, (mapped.prompt, mapped.completion))}
    if named and (not turns or not named.isdisjoint(fields)):
        asked = mapped.prompt or _first_of([*ALL_PAIRS, "text"], fields, named)
        answered = mapped.completion or _first_of([*_ANSWERS, "text"], fields, named)
        return _exchange(fields, asked, answered, tokenizer, gap="")
    if turns:
        _take_verdict(fields)
        return _conversation(conversations.turns_of(fields.pop(turns), turns), fields, tokenizer)
    known = _PAIRS if "text" in present else ALL_PAIRS
    pairs = [(asked, answer) for asked, answers in known.items() for answer in answers]
    whole = [pair for pair in pairs if present.issuperset(pair)]
    halves = [] if "text" in present else [p for p in pairs if present.intersection(p)]
    if chosen := whole or [pair for pair in halves if pair[0] in fields] or halves:
        return _exchange(fields, *chosen[0], tokenizer, gap=_gap_after(chosen[0][0]))
    if "text" in fields:
        return tokenizer.text(take_text(fields, "text"))
    raise BadRowError(
        f"the row has {listing(sorted(present), 12) or 'nothing'}, but it needs "
        '"messages", "conversations", "prompt" with "completion", "question" with "answer", '
        f'"instruction" with "output", or "text". Name yours with {_FLAGS}'
    )


def question_of(fields: dict[str, Any], tokenizer: Tokenizer, mapped: Mapped) -> Conversation:
    """The turns that a row wants answered: all but a last answer."""
    usual = next(filter(fields.get, [*_TURNS, *ALL_PAIRS, "text"]), "prompt")
    own = mapped.prompt or mapped.text
    key = own if own and (own in fields or usual not in _TURNS) else usual
    column_in(fields, [key], "--prompt-column")
    if key in _TURNS or holds_turns(fields[key]):
        turns = conversations.turns_of(fields[key], key)
    else:
        fields.pop(mapped.completion or "", None)
        gap = "" if own or mapped.completion or tokenizer.has_template else _gap_after(key)
        question = _question(fields, key) + gap
        turns = conversations.from_pairs(fields.get("history") or [], question, "")
    if turns.messages and turns.messages[-1]["role"] == "assistant":
        del turns.messages[-1], turns.learns[-1]
    if not turns.messages:
        raise BadRowError("it has no turn to answer. Add one")
    return _with_context(turns, fields)


def _first_of(usual: list[str], fields: Collection[str], taken: Collection[str]) -> str:
    return next((name for name in usual if name in fields and name not in taken), usual[0])


def _gap_after(asked: str) -> str:
    """What stands before the answer, for a model with no template. A prompt brings its own."""
    return "" if asked in ("prompt", "text") else "\n\n"


def _take_verdict(fields: dict[str, Any], *texts: str) -> None:
    """Unpaired preference data, as for KTO, labels the answers that must not be given."""
    for key in [key for key in _VERDICTS if key in fields and key not in texts]:
        verdict = str(fields[key]).strip().lower()
        if verdict == "false":
            raise SkippedRowError(f'skipped, since "{key}" is false')
        if verdict in ("0", "0.0"):
            raise BadRowError(
                f'"{key}" is 0, which may mark a wrong answer, as in preference data. '
                f'Remove such rows if it does, and otherwise "{key}"'
            )
        if verdict in ("true", "1", "1.0"):
            del fields[key]


def _exchange(
    fields: dict[str, Any], asked: str, answered: str, tokenizer: Tokenizer, gap: str
) -> Draft:
    column_in(fields, [asked], "--prompt-column")
    column_in(fields, [answered], "--completion-column")
    _take_verdict(fields, asked, answered)
    if holds_turns(fields[asked]) or holds_turns(fields[answered]):
        before, after = _side(fields, asked, "user"), _side(fields, answered, "assistant")
        learns = [False] * len(before.learns) + after.learns
        return _conversation(
            Conversation(before.messages + after.messages, learns), fields, tokenizer
        )
    answer, question = take_text(fields, answered), _question(fields, asked)
    if not tokenizer.has_template and not fields.get("system") and not fields.get("history"):
        return tokenizer.completion(question + gap, answer)
    turns = conversations.from_pairs(fields.pop("history", None) or [], question, answer)
    if key := next((key for key in REASONING_KEYS if is_filled(fields.get(key))), None):
        turns.messages[-1][key] = take_text(fields, key)
    return _conversation(turns, fields, tokenizer)


def holds_turns(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, dict) for each in value)
    return isinstance(value, str) and bool(_PACKED_TURNS.match(value))


def _side(fields: dict[str, Any], key: str, role: str) -> Conversation:
    if holds_turns(fields.get(key)):
        return conversations.turns_of(fields.pop(key), key)
    return Conversation([{"role": role, "content": take_text(fields, key)}], [role == "assistant"])


def _question(fields: dict[str, Any], asked: str) -> str:
    parts = [take_text(fields, asked, blank=True)]
    for key in ("input", "context"):
        if is_filled(fields.get(key)):
            parts.append(take_text(fields, key, blank=True))
    return "\n\n".join(filter(None, parts))


def _conversation(turns: Conversation, fields: dict[str, Any], tokenizer: Tokenizer) -> Draft:
    if not any(turns.learns):
        raise BadRowError("it has no assistant turn, so there is nothing to learn from it. Add one")
    return tokenizer.conversation(_with_context(turns, fields))


def _with_context(turns: Conversation, fields: dict[str, Any]) -> Conversation:
    """The row's system prompt, and what it gives the template."""
    for key in ("system", "system_prompt"):
        if is_filled(fields.get(key)) and turns.messages[0]["role"] != "system":
            turns.messages.insert(
                0, {"role": "system", "content": take_text(fields, key, blank=True)}
            )
            turns.learns.insert(0, False)
        elif fields.get(key) == turns.messages[0]["content"]:
            del fields[key]
    arguments = unpacked(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(arguments, dict):
        raise BadRowError('"chat_template_kwargs" is not an object. Fix it')
    for key in ("tools", "documents"):
        arguments[key] = unpacked(fields.pop(key, None)) or arguments.get(key) or None
    if not arguments["tools"] and isinstance(older := unpacked(fields.get("functions")), list):
        arguments["tools"] = [{"type": "function", "function": each} for each in older] or None
        del fields["functions"]
    turns.arguments = {key: value for key, value in arguments.items() if value is not None}
    return turns
