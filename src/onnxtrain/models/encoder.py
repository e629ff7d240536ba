"""A text encoder's interface: what its inputs mean, and what it ships with."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import tokenizers

from onnxtrain.data.tokenizer import load_backend, saved_side
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import write_json
from onnxtrain.graph import storage
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.models.folder import ModelFolder, fingerprint
from onnxtrain.ops.quantized import is_quantized
from onnxtrain.passes.unpadding import map_real_tokens
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.runtime.ruler import Extent
from onnxtrain.weights.selection import expose_weights

IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
_PADDED_FACTOR = 2
"""Attention's padded rows hold at most this many times a micro-batch's tokens."""
_MICRO_BATCH_COST = 160
"""What one more micro-batch costs, in tokens: mostly its own copy of every weight's gradient."""
_SCORES_PER_TOKEN = 1024
"""About how many pairs of positions cost attention as much as one token costs the layers."""


class Encoder:
    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        model = storage.load(folder.graph)
        self._unused = [model]
        self.is_quantized = is_quantized(model.graph)
        expose_weights(model)
        self.has_quantized_weights = any(
            weight.is_quantized for weight in layer_weights(model.graph)
        )
        """In any form. `is_quantized` is only for the form that trains in int8."""
        self.files = [folder.graph, *model.meta["weight_files"]]
        inputs = {name_of(v): v for v in model.graph.inputs if not v.is_initializer()}
        self._inputs = {name: (v.dtype or ir.DataType.INT64).numpy() for name, v in inputs.items()}
        if IDS not in self._inputs or set(self._inputs) - {IDS, MASK, TYPES}:
            raise OnnxTrainError(
                f"{folder.graph} takes {listing(self._inputs)}, and a text encoder takes {IDS}, "
                f"{MASK} and {TYPES}. Train it from Python, with onnxtrain.Module."
            )
        self.config = folder.config("config.json")
        self.family: str = self.config.get("model_type", "")
        names = self.config.get("id2label") or {}
        self._rows, self._length = (
            size if isinstance(size, int) and size > 0 else None
            for size in inputs[IDS].shape or (None, None)
        )
        limits = [
            self._length,
            self.config.get("max_position_embeddings"),
            folder.config("tokenizer_config.json").get("model_max_length"),
        ]
        self.longest: float = min(filter(None, limits), default=math.inf)
        self.classes = [str(names[key]) for key in sorted(names, key=int)]

    def needs_padding(self) -> str | None:
        """Why the inputs alone rule out running on the real tokens only, if they do."""
        if MASK not in self._inputs:
            return f"the model takes no {MASK}"
        return "the model's inputs have fixed sizes" if self._rows or self._length else None

    def model(self) -> ir.Model:
        """The caller's own. No copy stays here, since it would hold the weights a second time."""
        if self._unused:
            return self._unused.pop()
        expose_weights(model := storage.load(self.folder.graph))
        return model

    def tokenizer(self, max_length: int) -> tokenizers.Tokenizer:
        backend = load_backend(self.folder.tokenizer)
        side = self.folder.config("tokenizer_config.json").get("truncation_side")
        backend.enable_truncation(max_length, direction=side or saved_side(self.folder.tokenizer))
        return backend

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def micro_batches(
        self, rows: Sequence[Array], most_tokens: int, *, unpadded: bool = False
    ) -> Iterator[tuple[list[int], dict[str, Array]]]:
        """Inputs for rows of like length, with those rows' places. Filler rows may follow them.

        An `unpadded` model computes padding in attention only, and takes maps of the real tokens.
        """
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        ends = self._cheapest_ends([len(rows[index]) for index in order], most_tokens, unpadded)
        for start, end in itertools.pairwise([0, *ends]):
            places = order[start:end]
            filler = places[:1] * ((self._rows or len(places)) - len(places))
            feeds = self.feeds([rows[index] for index in places + filler])
            yield places, feeds | map_real_tokens(feeds[MASK]) if unpadded else feeds

    def sample(self, lengths: Sequence[int], *, unpadded: bool) -> dict[str, Array]:
        """Inputs in the shapes that rows of these lengths give."""
        feeds = self.feeds([np.zeros(min(n, self._length or n), np.int64) for n in lengths])
        return feeds | map_real_tokens(feeds[MASK]) if unpadded else feeds

    def largest(self, most: int, rows: int, longest: int, *, unpadded: bool) -> list[Extent]:
        """Bounds on the micro-batches of that many rows: one long row, many short, several long."""
        area = min(most * (_PADDED_FACTOR if unpadded else 1), rows * longest)
        count, tokens = min(rows, most), min(most, area)
        return [
            Extent(1, longest, longest),
            Extent(count, area // count, tokens),  # The logits grow with the rows.
            Extent(area / longest, longest, tokens),
        ]

    def write(self, model: ir.Model, classes: Sequence[str], target: Path) -> None:
        self.folder.copy_companions(target)
        storage.save(model, target / "model.onnx")
        config = {key: value for key, value in self.config.items() if key != "architectures"}
        config["problem_type"] = "single_label_classification"
        if "num_labels" in config:
            config["num_labels"] = len(classes)
        config["id2label"] = dict(enumerate(classes))
        config["label2id"] = {label: index for index, label in enumerate(classes)}
        write_json(target / "config.json", config)

    def feeds(self, rows: Sequence[Array]) -> dict[str, Array]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(self._length or lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.config.get("pad_token_id") or 0)
        ids[mask] = np.concatenate(rows)
        feeds = {IDS: ids, MASK: mask, TYPES: np.zeros_like(ids)}
        return {name: feeds[name].astype(dtype) for name, dtype in self._inputs.items()}

    def _cheapest_ends(self, lengths: Sequence[int], most_tokens: int, unpadded: bool) -> list[int]:
        """Where to cut sorted rows, weighing padding against the cost of a micro-batch."""
        before = [0, *itertools.accumulate(lengths)]
        best: list[tuple[float, list[int]]] = [(0, [])]
        for end, longest in enumerate(lengths, 1):
            width = self._length or longest
            most = self._rows or max(1, most_tokens * (_PADDED_FACTOR if unpadded else 1) // width)
            # Without a mask, padding would change a row's result.
            starts = [
                start
                for start in range(max(0, end - most), end)
                if MASK in self._inputs or self._length or lengths[start] == longest
                if not unpadded or before[end] - before[start] <= max(most_tokens, longest)
            ]
            row = width * width / _SCORES_PER_TOKEN if unpadded else width
            cost, start = min((best[s][0] + (end - s) * row + _MICRO_BATCH_COST, s) for s in starts)
            best.append((cost, [*best[start][1], end]))
        return best[-1][1]
