"""The loss of an embedder, which Sentence Transformers calls multiple negatives ranking."""

import numpy as np

from onnxtrain.graph.expression import Tensor, matmul
from onnxtrain.graph.storage import Array
from onnxtrain.losses.cross_entropy import cross_entropy

_SCALE, _SHORTEST = 20, 1e-12


def ranking_loss(vectors: Tensor, anchors: Tensor, candidates: Tensor, labels: Tensor) -> Tensor:
    """A sum over the anchors. Those and the candidates are rows of `vectors`."""
    units = vectors / ((vectors * vectors).sum(1) + _SHORTEST**2) ** 0.5
    asked, offered = units.op("Gather", anchors), units.op("Gather", candidates)
    weights = vectors.builder.full(labels.shape, 1, vectors.dtype)
    return cross_entropy(matmul(asked, offered, flip_b=True) * _SCALE, labels, weights, None)


def unit(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, _SHORTEST))
