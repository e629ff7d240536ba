"""Counting the rows and fields that were cut or left out, so that none passes in silence."""

from collections import Counter
from pathlib import Path

from onnxtrain.data.records import BadRowError
from onnxtrain.errors import OnnxTrainError

_PLACES_NAMED, _MOST_OUTCOMES = 3, 24


class Tally:
    """For one file. A row's place is its number, or its own name."""

    def __init__(self, path: Path, skips_bad_rows: bool, unit: str = "line") -> None:
        self.path, self.unit, self._skips = path, unit, skips_bad_rows
        self._counts, self._places = Counter[str](), dict[str, list[int | str]]()

    def leave_out(self, place: int | str, error: Exception) -> None:
        if isinstance(error, BadRowError) and not self._skips:
            raise OnnxTrainError(
                f"{self.path}, {self.unit} {place}: {error}, or pass --skip-bad-rows."
            ) from None
        self.count(place, "skipped as bad" if isinstance(error, BadRowError) else str(error))

    def count(self, place: int | str, outcome: str) -> None:
        is_new = outcome not in self._counts
        if is_new and len(self._counts) >= _MOST_OUTCOMES and outcome.startswith('with "'):
            outcome = "with yet other fields that are not trained on"
        self._counts[outcome] += 1
        self._places[outcome] = sorted([*self._places.get(outcome, ()), place])[:_PLACES_NAMED]

    def count_truncated(self, place: int, length: int) -> None:
        self.count(place, f"truncated to {length} tokens; raise --max-length to keep more")

    def notices(self) -> list[str]:
        notices = []
        for what, count in sorted(self._counts.items(), reverse=True):
            places = ", ".join(map(str, self._places[what]))
            places += f" and {count - _PLACES_NAMED} more" * (count > _PLACES_NAMED)
            rows = f"{count} row{'s' * (count > 1)}"
            notices.append(f"{self.path}: {rows} {what} ({self.unit} {places}).")
        return notices
