"""The form in which a template wants a message. Templates differ, and only trying them tells."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from onnxtrain.data.marks import REASONING_KEYS, THINK, THOUGHT
from onnxtrain.data.records import BadRowError
from onnxtrain.data.templates import Message, Template

_QUESTION = {"role": "user", "content": "7 words"}
_ARGUMENTS = '{"a": "b"}'


class Null(str):
    """The text of a turn with calls, where the row has none at all."""


class Parsed(dict[str, Any]):
    """A call's arguments, where the row has them as a `text`."""

    text: str


class Habits:
    def __init__(self, template: Template) -> None:
        self._template, self.wants_parts = template, False
        if _QUESTION["content"] not in self._tried([_QUESTION]):
            self.wants_parts = True  # Some vision models take only lists of parts.
            self.wants_parts = _QUESTION["content"] in self._tried([_QUESTION])
        self._reasoning_keys = [
            key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", template.source)
        ]

    def render(
        self, arguments: Mapping[str, Any], messages: list[Message], *, prompt: bool = False
    ) -> str:
        messages = [self._with_calls(each) if "tool_calls" in each else each for each in messages]
        return self._template.render(self._in_parts(messages), arguments, prompt=prompt)

    def with_reasoning(self, messages: list[Message]) -> list[Message]:
        """Reasoning goes where this template looks for it."""
        return [self._with_thought(each, each is messages[-1]) for each in messages]

    def _with_thought(self, message: Message, is_last: bool) -> Message:
        thought = next((message[key] for key in REASONING_KEYS if key in message), None)
        if thought is None or message["role"] != "assistant":
            return message
        if self._reasoning_keys or THINK not in self._template.source.replace("</", "<"):
            return message | dict.fromkeys(self._reasoning_keys, thought)
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        # A template that cuts the thought would leave the blank line after it.
        is_kept = self._keeps_thought[is_last and "tool_calls" not in message]
        thought = f"{THINK}\n{thought.strip()}\n{THOUGHT}" + "\n\n" * is_kept
        return rest | {"content": thought + message["content"]}

    @functools.cached_property
    def _keeps_thought(self) -> tuple[bool, bool]:
        """In an earlier answer, and in the last, where it is put back if the prompt asks for it."""
        answer = {"role": "assistant", "content": f"{THINK}9 thoughts{THOUGHT}x"}
        earlier = "9 thoughts" in self._tried([_QUESTION, answer, _QUESTION])
        last = "9 thoughts" in self._tried([_QUESTION, answer])
        return earlier, last or THOUGHT not in self._tried([_QUESTION], prompt=True)

    def _with_calls(self, message: Message) -> Message:
        """As the row has it, unless the template would then lose or garble the calls."""
        blanks, takes_text, takes_objects = self._calls

        def adapted(call: dict[str, Any]) -> dict[str, Any]:
            given = call["function"]["arguments"]
            if takes_text and isinstance(given, Parsed):
                given = given.text
            elif not takes_objects and not isinstance(given, str):
                given = json.dumps(given, ensure_ascii=False)
            return call | {"function": call["function"] | {"arguments": given}}

        content = None if isinstance(message["content"], Null) else message["content"]
        if not content and content not in blanks:
            content = blanks[0] if blanks else ""
        return message | {
            "content": content,
            "tool_calls": list(map(adapted, message["tool_calls"])),
        }

    @functools.cached_property
    def _calls(self) -> tuple[list[str | None], bool, bool]:
        """What may stand for no text, and whether arguments may be a text, and an object."""

        def tried(content: str | None, arguments: object) -> str:
            call = {"name": "some_tool", "arguments": arguments}
            calls = [{"id": "call00001", "type": "function", "function": call}]
            text = self._tried(
                [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}]
            )
            return text if "some_tool" in text and text.count("None") <= plain.count("None") else ""

        plain = self._tried([_QUESTION])
        texts = {blank: tried(blank, _ARGUMENTS) for blank in ("", None)}
        objects = {blank: tried(blank, json.loads(_ARGUMENTS)) for blank in ("", None)}
        takes_objects = any(objects.values()) or not any(texts.values())
        # A template that lists an object's entries may print a text too, but not in its own form.
        takes_text = not takes_objects or any("{'a': 'b'}" in each for each in objects.values())
        return (
            [blank for blank in texts if texts[blank] or objects[blank]],
            takes_text,
            takes_objects,
        )

    def _tried(self, messages: list[Message], *, prompt: bool = False) -> str:
        try:
            return self._template.render(self._in_parts(messages), {}, prompt=prompt)
        except BadRowError:
            return ""

    def _in_parts(self, messages: list[Message]) -> list[Message]:
        if not self.wants_parts:
            return messages
        return [m | {"content": [{"type": "text", "text": m["content"] or ""}]} for m in messages]
