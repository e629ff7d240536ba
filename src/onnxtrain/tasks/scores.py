"""Scores that do not add up over batches."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxtrain.graph.storage import Array

_QUERIES_AT_ONCE = 256


class Matches:
    """Counts by class of what was true, what was predicted, and what was both."""

    def __init__(self) -> None:
        self._true, self._predicted, self._both = Counter[str](), Counter[str](), Counter[str]()

    def add(self, true: Iterable[str], predicted: Iterable[str], both: Iterable[str]) -> None:
        self._true.update(true)
        self._predicted.update(predicted)
        self._both.update(both)

    def overall(self) -> dict[str, float]:
        return _scores(self._true.total(), self._predicted.total(), self._both.total())

    def by_class(self) -> dict[str, Any]:
        """A class that is neither in the rows nor predicted is left out."""
        classes = {
            name: _scores(self._true[name], self._predicted[name], self._both[name])
            | {"support": self._true[name]}
            for name in sorted(self._true | self._predicted)
        }
        macro = sum(each["f1"] for each in classes.values()) / (len(classes) or 1)
        return {"macro_f1": macro, "classes": classes}


class Retrieval:
    """Each anchor searches all the rows' positives and negatives. Equal texts count once."""

    def __init__(self) -> None:
        self._queries: list[tuple[bytes, Array]] = []
        self._documents: dict[bytes, Array] = {}
        self._relevant: dict[bytes, set[bytes]] = {}

    def add(self, keys: Sequence[bytes], vectors: Array, anchors: int) -> None:
        """Unit vectors: first the anchors', then as many positives', then any negatives'."""
        texts = list(zip(keys, vectors.astype(np.float32), strict=True))
        self._queries += texts[:anchors]
        self._documents.update(texts[anchors:])
        for anchor, positive in zip(keys[:anchors], keys[anchors:], strict=False):
            self._relevant.setdefault(anchor, set()).add(positive)

    def ranks(self) -> Array:
        """Of each anchor's best positive, from 1. A tie counts against it, and its own text not."""
        places = {key: place for place, key in enumerate(self._documents)}
        documents, ranks = np.array(list(self._documents.values())), []
        for start in range(0, len(self._queries), _QUERIES_AT_ONCE):
            keys, queries = zip(*self._queries[start : start + _QUERIES_AT_ONCE], strict=True)
            for key, cosines in zip(keys, np.array(queries) @ documents.T, strict=True):
                relevant = [places[each] for each in self._relevant[key]]
                is_ahead = ~(cosines < cosines[relevant].max())
                is_ahead[[*relevant, places.get(key, relevant[0])]] = False
                ranks.append(1 + is_ahead.sum())
        return np.array(ranks)


def spearman(first: Array, second: Array) -> float:
    """Equal values get their mean rank. It is zero if either never varies."""
    a, b = (_ranks(each) - (len(each) + 1) / 2 for each in (first, second))
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))


def _ranks(values: Array) -> Array:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places])


def _scores(true: int, predicted: int, both: int) -> dict[str, float]:
    return {
        "precision": both / (predicted or 1),
        "recall": both / (true or 1),
        "f1": 2 * both / (true + predicted or 1),
    }
