"""The kinds of row that a language model learns from."""

from typing import Any

from onnxtrain.data.chat import Message
from onnxtrain.data.records import BadRowError, tidy, tidy_keys
from onnxtrain.data.tokenizer import Row, Tokenizer
from onnxtrain.errors import listing

_ROLES = ("system", "developer", "user", "assistant", "tool")


def tokenize(fields: dict[str, Any], tokenizer: Tokenizer, text_column: str | None) -> Row:
    if text_column is not None:
        return tokenizer.text(_text(fields, tidy(text_column)))
    # Tables saved as JSONL give every row every column, with null where it does not apply.
    present = {key for key, value in fields.items() if value is not None}
    if "messages" in present:
        return tokenizer.conversation(_messages(fields["messages"]), fields.get("tools"))
    if {"prompt", "completion"} <= present or (
        {"prompt", "completion"} & present and "text" not in present
    ):
        return tokenizer.completion(
            _text(fields, "prompt", blank=True), _text(fields, "completion")
        )
    if "text" in present:
        return tokenizer.text(_text(fields, "text"))
    raise BadRowError(
        f"the row has {listing(sorted(present)) or 'nothing'}, but it needs "
        '"messages", "prompt" with "completion", or "text". Rename its keys'
    )


def _text(fields: dict[str, Any], key: str, *, blank: bool = False) -> str:
    value = fields.get(key)
    if value is None:
        raise BadRowError(f'"{key}" is missing. Add it')
    if not isinstance(value, str):
        raise BadRowError(f'"{key}" is not a string. Put it in quotes')
    if not blank and not value.strip():
        raise BadRowError(f'"{key}" is empty, so there is nothing to learn from it. Fill it in')
    return value


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadRowError('"messages" is not a list of objects with "role" and "content". Fix it')
    messages = [_message(tidy_keys(each), number) for number, each in enumerate(value, 1)]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRowError(
            '"messages" has no assistant turn, so there is nothing to learn from it. Add one'
        )
    return messages


def _message(fields: dict[str, Any], number: int) -> Message:
    role = str(fields.get("role")).strip().lower()
    if role not in _ROLES:
        raise BadRowError(
            f'message {number} has the role "{fields.get("role")}". Use one of {listing(_ROLES)}'
        )
    message = {key: value for key, value in fields.items() if value is not None}
    if message.get("tool_calls"):
        message.setdefault("content", "")
    try:
        _text(message, "content", blank=role != "assistant" or bool(message.get("tool_calls")))
    except BadRowError as error:
        raise BadRowError(f"in message {number}, {error}") from None
    return message | {"role": role}
