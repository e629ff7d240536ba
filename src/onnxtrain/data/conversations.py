"""Turns in the OpenAI, ShareGPT and Alpaca forms, as the messages that a template takes."""

from typing import Any

from onnxtrain.data.chat import Message
from onnxtrain.data.records import BadRowError, parse_json, tidy_keys
from onnxtrain.errors import listing

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def text_of(fields: dict[str, Any], key: str, *, blank: bool = False) -> str:
    value = fields.get(key)
    if value is None:
        raise BadRowError(f'"{key}" is missing. Add it')
    if not isinstance(value, str):
        raise BadRowError(f'"{key}" is not a string. Put it in quotes')
    if not blank and not value.strip():
        raise BadRowError(f'"{key}" is empty, so there is nothing to learn from it. Fill it in')
    return value


def unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as its JSON."""
    is_packed = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return parse_json(value) if is_packed else value


def turns_of(fields: dict[str, Any], key: str) -> list[Message]:
    turns = unpacked(fields.get(key))
    if not isinstance(turns, list) or not all(isinstance(each, dict) for each in turns):
        raise BadRowError(f'"{key}" is not a list of objects with "role" and "content". Fix it')
    return [_message(tidy_keys(each), number) for number, each in enumerate(turns, 1)]


def from_pairs(history: Any, question: str, answer: str) -> list[Message]:
    pairs = unpacked(history)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise BadRowError('"history" is not a list of [question, answer] pairs. Fix it')
    return [
        {"role": role, "content": content}
        for pair in [*pairs, (question, answer)]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(fields: dict[str, Any], number: int) -> Message:
    message = {_SHAREGPT_KEYS.get(k, k): value for k, value in fields.items() if value is not None}
    role = str(message.get("role")).strip().lower()
    if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
        raise BadRowError(
            f'message {number} has the role "{message.get("role")}". Use one of {listing(_ROLES)}'
        )
    try:
        if older := message.pop("function_call", None):
            message["tool_calls"] = [{"type": "function", "function": older}]
        if calls := message.pop("tool_calls", None):
            message = {"content": "", **message, "tool_calls": _calls(calls)}
        if isinstance(message.get("content"), list):
            message["content"] = "".join(map(_part, message["content"]))
        text_of(message, "content", blank=role != "assistant" or bool(calls))
        if message.get("weight", 1) not in (0, 1):
            raise BadRowError('"weight" is neither 0 nor 1. Fix it')
    except BadRowError as error:
        raise BadRowError(f"in message {number}, {error}") from None
    return message | {"role": role}


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or "text" if isinstance(part, dict) else type(part).__name__
    if not str(kind).endswith("text"):
        raise BadRowError(f'a part of the content is "{kind}", and only text trains. Remove it')
    return text_of(part, "text", blank=True)


def _calls(calls: Any) -> list[Any]:
    """OpenAI has the arguments as a string, which a template would put in quotes again."""
    if not isinstance(calls, list) or not all(isinstance(each, dict) for each in calls):
        raise BadRowError('"tool_calls" is not a list of objects. Fix it')
    for call in calls:
        if isinstance(function := call.get("function"), dict) and "arguments" in function:
            function["arguments"] = unpacked(function["arguments"])
    return calls
