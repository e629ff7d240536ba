"""A model folder's own tokenizer and chat template."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

from onnxtrain.data.chat import ChatTemplate, Message, Span
from onnxtrain.data.configs import read_config
from onnxtrain.data.records import LONGEST_ROW, TOO_LONG, BadRowError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array


@dataclass(frozen=True)
class Row:
    ids: Array
    supervised: Array
    """Which tokens the model learns to predict. The first never is."""


class Tokenizer:
    """`today` is the date that templates see. `stop_ids` are the model's own end tokens."""

    def __init__(self, folder: Path, today: datetime.date, stop_ids: Sequence[int] = ()) -> None:
        self._backend = load_backend(folder)
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= read_config(folder / name) if (folder / name).exists() else {}
        named = {
            key: str(token.get("content", "")) if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, dict | str)
        }
        own_end = self._backend.token_to_id(named.get("eos_token", ""))
        self.stop_ids = [*([] if own_end is None else [own_end]), *stop_ids]
        added = {token.content: i for i, token in self._backend.get_added_tokens_decoder().items()}
        self._template = _template(folder, config, named, [t for t in added if t.strip()], today)
        if self._template and self._template.end_marker in added:
            self.stop_ids.append(added[self._template.end_marker])

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def conversation(self, messages: Sequence[Message], tools: Any = None) -> Row:
        if self._template is None:
            raise BadRowError(
                "it is a conversation, but the model has no chat template. "
                'Use "prompt" and "completion", or "text"'
            )
        # The template writes its own start token, so the tokenizer must not add another.
        text, spans = self._template.render_with_answers(messages, tools)
        return _row(self._encode(text, special=False), spans)

    def completion(self, prompt: str, completion: str) -> Row:
        if self._template:
            answer = {"role": "assistant", "content": completion}
            return self.conversation([{"role": "user", "content": prompt}, answer])
        text = prompt + completion
        row = _row(self._encode(text, special=True), [(len(prompt), len(text))])
        if self.stop_ids and row.ids[-1] != self.stop_ids[0]:
            row = Row(np.append(row.ids, self.stop_ids[0]), np.append(row.supervised, True))
        row.supervised[-1] = len(row.ids) > 1
        return row

    def text(self, text: str) -> Row:
        ids = self._encode(text, special=True).ids
        if self.stop_ids and ids[-1:] != self.stop_ids[:1]:
            ids.append(self.stop_ids[0])
        return Row(np.array(ids, np.int64), np.arange(len(ids)) > 0)

    def prompt(self, turns: Sequence[Message]) -> list[int]:
        """The tokens after which the model answers."""
        if self._template is None:
            ids: list[int] = self._encode("".join(t["content"] for t in turns), special=True).ids
            return ids[:-1] if len(ids) > 1 and ids[-1:] == self.stop_ids[:1] else ids
        return list(self._encode(self._template.render(turns, prompt=True), special=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def _encode(self, text: str, *, special: bool) -> tokenizers.Encoding:
        return encode(self._backend, text, special=special)


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    """The folder's tokenizer, without any padding or truncation that it was saved with."""
    path = folder / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise OnnxTrainError(
            f"{path} cannot be read ({error}). Copy it again from the original model."
        ) from error
    backend.no_padding()
    backend.no_truncation()
    return backend


def encode(backend: tokenizers.Tokenizer, text: str, *, special: bool) -> tokenizers.Encoding:
    if len(text) > LONGEST_ROW:
        raise BadRowError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("it holds half of a surrogate pair, such as \\ud83d. Remove it") from None
    return backend.encode(text, add_special_tokens=special)


def _row(encoding: tokenizers.Encoding, spans: Sequence[Span]) -> Row:
    starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    supervised = np.zeros(len(starts), bool)
    for start, end in spans:
        supervised |= (ends > start) & (starts < end)
    supervised[:1] = False
    return Row(np.array(encoding.ids, np.int64), supervised)


def _template(
    folder: Path,
    config: dict[str, Any],
    named: dict[str, str],
    special_tokens: list[str],
    today: datetime.date,
) -> ChatTemplate | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        source = path.read_text(encoding="utf-8", errors="replace")
    else:
        path, source = folder / "tokenizer_config.json", config.get("chat_template", "")
    if isinstance(source, list):
        source = next((each["template"] for each in source if each["name"] == "default"), "")
    try:
        return ChatTemplate(source, named, special_tokens, today) if source else None
    except (jinja2.TemplateError, BadRowError, RecursionError) as error:
        cause = error.__context__ or error
        raise OnnxTrainError(
            f"{path}: the chat template does not work ({cause}). "
            "Copy it again from the original model."
        ) from error
