"""The file of results, and the figures that follow from it.

It maps a row and a contender to an entry: when and where it ran, its `runs`, and any `failure`.
"""

import json
import statistics
from dataclasses import dataclass

from benchmarks.rows import Contender


def load(file):
    return json.loads(file.read_text()) if file.exists() else {}


def store(file, row, contender, entry):
    results = load(file)
    results.setdefault(row, {})[contender] = entry
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(file)


def speed(row, run):
    """Tokens or images a second, after the warm-up. None if the run ended within it."""
    timed = run["updates"][row.warmup :]
    return sum(u[row.unit] for u in timed) / sum(u["seconds"] for u in timed) if timed else None


@dataclass(frozen=True)
class Figures:
    """What one contender reached, over its rounds."""

    contender: Contender
    entry: dict
    speeds: list[float]
    step_seconds: float | None

    @property
    def runs(self):
        return self.entry["runs"]

    @property
    def speed(self):
        return statistics.median(self.speeds) if self.speeds else None

    @property
    def peak(self):
        return max((run["peak"] for run in self.runs), default=None)

    @property
    def losses(self):
        return [update["loss"] for run in self.runs[:1] for update in run["updates"]]


def figures(row, results):
    """By name, for all of the row's contenders. One that was never tried has no runs."""
    found = {}
    for contender in row.contenders:
        entry = results.get(row.name, {}).get(contender.name, {"runs": []})
        timed = [run for run in entry["runs"] if speed(row, run)]
        seconds = [statistics.mean(u["seconds"] for u in r["updates"][row.warmup :]) for r in timed]
        speeds = [speed(row, run) for run in timed]
        step_seconds = statistics.median(seconds) if seconds else None
        found[contender.name] = Figures(contender, entry, speeds, step_seconds)
    return found


def ratio(value, baseline):
    return value / baseline if value and baseline else None
