"""Following a conversation's texts through a template, by numbered marks around each.

The roles, the order and every other field stay as they are, so the template takes the same path.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from onnxtrain.data.templates import Message

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TAG = r"<[^<>\s]{1,40}>"
THINK, THOUGHT = "<think>", "</think>"

Kind = Literal["text", "reasoning", "call"]

_PREFIX = "7391046528"
"""Digits, since no filter of case, spaces or escapes changes them."""
_MARK = re.compile(_PREFIX + r"(\d{7})")
_LOOKED_FOR = re.compile(rf"(\s*(?:{TAG}|/(?:no_?)?think\b)\s*|^\s+|(?<=\S)\s+\Z)")
"""Templates test for these and strip them, so they stay outside the marks."""


@dataclass(frozen=True)
class Mark:
    turn: int
    kind: Kind
    rest: str
    """What is left of its text after it, if that has no further mark."""


class Marked:
    """The `messages` with marks. A mark's number is its index in `marks`."""

    def __init__(self, messages: list[Message]) -> None:
        self.marks: list[Mark] = []
        self.messages = [self._message(each, turn) for turn, each in enumerate(messages)]

    def _message(self, message: Message, turn: int) -> Message:
        marked = dict(message)
        if keys := [key for key in REASONING_KEYS if key in message]:
            marked |= dict.fromkeys(keys, self._value(message[keys[0]], turn, "reasoning"))
        content = message["content"]
        if message["role"] == "assistant" and THOUGHT in content:
            thought, tag, answer = content.rpartition(THOUGHT)
            thought = self._value(thought, turn, "reasoning")
            marked["content"] = thought + tag + self._value(answer, turn, "text")
        else:
            marked["content"] = self._value(content, turn, "text")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(each, turn) for each in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        name = self._value(call["function"]["name"], turn, "call")
        return call | {"function": call["function"] | {"name": name}}

    def _value(self, value: Any, turn: int, kind: Kind) -> Any:
        if isinstance(value, dict):  # A tool's result may be any JSON.
            return {key: self._value(each, turn, kind) for key, each in value.items()}
        if isinstance(value, list):
            return [self._value(each, turn, kind) for each in value]
        if not isinstance(value, str) or not value.replace(THINK, "").strip():
            return value
        pieces = _LOOKED_FOR.split(value)
        if not any(pieces[::2]):  # It is only tags.
            pieces = ["", *value.partition(value.strip()), ""]
        filled = [index for index in range(0, len(pieces), 2) if pieces[index]]
        for index in filled:
            rest = "".join(pieces[index + 1 :]).rstrip() if index == filled[-1] else ""
            pieces[index] = (
                self._mark(turn, kind, "") + pieces[index] + self._mark(turn, kind, rest)
            )
        return "".join(pieces)

    def _mark(self, turn: int, kind: Kind, rest: str) -> str:
        self.marks.append(Mark(turn, kind, rest))
        return f"{_PREFIX}{len(self.marks) - 1:07d}"


def unmarked(rendered: str) -> tuple[str, dict[int, int]]:
    """The text without marks, and where each mark first stood, in the text's order."""
    pieces, length = _MARK.split(rendered), 0
    places: dict[int, int] = {}
    for text, number in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(text)
        places.setdefault(int(number), length)
    return "".join(pieces[::2]), places
