"""The keys that are read from a model's JSON files, with their types."""

from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from onnxtrain.files import read_json

_Size = Annotated[int, Meta(gt=0)] | None
_Ids = int | list[int] | None


class _Decoder(TypedDict, total=False):
    filename: str
    head_size: _Size
    num_key_value_heads: _Size


class _GenaiModel(TypedDict, total=False):
    type: str | None
    context_length: _Size
    eos_token_id: _Ids
    decoder: _Decoder


class _Genai(TypedDict):
    model: NotRequired[_GenaiModel]


class _Transformers(TypedDict, total=False):
    model_type: str
    architectures: list[str] | None
    id2label: dict[Annotated[str, Meta(pattern=r"^-?\d+$")], str | int] | None
    eos_token_id: _Ids
    pad_token_id: int | None
    head_dim: _Size
    hidden_size: int
    n_embd: int
    num_attention_heads: int
    n_head: int
    max_position_embeddings: int | None
    n_positions: int | None
    type_vocab_size: int | None
    problem_type: str | None
    finetuning_task: str | None


class _Generation(TypedDict, total=False):
    eos_token_id: _Ids


class _Template(TypedDict):
    name: str
    template: str


class _Tokenizer(TypedDict, total=False):
    chat_template: str | list[_Template] | None
    model_max_length: float | None
    truncation_side: Literal["left", "right"]


class _Sentences(TypedDict, total=False):
    max_seq_length: _Size


_SHAPES = {
    "sentence_bert_config.json": _Sentences,
    "genai_config.json": _Genai,
    "config.json": _Transformers,
    "generation_config.json": _Generation,
    "tokenizer_config.json": _Tokenizer,
    "chat_template.json": _Tokenizer,
}


def read_config(path: Path) -> dict[str, Any]:
    return read_json(path, _SHAPES.get(path.name))
