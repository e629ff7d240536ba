"""Where the assistant's words stand in a rendered conversation.

Marks show where its texts are. An answer begins where the generation prompt would end, and a call
ends where the conversation would. Both are read from a short window of the real turns, so the cost
is linear, and templates that check the order of turns are content.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from onnxtrain.data.marks import TAG, THINK, THOUGHT, Marked, unmarked
from onnxtrain.data.records import BadRowError
from onnxtrain.data.templates import Message

Span = tuple[int, int]

_UNFINISHED = re.compile(r"(?:<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")
_LOSSES = {
    "reasoning": "with reasoning that the chat template leaves out",
    "text": "with a part of a turn's text that the chat template leaves out",
}


class Render(Protocol):
    def __call__(self, messages: list[Message], *, prompt: bool = False) -> str: ...


@dataclass
class Rendered:
    text: str
    spans: list[Span]
    """The supervised characters."""
    notes: list[str] = field(default_factory=list)
    """What was lost or mended. Each follows "3 rows" in a notice."""
    stops: list[int] = field(default_factory=list)
    """Where the model is taught to hand over: after its calls, and after its last answer."""


class Frame:
    """What a template puts around a plain answer. `ends` are the model's own end tokens."""

    def __init__(self, render: Render, special: Collection[str], ends: Collection[str]) -> None:
        others = sorted((t for t in special if not re.fullmatch(TAG, t)), key=len, reverse=True)
        self.others, self.token = others, re.compile("|".join([*map(re.escape, others), TAG]))
        turns = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
        marked = Marked(turns).messages
        asked = render(marked[:1], prompt=True)
        self.header = asked[len(shared_start(asked, render(marked[:1]))) :]
        last = between = _after(render(marked[:2]), 3)
        with contextlib.suppress(BadRowError):  # A template may take only one question.
            between = _after(render(marked), 3)
        always = shared_start(last, between)
        own = [found for found in self.token.finditer(always) if found[0] in ends]
        first = own[0] if own else self.token.search(last)
        self.end_marker = last[: first.end()].lstrip() if first else last
        self.end_token = first[0] if first else None


class Answers:
    """`learns` says of each message whether it is supervised."""

    def __init__(
        self, render: Render, frame: Frame, messages: list[Message], learns: list[bool], text: str
    ) -> None:
        self._render, self._frame, self._messages, self._learns = render, frame, messages, learns
        self._text, self._marked = text, Marked(messages)
        again, self.places = unmarked(render(self._marked.messages))
        if again != text:
            raise BadRowError(
                "the model's chat template changes its texts in a way that hides where the answers "
                "are. Fix the row"
            )

    def rendered(self) -> Rendered:
        result = Rendered(self._text, [], list(self._losses()))
        windows, begun, last = list(self._windows()), set(), len(self._messages) - 1
        for turn, numbers, room in self._runs():
            if not self._learns[turn]:
                continue
            start, end = self.places[numbers[0]], self.places[numbers[-1]]
            head = self._text[:start] if turn == last else ""
            if turn not in begun:
                base, lead = self._lead(windows[turn])
                start = self._start(base, lead, (room[0], start))
                begun.add(turn)
            mark = self._marked.marks[numbers[-1]]
            if self._text.startswith(mark.rest, end):
                end += len(mark.rest)
            if mark.kind == "call":
                closing = self._call_closing(windows[turn], numbers[-1], self._text[end : room[1]])
            else:
                closing = self._closing(self._text[end : room[1]])
            if head and lead is not None and self._cuts_reasoning(turn, lead):
                start, end = self._restore(result, head[:base] + lead, end)
            result.spans.append((start, end + len(closing)))
            if mark.kind == "call" or turn == last:
                result.stops.append(end + len(closing))
        return result

    def _losses(self) -> Iterator[str]:
        """Many templates pass over a role, a call or reasoning that they do not know."""
        marks = self._marked.marks
        shown = {marks[number].turn for number in self.places}
        for mark in (mark for number, mark in enumerate(marks) if number not in self.places):
            if mark.kind == "call" or mark.turn not in shown:
                role = self._messages[mark.turn]["role"]
                what = f"a{'n' * (role == 'assistant')} {role} turn"
                if "tool_calls" in self._messages[mark.turn]:
                    what = "tool calls"
                raise BadRowError(f"the model's chat template leaves out {what}. Fix the row")
            yield _LOSSES[mark.kind]
        if any(learns and turn not in shown for turn, learns in enumerate(self._learns)):
            raise BadRowError("an assistant turn has no text to learn from. Fill it in")

    def _runs(self) -> Iterator[tuple[int, list[int], Span]]:
        """Each stretch of one turn's marks, and the room between its neighbours."""

        def owner(number: int) -> tuple[int, bool]:
            mark = self._marked.marks[number]
            # Results that a turn itself holds stand between its calls and its text.
            return mark.turn, "tool_responses" in self._messages[mark.turn] and mark.kind == "text"

        runs = [(key[0], list(numbers)) for key, numbers in itertools.groupby(self.places, owner)]
        starts = [self.places[numbers[0]] for _, numbers in runs[1:]] + [len(self._text)]
        before = 0
        for (turn, numbers), following in zip(runs, starts, strict=False):
            yield turn, numbers, (before, following)
            before = self.places[numbers[-1]]

    def _windows(self) -> Iterator[list[Message]]:
        """For each turn: the instructions, the last question, and all since the last answer."""
        opening = len(list(itertools.takewhile(_instructs, self._messages)))
        question, since, messages = opening, opening, self._marked.messages
        for turn, message in enumerate(messages):
            is_answer = message["role"] == "assistant"
            asked = messages[question : question + 1] if question < since else []
            yield [*messages[:opening], *asked, *messages[since : turn + 1]] if is_answer else []
            if is_answer:
                since = turn
            elif message["role"] == "user" and message["content"].strip():
                question = since = turn

    def _lead(self, window: list[Message]) -> tuple[int, str | None]:
        """A place before the answer, and what follows it when the model is asked for the answer."""
        try:
            text, places = unmarked(self._render(window[:-1], prompt=True))
        except BadRowError:  # Nothing that it takes for a question comes first.
            return 0, None
        for number in reversed(places):
            if number in self.places:
                return self.places[number], text[places[number] :]
        return 0, text

    def _start(self, base: int, lead: str | None, room: Span) -> int:
        starts = [room[0]]
        if lead is not None:
            starts.append(base + len(shared_start(lead, self._text[base : base + len(lead) + 1])))
        if (header := self._frame.header) and (found := self._text.rfind(header, *room)) >= 0:
            starts.append(found + len(header))
        return min(max(starts), room[1]) if len(starts) > 1 else room[1]

    def _closing(self, after: str) -> str:
        frame, gap = self._frame, len(after) - len(after.lstrip())
        if frame.end_marker and (found := after.find(frame.end_marker)) in range(gap + 1):
            return after[: found + len(frame.end_marker)]
        return after[: token.end()] if (token := frame.token.match(after, gap)) else ""

    def _call_closing(self, window: list[Message], number: int, after: str) -> str:
        last = {key: value for key, value in window[-1].items() if key != "tool_responses"}
        closing = shared_start(_after(self._render([*window[:-1], last]), number), after).rstrip()
        if (token := self._frame.end_token) and token in closing:
            return closing[: closing.index(token) + len(token)]
        rest = after[len(closing) :]
        is_closed = rest.lstrip().startswith(self._frame.end_marker)
        return closing + self._closing(rest) if is_closed else closing

    def _cuts_reasoning(self, turn: int, lead: str) -> bool:
        """Whether the prompt asks for reasoning that the template then cuts from the answer."""
        message, marks = self._messages[turn], enumerate(self._marked.marks)
        if THOUGHT not in message["content"] or THOUGHT in lead or "tool_calls" in message:
            return False
        return any(
            m.turn == turn and m.kind == "reasoning" and n not in self.places for n, m in marks
        )

    def _restore(self, result: Rendered, prompt: str, end: int) -> Span:
        answer = self._messages[-1]["content"].strip()
        if prompt.rstrip().endswith(THINK):
            answer = answer.removeprefix(THINK).lstrip()
        result.text = prompt + answer + self._text[end:]
        marks = enumerate(self._marked.marks)
        earlier = {
            m.kind for n, m in marks if n not in self.places and m.turn < len(self._learns) - 1
        }
        result.notes = [_LOSSES[kind] for kind in earlier]
        result.notes.append(
            "with the last answer's reasoning put back, which the chat template cuts"
        )
        return len(prompt), len(prompt + answer)


def shared_start(first: str, second: str) -> str:
    """Their common beginning, but not into the middle of a word or a tag."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071
    if shared in (first, second):
        return shared
    unfinished = _UNFINISHED.search(shared, max(0, len(shared) - 48))
    return shared[: unfinished.start()] if unfinished else shared


def _after(rendered: str, number: int) -> str:
    """What follows a mark, up to the end."""
    text, places = unmarked(rendered)
    return text[places.get(number, len(text)) :]


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")
