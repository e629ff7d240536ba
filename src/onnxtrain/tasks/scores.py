"""Scores that do not add up over batches."""

from collections import Counter
from collections.abc import Iterable
from typing import Any


class Matches:
    """Counts by class of what was true, what was predicted, and what was both."""

    def __init__(self) -> None:
        self._true, self._predicted, self._both = Counter[str](), Counter[str](), Counter[str]()

    def add(self, true: Iterable[str], predicted: Iterable[str], both: Iterable[str]) -> None:
        self._true.update(true)
        self._predicted.update(predicted)
        self._both.update(both)

    def by_class(self) -> dict[str, Any]:
        """A class that is neither in the rows nor predicted is left out."""
        classes = {
            name: _scores(self._true[name], self._predicted[name], self._both[name])
            | {"support": self._true[name]}
            for name in sorted(self._true | self._predicted)
        }
        macro = sum(each["f1"] for each in classes.values()) / (len(classes) or 1)
        return {"macro_f1": macro, "classes": classes}


def _scores(true: int, predicted: int, both: int) -> dict[str, float]:
    return {
        "precision": both / (predicted or 1),
        "recall": both / (true or 1),
        "f1": 2 * both / (true + predicted or 1),
    }
