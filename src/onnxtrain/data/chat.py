"""A conversation as the text that a model trains on. Whatever does not reach it is noted."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxtrain.data.answers import Answers, Frame, Rendered, Span
from onnxtrain.data.habits import Habits
from onnxtrain.data.marks import REASONING_KEYS
from onnxtrain.data.records import BadRowError, is_bookkeeping
from onnxtrain.data.templates import Message, Template

_FOLLOWED = {"role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS}
"""By their marks, or of no meaning to the model."""
_PLAIN = re.compile(r"[^\s<][^<]*(?<!\s)")
_MOST_LAYOUTS = 256


@dataclass
class Conversation:
    messages: list[Message]
    learns: list[bool]
    """For each message, whether it is supervised."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the template: `tools`, `documents`, and a row's `chat_template_kwargs`."""


@dataclass(frozen=True)
class _Layout:
    """How one sequence of roles was rendered, which spares later rows the search."""

    between: list[str]
    margins: dict[int, Span]
    """For each supervised turn, how far its span reaches before and after its text."""

    def applied(self, texts: list[str], rendered: str) -> Rendered | None:
        pieces, spans, length = list[str](), [], 0
        for turn, (gap, text) in enumerate(zip(self.between, texts, strict=False)):
            pieces += gap, text
            length += len(gap) + len(text)
            if margin := self.margins.get(turn):
                spans.append((length - len(text) - margin[0], length + margin[1]))
        if "".join(pieces) + self.between[-1] != rendered:
            return None
        return Rendered(rendered, spans, [], [spans[-1][1]] * (len(texts) - 1 in self.margins))


class Chat:
    """`special` are the tokenizer's added tokens. `start` and `ends` begin and end a text."""

    def __init__(
        self, template: Template, special: Collection[str], start: str, ends: Collection[str]
    ) -> None:
        self._source, self._start, self._habits = template.source, start, Habits(template)
        self._render = self._habits.render
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self.frame = Frame(functools.partial(self._render, {}), special, ends)

    def described(self) -> dict[str, Any]:
        frame = self.frame
        return {
            **{"template": self._source, "in_parts": self._habits.wants_parts},
            **{
                "header": frame.header,
                "end_marker": frame.end_marker,
                "end_token": frame.end_token,
            },
            "other_tokens": frame.others,
        }

    def prompt(self, conversation: Conversation) -> str:
        messages = self._habits.with_reasoning(conversation.messages)
        return self._render(conversation.arguments, messages, prompt=True)

    def rendered(self, conversation: Conversation) -> Rendered:
        messages, arguments = conversation.messages, conversation.arguments
        if arguments or not all(map(_is_plain, messages)) or self._repeats_a_token(messages):
            return self._searched(conversation)[0]
        texts = [each["content"] for each in messages]
        key = *(each["role"] for each in messages), *conversation.learns
        layout = self._layouts.get(key)
        if layout and (result := layout.applied(texts, self._render({}, messages))):
            return result
        result, places = self._searched(conversation)
        if len(self._layouts) < _MOST_LAYOUTS and list(places) == list(range(2 * len(texts))):
            edges = [0, *places.values(), len(result.text)]
            turns = [turn for turn, learns in enumerate(conversation.learns) if learns]
            self._layouts[key] = _Layout(
                [result.text[a:b] for a, b in zip(edges[::2], edges[1::2], strict=True)],
                {
                    turn: (places[2 * turn] - start, end - places[2 * turn + 1])
                    for turn, (start, end) in zip(turns, result.spans, strict=True)
                },
            )
        return result

    def _searched(self, given: Conversation) -> tuple[Rendered, dict[int, int]]:
        messages = self._habits.with_reasoning(given.messages)
        if repeats := self._repeats_a_token(messages):
            messages = list(map(self._without_tokens, messages))
        render = functools.partial(self._render, given.arguments)
        text = render(messages)
        answers = Answers(render, self.frame, messages, given.learns, text)
        result = answers.rendered()
        result.notes += self._unread(replace(given, messages=messages), text)
        if repeats:
            result.notes.append("with a start or end token taken out, which the template adds")
        return result, answers.places

    def _repeats_a_token(self, messages: list[Message]) -> bool:
        return any(self._without_tokens(each) is not each for each in messages)

    def _without_tokens(self, message: Message) -> Message:
        if not isinstance(text := message["content"], str):
            return message
        bare = text.removeprefix(self._start) if message["role"] != "tool" else text
        if message["role"] == "assistant" and (end := self.frame.end_token) and end in bare:
            bare = bare.rstrip().removesuffix(end) if bare.rstrip().endswith(end) else bare
        return message if bare == text else message | {"content": bare}

    def _unread(self, conversation: Conversation, text: str) -> Iterator[str]:
        """The fields without which the text is the same."""
        messages, arguments = conversation.messages, conversation.arguments
        trials = {
            key: ([_without(each, key) for each in messages], arguments)
            for key in {key for each in messages for key in each} - _FOLLOWED
            if not is_bookkeeping(key)
        }
        trials |= {key: (messages, _without(arguments, key)) for key in arguments}
        for key, (turns, others) in trials.items():
            with contextlib.suppress(BadRowError):
                # An argument may be read, and only happen to be the default.
                is_default = key in arguments and key not in ("tools", "documents")
                if is_default and key in self._source:
                    continue
                if self._render(others, turns) == text:
                    yield f'with "{key}", which the chat template leaves out'


def _is_plain(message: Message) -> bool:
    text = message["content"]
    return len(message) == 2 and isinstance(text, str) and bool(_PLAIN.fullmatch(text))


def _without(fields: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != unwanted}
