"""Random chats on the templates that the `trl` package ships, against Transformers."""

import copy
import datetime
import importlib.util
import itertools
import random
import re
from pathlib import Path

import jinja2
import pytest
from tiny_models import make_tokenizer

from onnxtrain.data.examples import Mapped, draft_of
from onnxtrain.data.records import BadRowError
from onnxtrain.data.tokenizer import Tokenizer

TRL = Path(importlib.util.find_spec("trl").origin).parent
TEMPLATES = {path.stem: path for path in sorted(TRL.rglob("*.jinja"))}
PLACE = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Sees", "parameters": PLACE}}
]
WORD = re.compile(r"(?:told|said|thought)\d+")


def random_chat(draw):
    """Each text is one numbered word: `told` to the model, or `said` or `thought` by it."""
    numbers = itertools.count(100)

    def word(kind):
        return f"{kind}{next(numbers)}"

    def assistant(**fields):
        thought = {"reasoning_content": word("thought")} if thinks else {}
        return {"role": "assistant", **thought, **fields}

    thinks, uses_tools = draw.random() < 0.4, draw.random() < 0.5
    messages = [{"role": "system", "content": word("told")}] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": word("told")})
        for _ in range(draw.randint(0, 2) * uses_tools):
            call = {"name": "look", "arguments": {"at": word("said")}}
            known = f"call{next(numbers):05}"
            calls = [{"id": known, "type": "function", "function": call}]
            messages.append(assistant(content="", tool_calls=calls))
            messages.append({"role": "tool", "tool_call_id": known, "content": word("told")})
        messages.append(assistant(content=word("said")))
    return {"messages": messages} | ({"tools": TOOLS} if uses_tools else {})


def test_there_are_templates():
    assert len(TEMPLATES) > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_gives_transformers_text_with_only_the_assistant_supervised(name, tmp_path):
    theirs = make_tokenizer(TEMPLATES[name].read_text("utf-8"))
    theirs.save_pretrained(tmp_path)
    ours, draw, accepted = Tokenizer(tmp_path, datetime.date.today()), random.Random(name), 0
    for row in (random_chat(draw) for _ in range(25)):
        words = set(WORD.findall(str(row)))
        try:
            expected = theirs.apply_chat_template(
                row["messages"], tools=row.get("tools"), tokenize=False
            )
        except (jinja2.TemplateError, TypeError):
            expected = None
        try:
            rendered = draft_of(copy.deepcopy(row), ours, Mapped()).rendered
        except BadRowError as error:
            is_lossy = expected is not None and words - set(WORD.findall(expected))
            assert expected is None or (is_lossy and "leaves out" in str(error)), row
            continue
        accepted += 1
        shown = set(WORD.findall(rendered.text))
        # Where Transformers would lose a text, ours may hold more.
        if expected is not None and shown == set(WORD.findall(expected)):
            assert rendered.text == expected, row
        supervised = " ".join(rendered.text[start:end] for start, end in rendered.spans)
        assert set(WORD.findall(supervised)) == {w for w in shown if not w.startswith("told")}, row
        assert shown == words or any("leaves out" in note for note in rendered.notes), row
    assert accepted
