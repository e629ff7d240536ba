"""A causal language model's interface: what its inputs mean, and what it ships with."""

import copy
import datetime
import functools
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import write_json
from onnxtrain.graph import storage
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.models.folder import (
    GENAI_CONFIG,
    GENERATION_CONFIG,
    ModelFolder,
    fingerprint,
    stop_ids_in,
)
from onnxtrain.ops.quantized import is_quantized
from onnxtrain.passes import merged_decoder
from onnxtrain.passes.merged_decoder import USE_CACHE

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
_PAST, _PRESENT = "past_key_values.", "present."
_PAST_PREFIX = re.compile("^past(_key_values)?")
_GPT2_SPELLINGS = {
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
}


class Decoder:
    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self._model = storage.load(folder.graph)
        self.files = [folder.graph, *self._model.meta["weight_files"]]
        graph = self._model.graph
        self.inputs = {name_of(v): v for v in graph.inputs if not v.is_initializer()}
        self.caches = {n: _PAST_PREFIX.sub("present", n) for n in self.inputs if n[:4] == "past"}
        """The output that follows each cache, or each state of a fixed size."""
        self._check_interface([name_of(value) for value in graph.outputs])
        merged_decoder.lift(graph)
        self.is_quantized = is_quantized(graph)
        self.takes_one_row = (self.inputs[IDS].shape or (None,))[0] == 1
        """Whether the export fixed the batch size."""
        positions = self.inputs[POSITIONS].shape if POSITIONS in self.inputs else None
        self.sees_images = len(positions or ()) == 3
        """Then its positions have time, height and width, which are equal for text."""
        self._genai = folder.config(GENAI_CONFIG)
        original = folder.config("config.json")
        self._original = {_GPT2_SPELLINGS.get(key, key): each for key, each in original.items()}
        shipped = self._genai.get("model", {})
        self.family: str = shipped.get("type") or self._original.get("model_type", "")
        self.context_length: int | None = shipped.get("context_length") or self._original.get(
            "max_position_embeddings"
        )
        self.longest = self.context_length or math.inf
        self._stop_ids = folder.stop_ids
        self._taught: list[int] = []
        self.switch_lengths = _switch_lengths(graph)
        """Rows longer than one of these use other rotary tables."""
        has_window = any(empty_cache_length(self.inputs[name]) for name in self.caches)
        self.extends_caches = bool(self._genai) and not (has_window or self.switch_lengths)
        """Whether several tokens may follow a cache. Other exports mask only a first call."""

    def model(self) -> ir.Model:
        """A private copy of the graph."""
        model = self._model.clone()
        model.meta["origin"] = self.folder.graph
        return model

    def tokenizer(self, today: datetime.date) -> Tokenizer:
        return Tokenizer(self.folder.tokenizer, today, self._stop_ids, self.folder.chat_template)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def feeds(self, ids: Array, lengths: Array, cached: int = 0) -> dict[str, Array]:
        """The inputs other than caches, for right-padded rows of these total lengths."""
        places = np.arange(cached + ids.shape[1])
        feeds = {
            IDS: ids,
            MASK: places < lengths[:, None],
            POSITIONS: np.broadcast_to(places[cached:], (3,) * self.sees_images + ids.shape),
            USE_CACHE: np.array([cached > 0]),
        }
        return {
            name: np.ascontiguousarray(array, _dtype(self.inputs[name]))
            for name, array in feeds.items()
            if name in self.inputs
        }

    def empty_caches(self, rows: int, names: Collection[str]) -> dict[str, Array]:
        caches = {}
        for name in names:
            value = self.inputs[name]
            if (shape := state_shape(value)) is None:
                heads, width = self._cache_size(value)
                shape = heads, empty_cache_length(value), width
            caches[name] = np.zeros((rows, *shape), _dtype(value))
        return caches

    def stop_at(self, ids: Iterable[int]) -> None:
        """Make what `write` writes stop at these tokens too."""
        self._taught = sorted(ids)

    def write(self, model: ir.Model, target: Path, vocabulary: int) -> None:
        """Write a genai folder that holds `model` in this one's place."""
        self.folder.copy_companions(target)
        config = copy.deepcopy(self._genai) or self._describe(vocabulary)
        decoder = config.get("model", {}).get("decoder", {})
        name = decoder["filename"] = Path(decoder.get("filename", "model.onnx")).name
        self.write_stops(target, target, config)
        storage.save(self.shipped(model), target / name, external=True)

    def write_stops(self, root: Path, beside: Path, genai: dict[str, Any] | None = None) -> None:
        """Write the configurations that lack a stop token. genai's lies `beside` the graph."""
        genai = genai or copy.deepcopy(self._genai)
        self._add_stops(genai.get("model", {}))
        if genai != self._genai:
            write_json(beside / GENAI_CONFIG, genai)
        generation = {"eos_token_id": self._stop_ids} | self.folder.config(GENERATION_CONFIG)
        if self._add_stops(generation):
            write_json(root / GENERATION_CONFIG, generation)

    def shipped(self, model: ir.Model) -> ir.Model:
        """A copy of a model that was made from `self.model()`, in the form that runtimes load."""
        return merged_decoder.restored(model.clone())

    def _add_stops(self, config: dict[str, Any]) -> bool:
        """Returns whether any was missing."""
        known = stop_ids_in(config)
        if missing := [each for each in self._taught if each not in known]:
            config["eos_token_id"] = known + missing
        return bool(missing)

    def _check_interface(self, outputs: list[str]) -> None:
        path = self.folder.graph
        if IDS not in self.inputs or LOGITS not in outputs:
            raise OnnxTrainError(
                f"{path} is not a whole language model, from {IDS} to {LOGITS}: it takes "
                f"{listing(self.inputs, 3)} and gives {listing(outputs, 3)}. If it was built "
                "with exclude_embeds or exclude_lm_head, build it again without."
            )
        if others := set(self.inputs) - {IDS, MASK, POSITIONS, USE_CACHE, *self.caches}:
            raise OnnxTrainError(
                f"{path} has inputs that a plain decoder does not: {listing(sorted(others))}. "
                "Train it from Python, with onnxtrain.Module."
            )
        rows, length = (*(self.inputs[IDS].shape or ()), None, None)[:2]
        if (isinstance(length, int) and length > 0) or (isinstance(rows, int) and rows > 1):
            raise OnnxTrainError(
                f"{path} takes {IDS} only in the shape {self.inputs[IDS].shape}, and rows differ "
                "in length. Export it again with dynamic axes, or use the merged decoder if "
                "this is Optimum's decoder_with_past."
            )
        for past, present in self.caches.items():
            shape = self.inputs[past].shape
            is_known = shape is None or len(shape) == 4 or state_shape(self.inputs[past])
            if present not in outputs or not is_known:
                raise OnnxTrainError(
                    f"{path}: the cache {past} must be [rows, heads, length, width] or of a fixed "
                    f"size, and come back as the output {present}. Export the model that way, or "
                    "with no cache."
                )

    def _cache_size(self, value: ir.Value) -> tuple[int, int]:
        _, heads, _, width = value.shape or (None,) * 4
        shipped = self._genai.get("model", {}).get("decoder", {})
        heads = heads if isinstance(heads, int) else shipped.get("num_key_value_heads")
        width = width if isinstance(width, int) else shipped.get("head_size")
        width = width or self._original.get("head_dim")
        if not width and {"hidden_size", "num_attention_heads"} <= self._original.keys():
            width = self._original["hidden_size"] // self._original["num_attention_heads"]
        if not heads or not width:
            raise OnnxTrainError(
                f"{self.folder.graph} does not give the size of its cache {value.name}. "
                f"Put the model's {GENAI_CONFIG} beside it."
            )
        return heads, width

    def _describe(self, vocabulary: int) -> dict[str, Any]:
        """A genai configuration for a bare graph, or nothing if genai could not run it."""
        if not (self.caches and self._stop_ids and self.context_length and self._original):
            return {}
        if USE_CACHE in self.inputs or any(state_shape(self.inputs[n]) for n in self.caches):
            return {}
        heads, width = self._cache_size(self.inputs[next(iter(self.caches))])
        decoder = {
            "filename": "model.onnx",
            "head_size": width,
            "hidden_size": self._original.get("hidden_size", heads * width),
            "num_attention_heads": self._original.get("num_attention_heads", heads),
            "num_key_value_heads": heads,
            "num_hidden_layers": len(self.caches) // 2,
            "inputs": {name: name for name in (IDS, MASK, POSITIONS) if name in self.inputs}
            | {"past_key_names": f"{_PAST}%d.key", "past_value_names": f"{_PAST}%d.value"},
            "outputs": {
                LOGITS: LOGITS,
                "present_key_names": f"{_PRESENT}%d.key",
                "present_value_names": f"{_PRESENT}%d.value",
            },
        }
        model = {
            "type": "decoder",
            "vocab_size": vocabulary,
            "context_length": self.context_length,
            "eos_token_id": self._stop_ids,
            "pad_token_id": self._stop_ids[0],
            "decoder": decoder,
        }
        search = {"max_length": self.context_length, "past_present_share_buffer": False}
        return {"model": model, "search": search}


def state_shape(past: ir.Value) -> tuple[int, ...] | None:
    """For one row, if this is a state of a fixed size, and no cache that grows."""
    sizes = tuple(size for size in (past.shape or ())[1:] if isinstance(size, int) and size > 0)
    return sizes if sizes and len(sizes) == len(past.shape or ()) - 1 else None


def empty_cache_length(cache: ir.Value) -> int:
    """A window-sized cache must have its full size from the start."""
    windows = [
        node.attributes["local_window_size"].as_int()
        for node in cache.consumers()
        if node.attributes.get_int("sliding_window_cache")
    ]
    return max(windows, default=0)


def _dtype(value: ir.Value) -> np.dtype[Any]:
    return np.dtype((value.dtype or ir.DataType.FLOAT).numpy())


def _switch_lengths(graph: ir.Graph) -> list[int]:
    lengths = []
    for node in graph:
        test = node.inputs[0].producer() if node.op_type == "If" and node.inputs[0] else None
        if test is not None and test.op_type == "Greater" and test.inputs[1] is not None:
            limit = ir.convenience.get_const_tensor(test.inputs[1])
            lengths += [] if limit is None else [int(limit.numpy().item())]
    return sorted(lengths)
