"""Turns in the OpenAI, ShareGPT and Alpaca forms, as the messages that a template takes."""

import json
import re
from typing import Any

from onnxtrain.data.chat import Conversation
from onnxtrain.data.habits import Null, Parsed
from onnxtrain.data.marks import REASONING_KEYS
from onnxtrain.data.records import BadRowError, parse_cell, text_of, tidy_keys
from onnxtrain.data.templates import Message
from onnxtrain.errors import listing

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("ipython", "environment"), "tool"),
}
_OTHER_KEYS = {"from": "role", "value": "content"}
_SWITCHES = ("weight", "loss", "train", "training", "loss_mask")
"""What trainers call the key that says whether to learn a turn."""
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as text."""
    is_packed = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return parse_cell(value) if is_packed else value


def turns_of(value: Any, key: str) -> Conversation:
    turns, conversation = unpacked(value), Conversation([], [])
    if not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        raise BadRowError(f'"{key}" is not a list of objects with "role" and "content". Fix it')
    for number, turn in enumerate(turns, 1):
        message = {_OTHER_KEYS.get(k, k): v for k, v in tidy_keys(turn).items() if v is not None}
        speaker = str(message.get("role")).strip().lower()
        if (role := _OTHER_NAMES.get(speaker, speaker)) not in _ROLES:
            raise BadRowError(
                f'message {number} has the role "{message.get("role")}". '
                f"Use one of {listing(_ROLES)}"
            )
        message["role"] = role
        try:
            conversation.learns.append(_take_switches(message))
            _complete(message, is_call=speaker.endswith("_call"))
        except BadRowError as error:
            raise BadRowError(f"in message {number}, {error}") from None
        conversation.messages.append(message)
    return conversation


def from_pairs(history: Any, question: str, answer: str) -> Conversation:
    pairs = unpacked(history)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise BadRowError('"history" is not a list of [question, answer] pairs. Fix it')
    messages = [
        {"role": role, "content": content}
        for pair in [*pairs, (question, answer)]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return Conversation(messages, [False, True] * (len(pairs) + 1))


def _take_switches(message: Message) -> bool:
    """One that asks to learn another's turn stays, and so is reported as not read."""
    learns = is_answer = message["role"] == "assistant"
    for key in filter(message.__contains__, _SWITCHES):
        if message[key] not in (0, 1):
            raise BadRowError(f'"{key}" is neither 0 nor 1. Fix it')
        if is_answer or not message[key]:
            learns &= bool(message.pop(key))
    return bool(learns)


def _complete(message: Message, *, is_call: bool) -> None:
    role, content = message["role"], message.get("content")
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        _join_parts(message)
    elif is_call and "tool_calls" not in message:
        thought = _LEADING_THOUGHT.match(content) if isinstance(content, str) else None
        message["content"] = thought[0] if thought else ""
        message["tool_calls"] = thought.string[thought.end() :] if thought else content
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    is_text = isinstance(calls, str)
    if calls := unpacked(calls):
        calls = calls if isinstance(calls, list) else [calls]
        message.setdefault("content", Null())
        message["tool_calls"] = [_call(each, is_text) for each in calls]
    for key in filter(message.__contains__, REASONING_KEYS):
        if not text_of(message, key, blank=True).strip():
            del message[key]
    if len({message[key] for key in REASONING_KEYS if key in message}) > 1:
        raise BadRowError("two keys hold different reasoning. Keep one")
    if role != "tool" or not isinstance(message.get("content"), dict | list | int | float):
        text_of(message, "content", blank=role != "assistant" or bool(calls))


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part and not {"text", "image"}.isdisjoint(part)


def _join_parts(message: Message) -> None:
    texts = []
    for part in message["content"]:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type") or "text" if isinstance(part, dict) else type(part).__name__
        if kind in REASONING_KEYS:
            thought = text_of(part, kind if kind in part else "text", blank=True)
            message[kind] = f"{message.get(kind, '')}{thought}"
        elif str(kind).endswith("text"):
            texts.append(text_of(part, "text", blank=True))
        else:
            raise BadRowError(f'a part of the content is "{kind}", and only text trains. Remove it')
    message["content"] = "".join(texts)


def _call(call: Any, is_text: bool) -> dict[str, Any]:
    """In OpenAI's form, with the arguments parsed: most templates would put a text in quotes."""
    if isinstance(call, dict) and "function" not in call:
        own = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {"type": "function", **own, "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError('a tool call is not an object with a "name" and "arguments". Fix it')
    if "parameters" in function and "arguments" not in function:
        function["arguments"] = function.pop("parameters")
    given = function.get("arguments") or {}
    function["arguments"] = arguments = unpacked(given)
    if isinstance(arguments, dict) and (is_text or isinstance(given, str)):
        function["arguments"] = parsed = Parsed(arguments)
        parsed.text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return dict(call)
