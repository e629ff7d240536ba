"""An image model's interface: the layout and the size of its input."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxtrain.arrays import Feeds
from onnxtrain.data.image_processing import Processing
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array
from onnxtrain.models.backbone import Backbone
from onnxtrain.models.folder import ModelFolder
from onnxtrain.runtime.ruler import Extent

_TOKENS = 64
"""What an image counts as in the memory plan, which sizes micro-batches in tokens."""


class ImageEncoder(Backbone):
    """A row has a `path`. The task sets `processing` before any is fed."""

    processing: Processing

    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        ((self._name, self._type),) = self._types.items()
        self._rows, *sizes = self.shapes[self._name]
        self._channels_last = sizes[2] in (1, 3) and sizes[0] not in (1, 3)
        channels, height, width = sizes[2:] + sizes[:2] if self._channels_last else sizes
        self.size = (height, width) if height and width else None
        self.channels, self.takes_bytes = channels or 3, self._type == np.uint8
        if self.channels not in (1, 3):
            raise OnnxTrainError(
                f"{folder.graph} takes {channels} channels, and an image has 1 or 3. "
                "Train it from Python, with onnxtrain.Module."
            )

    def micro_batches(
        self, rows: Sequence[Any], most_tokens: int, *, unpadded: bool = False
    ) -> Iterator[tuple[list[Any], Feeds]]:
        size = self._together(most_tokens, len(rows))
        for start in range(0, len(rows), size):
            own = list(rows[start : start + size])
            images = [self.processing.pixels(row.path) for row in own]
            yield own, self._feeds(images + images[:1] * ((self._rows or len(own)) - len(own)))

    def sample(self, lengths: Sequence[int], *, unpadded: bool) -> Feeds:
        return self._feeds([np.zeros((*self.processing.size, self.channels))] * len(lengths))

    def largest(self, most: int, rows: int, longest: int, *, unpadded: bool) -> list[Extent]:
        count = self._together(most, rows)
        return [Extent(count, _TOKENS, count * _TOKENS)]

    def _together(self, most_tokens: int, rows: int) -> int:
        return self._rows or min(rows, math.ceil(most_tokens / _TOKENS))

    def _feeds(self, images: Sequence[Array]) -> Feeds:
        batch = np.stack(images).transpose((0, 1, 2, 3) if self._channels_last else (0, 3, 1, 2))
        return {self._name: np.ascontiguousarray(batch, self._type)}
