"""A model folder's own tokenizer and chat templates."""

import bisect
import datetime
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

from onnxtrain.data.answers import Rendered
from onnxtrain.data.chat import Chat, Conversation
from onnxtrain.data.configs import read_config
from onnxtrain.data.encodings import text_in_file
from onnxtrain.data.records import LONGEST_ROW, TOO_LONG, BadRowError
from onnxtrain.data.templates import Template
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array

NAMED_TEMPLATES = "additional_chat_templates"
Text = str | tuple[str, str] | list[str]
"""One text, a pair, or a sentence's words."""
_START, _END = operator.itemgetter(0), operator.itemgetter(1)


@dataclass(frozen=True)
class Row:
    ids: Array
    supervised: Array
    """Which tokens the model learns to predict. The first never is."""


@dataclass(frozen=True)
class Draft:
    """A row that is yet to be encoded."""

    rendered: Rendered
    is_chat: bool = False
    """A template writes the start and end tokens itself. Other texts are given them."""

    @property
    def text(self) -> str:
        return self.rendered.text


class Tokenizer:
    """`today` is the date that templates see. `stop_ids` are the model's own end tokens.

    The file `given` stands in for the folder's templates.
    """

    def __init__(
        self,
        folder: Path,
        today: datetime.date,
        stop_ids: Sequence[int] = (),
        given: Path | None = None,
    ) -> None:
        self.backend = backend = load_backend(folder)
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            config |= read_config(folder / name) if (folder / name).exists() else {}
        self._named = named = {
            key: str(token.get("content", "")) if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, dict | str)
        }
        own_end = backend.token_to_id(named.get("eos_token", ""))
        self.stop_ids = [*([] if own_end is None else [own_end]), *stop_ids]
        added = backend.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}
        ids = {token.content: number for number, token in added.items() if token.content.strip()}
        ends = [token for token, number in ids.items() if number in self.stop_ids]
        self._chats = {}
        found = {"default": (given_template(given), given)} if given else _templates(folder, config)
        for name, (source, path) in found.items():
            try:
                template = Template(source, path, named, today)
                self._chats[name] = Chat(template, ids, named.get("bos_token", ""), ends)
            except (jinja2.TemplateError, BadRowError, RecursionError) as error:
                raise OnnxTrainError(
                    f"{path}: the chat template does not work ({error.__cause__ or error}). "
                    + ("Fix it." if given else "Copy it again from the original model.")
                ) from error
        tokens = (chat.frame.end_token for chat in self._chats.values())
        self.stop_ids += [ids[token] for token in tokens if token in ids]
        probe = encode(backend, ["a"], special=True)[0]
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._opening = probe.ids[: own[0]] if own else []
        self._closing = (probe.ids[own[-1] + 1 :] if own else []) or self.stop_ids[:1]

    @property
    def has_template(self) -> bool:
        return bool(self._chats)

    def conversation(self, conversation: Conversation) -> Draft:
        return Draft(self._chat_for(conversation).rendered(conversation), is_chat=True)

    def completion(self, prompt: str, completion: str) -> Draft:
        """The two joined as they are, for a model with no template."""
        return Draft(Rendered(text := prompt + completion, [(len(prompt), len(text))]))

    def text(self, text: str) -> Draft:
        return self.completion("", text)

    def row(self, draft: Draft, encoding: tokenizers.Encoding) -> tuple[Row, list[int]]:
        """From the draft's text, encoded bare. Also returns the tokens taught to end an answer."""
        ids, offsets, stops = encoding.ids, encoding.offsets, []
        supervised = np.zeros(len(ids), bool)
        for start, end in draft.rendered.spans:
            first = bisect.bisect_right(offsets, start, key=_END) if start else 0
            last = bisect.bisect_left(offsets, end, key=_START)
            supervised[first : len(ids) if end == len(draft.text) else last] = True
            if end in draft.rendered.stops and ids[last - 1] in self._special:
                stops.append(ids[last - 1])
        if not draft.is_chat:
            before = self._missing_opening(ids)
            after = [] if ids[-len(self._closing) :] == self._closing else self._closing
            ids = [*before, *ids, *after]
            supervised = np.pad(supervised, (len(before), len(after)), constant_values=(0, 1))
        supervised[:1] = False
        return Row(np.array(ids, np.int64), supervised), stops

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens after which the model answers."""
        if self._chats:
            text = self._chat_for(conversation).prompt(conversation)
        else:
            text = "".join(turn["content"] for turn in conversation.messages)
        ids = encode(self.backend, [encodable(text)], special=False)[0].ids
        return list(ids) if self._chats else [*self._missing_opening(ids), *ids]

    def described(self) -> dict[str, Any]:
        """What another language needs, to read plain rows as this does."""
        chat = self._chats.get("default")
        if self._chats and not chat:
            self._chat_for(Conversation([], []))
        ends = {"opening": self._opening, "closing": self._closing, "stop_ids": self.stop_ids}
        return ends | {"chat": chat and chat.described() | {"variables": self._named}}

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def _missing_opening(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self._opening)] == self._opening else list(self._opening)

    def _chat_for(self, conversation: Conversation) -> Chat:
        """As Transformers chooses, and for documents as its manual advises."""
        if not self._chats:
            raise BadRowError(
                "it is a conversation, but the model has no chat template. "
                'Pass --chat-template, or use "prompt" and "completion"'
            )
        for argument, name in (("tools", "tool_use"), ("documents", "rag")):
            if argument in conversation.arguments and name in self._chats:
                return self._chats[name]
        if "default" not in self._chats:
            raise OnnxTrainError(
                f"The model has the chat templates {listing(self._chats)}, and no default one. "
                "Pass the one to use as --chat-template, or save it as chat_template.jinja."
            )
        return self._chats["default"]


def shared_tokens(first: Array, second: Array) -> int:
    """How many at the start of two rows are computed once for both."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    # A row's last token is never computed, so it cannot stand in for another row's.
    return int(differs[0]) if differs.size else length - 1


def load_backend(folder: Path) -> tokenizers.Tokenizer:
    """The folder's tokenizer, without any padding or truncation that it was saved with."""
    backend = _as_saved(folder)
    backend.no_padding()
    backend.no_truncation()
    return backend


def saved_side(folder: Path) -> str:
    """The side on which the folder's tokenizer cuts a long text."""
    return str((_as_saved(folder).truncation or {}).get("direction", "right"))


def _as_saved(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise OnnxTrainError(
            f"{path} cannot be read ({error}). Copy it again from the original model."
        ) from error


def encodable(text: str) -> str:
    if len(text) > LONGEST_ROW:
        raise BadRowError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError("it holds half of a surrogate pair, such as \\ud83d. Remove it") from None
    return text


def encode(
    backend: tokenizers.Tokenizer, texts: Sequence[Text], *, special: bool
) -> list[tokenizers.Encoding]:
    in_words = any(isinstance(text, list) for text in texts[:1])
    try:
        return list(backend.encode_batch(list(texts), in_words, add_special_tokens=special))
    except Exception as error:  # The library raises nothing narrower.
        raise OnnxTrainError(
            f"The model's tokenizer.json cannot encode a text ({error}). "
            "Copy it again from the original model."
        ) from error


def given_template(path: Path) -> str:
    if "messages" not in (source := text_in_file(path)):
        raise OnnxTrainError(
            f"{path} is not a chat template: it never reads `messages`. Give a Jinja file."
        )
    if path.suffix == ".json":
        raise OnnxTrainError(f"{path} is JSON. Save the template in it as a .jinja file.")
    return source


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, tuple[str, Path]]:
    """Each one's source and file, by name. As in Transformers, files win over the configuration."""
    files = {path.stem: path for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: (p.read_text("utf-8-sig", "replace"), p) for name, p in files.items()}
    path = folder / "tokenizer_config.json"
    if not config.get("chat_template") and (folder / "chat_template.json").exists():
        config = read_config(path := folder / "chat_template.json")
    found = config.get("chat_template") or []
    if isinstance(found, str):
        return {"default": (found, path)}
    return {each["name"]: (each["template"], path) for each in found}
