"""Chat templates, and where the assistant's words stand in what they render."""

import datetime
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxtrain.data.records import BadRowError

Message = dict[str, Any]
Span = tuple[int, int]

_MARKER = "\ue000answer\ue000"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """Renders as Transformers does, in Jinja's sandbox."""

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        special_tokens: Sequence[str],
        today: datetime.date,
    ) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(variables, raise_exception=_refuse, strftime_now=today.strftime)
        # The generation tags only mark answers, which are found here without them.
        source = _GENERATION_TAG.sub(
            lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source
        )
        self._template = environment.from_string(source)
        self.end_marker = self._find_end_marker(special_tokens)
        """What the template puts after an answer, up to its first special token."""

    def render(
        self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False
    ) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=prompt
            )
        except (
            jinja2.TemplateError,
            TypeError,
            ValueError,
            LookupError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise BadRowError(
                f"the model's chat template refuses it ({error}). Fix the row"
            ) from None

    def render_with_answers(
        self, messages: Sequence[Message], tools: Any
    ) -> tuple[str, list[Span]]:
        """The text, and the span of each assistant turn with its end marker.

        Rendering longer and longer prefixes would not do: templates move the system prompt, and
        end the last turn differently. Instead each answer is swapped out, to see what changes.
        """
        text, spans = self.render(messages, tools), []
        for index, message in enumerate(messages):
            self._require_rendered(text, messages, index, tools)
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            blank = {**message, "content": _MARKER}
            blank.pop("tool_calls", None)
            swapped = self.render([*messages[:index], blank, *messages[index + 1 :]], tools)
            if _MARKER not in swapped:
                raise BadRowError(
                    "the model's chat template leaves out an assistant turn. Fix the row"
                )
            start = _common_length(text, swapped)
            end = len(text) - _common_length(text[start:][::-1], swapped[::-1])
            # Whatever the model must write after the generation prompt is part of its answer.
            asked = self.render(messages[:index], tools, prompt=True) if index else ""
            if asked and text.startswith(asked):
                start = min(start, len(asked))
            if (found := text.find(self.end_marker, end)) >= 0 and not text[end:found].strip():
                end = found + len(self.end_marker)
            spans.append((start, end))
        return text, spans

    def _require_rendered(
        self, text: str, messages: Sequence[Message], index: int, tools: Any
    ) -> None:
        """Many templates pass over a role or a tool call that they do not know."""
        message, changes = messages[index], {}
        if message["content"].strip() not in text:
            changes[f"a {message['role']} turn"] = message | {"content": _MARKER}
        if "tool_calls" in message:
            changes["tool calls"] = {key: v for key, v in message.items() if key != "tool_calls"}
        for what, changed in changes.items():
            if self.render([*messages[:index], changed, *messages[index + 1 :]], tools) == text:
                raise BadRowError(f"the model's chat template leaves out {what}. Fix the row")

    def _find_end_marker(self, special_tokens: Sequence[str]) -> str:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER}]
        after = self.render(turns).partition(_MARKER)[2]
        found = [(after.find(token), token) for token in special_tokens if token in after]
        return after[: min(found)[0] + len(min(found)[1])].lstrip() if found else after


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
