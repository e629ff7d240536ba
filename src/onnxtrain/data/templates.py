"""Rendering a chat template as Transformers does, in Jinja's sandbox and within a time limit."""

import datetime
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxtrain.data.records import LONGEST_ROW, BadRowError
from onnxtrain.errors import OnnxTrainError

Message = dict[str, Any]

SECONDS = 10
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_FAULTS = (
    *(jinja2.TemplateError, TypeError, ValueError, AttributeError),
    *(LookupError, ArithmeticError, RecursionError),
)


class Template:
    """`origin` is its file, for messages. `variables` are the tokenizer's named tokens."""

    def __init__(
        self, source: str, origin: object, variables: Mapping[str, str], today: datetime.date
    ) -> None:
        self.source, self._sandbox = source, _Sandbox(origin)
        self._sandbox.globals.update(
            variables, raise_exception=_refuse, strftime_now=today.strftime
        )
        # The generation tags only mark answers, which are found without them.
        tree = self._sandbox.parse(
            _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source)
        )
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "in_time", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self._sandbox)
        self._compiled = self._sandbox.from_string(tree)
        self._globals = dict(self._compiled.globals) | {"tools": None, "documents": None}

    def render(
        self, messages: Sequence[Message], arguments: Mapping[str, Any], *, prompt: bool = False
    ) -> str:
        """`arguments` are `tools`, `documents`, and whatever else the template reads."""
        self._sandbox.deadline = time.monotonic() + SECONDS
        given = {**self._globals, **arguments, "messages": messages}
        given["add_generation_prompt"] = prompt
        try:
            # Not `render`, which merges the globals anew and takes as long as a short template.
            return "".join(self._compiled.root_render_func(self._compiled.new_context(given, True)))
        except _FAULTS as error:
            raise BadRowError(
                f"the model's chat template refuses it ({error}). Fix the row"
            ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Looks at the clock in each loop and call, which is where a template can spend time."""

    intercepted_binops = frozenset(["*", "**"])
    deadline = 0.0

    def __init__(self, origin: object) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._origin = origin
        self.filters["tojson"] = _to_json
        self.filters["in_time"] = jinja2.pass_context(lambda _, items: self._in_time(items))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._require(time.monotonic() < self.deadline)
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, str | list | tuple) else abs(x) for x in (left, right)]
        if operator == "**":
            self._require(sizes[1] <= 1000 and sizes[0] <= LONGEST_ROW)
        elif not isinstance(left, int | float) or not isinstance(right, int | float):
            self._require(sizes[0] * sizes[1] <= LONGEST_ROW)
        return super().call_binop(context, operator, left, right)

    def _in_time(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._require(time.monotonic() < self.deadline)
            yield item

    def _require(self, is_within_limits: bool) -> None:
        if not is_within_limits:  # Not a bad row: skipping it, each other row would take as long.
            raise OnnxTrainError(
                f"{self._origin}: the chat template takes over {SECONDS} seconds, or too much "
                "memory, for one conversation. Copy it again from the original model."
            )


def _to_json(value: Any, ensure_ascii: bool = False, *arguments: Any, **options: Any) -> str:
    options |= zip(("indent", "separators", "sort_keys"), arguments, strict=False)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
