"""A run's log, as the curves and figures of a page."""

from collections.abc import Mapping
from typing import Any

from onnxtrain.export.report.charts import Point
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.units import show_limits, show_seconds

_OF_LORA = ("rank", "alpha", "lora_dropout")


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.description, self.shipped = folder.describe(), folder.shipped_step
        self._records = folder.records()
        self._updates = [record for record in self._records if "loss" in record]
        for update in self._updates:
            update["speed"] = update["tokens"] / (update["seconds"] or 1)
        self._validations = {r["step"]: r for r in self._records if "valid_loss" in r}
        self.scores = [key for key in self._validations.get(0, ()) if key != "step"]
        """The keys of what validation measures, the loss first."""

    def series(self, key: str) -> list[Point]:
        return [(r["step"], r[key]) for r in self._records if r.get(key) is not None]

    def figures(self) -> dict[str, str]:
        made, planned = len(self._updates), self.description["steps"]
        early = ", stopped early" if made < planned and self.shipped is not None else ""
        figures = {f"updates{early}": f"{made:,}" + f" of {planned:,}" * (made < planned)}
        if self.shipped not in (None, made):
            figures["step that shipped"] = f"{self.shipped:,}"
        steps = {0, max(self._validations, default=0) if self.shipped is None else self.shipped}
        for key in self.scores:
            scores = [self._validations.get(step, {}).get(key) for step in sorted(steps)]
            figures[label_of(key)] = " → ".join(_shown(key, score) for score in scores)
        seconds = sum(update["seconds"] for update in self._updates)
        figures["of training"] = show_seconds(seconds)
        tokens = sum(update["tokens"] for update in self._updates)
        figures["tokens a second"] = f"{tokens / (seconds or 1):,.0f}"
        if skipped := sum("skipped" in update for update in self._updates):
            figures["skipped for overflow"] = str(skipped)
        return figures

    def settings(self, stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Those that apply, under the options' names."""
        settings = {**(stored or self.description["settings"]), "steps": self.description["steps"]}
        settings["max_memory"] = settings["max_memory"] and show_limits(settings["max_memory"])
        has_lora = "lora" in map(str.strip, settings["train"].split(","))
        return {
            key.replace("_", "-"): value
            for key, value in settings.items()
            if value is not None and (has_lora or key not in _OF_LORA)
        }


def label_of(key: str) -> str:
    words = key.replace("valid_", "validation_").split("_")
    return " ".join(word.upper() if word in ("f1", "mrr") else word for word in words)


def title_of(key: str) -> str:
    label = label_of(key)
    return label[0].upper() + label[1:]


def _shown(key: str, score: float | None) -> str:
    return "none" if score is None else format(score, ".1%" if "accuracy" in key else ".3f")
