"""What encoders of texts and of images have in common: a graph, perhaps a head, and its classes."""

import abc
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.files import write_json
from onnxtrain.graph import storage
from onnxtrain.graph.storage import name_of
from onnxtrain.models.folder import ModelFolder, fingerprint
from onnxtrain.ops.quantized import is_quantized
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.runtime.ruler import Extent
from onnxtrain.weights.selection import expose_weights

LOGITS = "logits"


class Backbone(abc.ABC):
    longest: float = math.inf

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        model = storage.load(folder.graph)
        self._unused = [model]
        self.is_quantized = is_quantized(model.graph)
        expose_weights(model)
        self.has_quantized_weights = any(each.is_quantized for each in layer_weights(model.graph))
        """In any form. `is_quantized` is only for the form that trains in int8."""
        self.files = [folder.graph, *model.meta["weight_files"]]
        given = [value for value in model.graph.inputs if not value.is_initializer()]
        self._types = {name_of(v): (v.dtype or ir.DataType.INT64).numpy() for v in given}
        self.shapes = {name_of(value): _sizes(value) for value in [*given, *model.graph.outputs]}
        """Of the inputs and the outputs, with None for a size that is not fixed."""
        self.outputs = list(map(name_of, model.graph.outputs))
        self.config = folder.config("config.json")
        self.family: str = self.config.get("model_type", "")
        names = self.config.get("id2label") or {}
        self.classes = [str(names[key]) for key in sorted(names, key=int)]

    def head_size(self, rank: int) -> int | None:
        """How many logits the model's own head gives: of rank 2 for a row, or 3 for each token."""
        shape = self.shapes.get(LOGITS, ())
        return shape[-1] if len(shape) == rank else None

    def model(self) -> ir.Model:
        """The caller's own. No copy stays here, since it would hold the weights a second time."""
        if self._unused:
            return self._unused.pop()
        expose_weights(model := storage.load(self.folder.graph))
        return model

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def write_config(self, root: Path, changes: Mapping[str, Any]) -> None:
        """`changes` may have the `id2label` of a head, as a list. None takes a key out."""
        config = self.config | dict(changes)
        if classes := changes.get("id2label"):
            config["id2label"] = dict(enumerate(classes))
            config["label2id"] = {label: index for index, label in enumerate(classes)}
            config |= {"num_labels": len(classes)} if "num_labels" in config else {}
        gone = {key for key, value in changes.items() if value is None}
        write_json(root / "config.json", {k: v for k, v in config.items() if k not in gone})

    @abc.abstractmethod
    def micro_batches(
        self, rows: Sequence[Any], most_tokens: int, *, unpadded: bool = False
    ) -> Iterator[tuple[list[Any], Feeds]]:
        """Some of the rows, with their inputs. Filler rows may follow them there."""

    @abc.abstractmethod
    def sample(self, lengths: Sequence[int], *, unpadded: bool) -> Feeds:
        """Inputs in the shapes that rows of these lengths give."""

    @abc.abstractmethod
    def largest(self, most: int, rows: int, longest: int, *, unpadded: bool) -> list[Extent]:
        """Bounds on the micro-batches of that many rows."""


def _sizes(value: ir.Value) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape or ())
