"""Where a few steps spend their time, by stage and by operator."""

import contextlib
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnxruntime

_STEPS = 3
_LEAST_SHOWN = 0.003
"""An operator with a smaller fraction of a step has no line of its own."""
_SUFFIX = "_kernel_time"


class Profile:
    """While one is `active`, each session runs as a copy that the runtime profiles."""

    active: "Profile | None" = None

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._copies: dict[object, onnxruntime.InferenceSession] = {}
        self._stages: dict[str, Counter[str]] = {}
        self._nanoseconds = self.steps = 0

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        Profile.active, began = self, time.perf_counter_ns()
        try:
            yield
        finally:
            Profile.active = None
        self._nanoseconds += time.perf_counter_ns() - began
        self.steps += 1

    def copy_of(
        self, key: object, load: Callable[[Path], onnxruntime.InferenceSession]
    ) -> onnxruntime.InferenceSession:
        """`load` makes a session that writes its profile under the given prefix."""
        if key not in self._copies:
            began = time.perf_counter_ns()
            self._copies[key] = load(Path(self._folder.name, str(len(self._copies))))
            self._nanoseconds -= time.perf_counter_ns() - began
        return self._copies[key]

    def add(self, stage: str, direction: str, nanoseconds: int) -> None:
        self._stages.setdefault(stage, Counter())[direction] += nanoseconds

    def finish(self) -> dict[str, Any]:
        """Seconds for each step."""
        operators: Counter[str] = Counter()
        for session in self._copies.values():
            events = json.loads(Path(session.end_profiling()).read_bytes())
            for operator, microseconds in _own_times(events):
                operators[operator] += 1000 * microseconds
        self._copies.clear()
        self._folder.cleanup()
        unit = 1e9 * self.steps
        inside = sum(passes.total() for passes in self._stages.values())
        return {
            "steps": self.steps,
            "seconds": self._nanoseconds / unit,
            "outside_stages": (self._nanoseconds - inside) / unit,
            "stages": {
                stage: {
                    direction: passes[direction] / unit for direction in ("forward", "backward")
                }
                for stage, passes in self._stages.items()
            },
            "operators": {operator: spent / unit for operator, spent in operators.most_common()},
        }


class Profiler:
    """Profiles a few steps of a run, after one that warms its buffers, and then reports."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self.result: dict[str, Any] | None = None

    def around_steps(self, steps: int) -> Callable[[], AbstractContextManager[None]]:
        profile, numbers = Profile(), itertools.count()
        chosen = range(min(1, steps - 1), min(1 + _STEPS, steps))

        @contextlib.contextmanager
        def around() -> Iterator[None]:
            number = next(numbers)
            with profile.step() if number in chosen else contextlib.nullcontext():
                yield
            if number == chosen[-1]:
                self.result = profile.finish()
                self._report(_as_text(self.result))

        return around


def _own_times(events: list[dict[str, Any]]) -> Iterator[tuple[str, int]]:
    """A loop or a branch counts without the operators in its body."""
    kernels = [event for event in events if event["name"].endswith(_SUFFIX)]
    enclosing: list[tuple[str, int]] = []
    for event in sorted(kernels, key=lambda event: (event["ts"], -event["dur"])):
        operator = event["args"]["op_name"]
        enclosing = [(outer, end) for outer, end in enclosing if end > event["ts"]]
        yield operator, event["dur"]
        if enclosing:
            yield enclosing[-1][0], -event["dur"]
        if operator in ("If", "Loop", "Scan"):
            enclosing.append((operator, event["ts"] + event["dur"]))


def _as_text(profile: Mapping[str, Any]) -> str:
    step = profile["seconds"]

    def line(name: str, *seconds: float) -> str:
        return "".join(f"{1000 * s:10.1f}" for s in seconds) + f"{sum(seconds) / step:8.1%}  {name}"

    large = {name: s for name, s in profile["operators"].items() if s >= _LEAST_SHOWN * step}
    inside = step - profile["outside_stages"]
    return "\n".join(
        [
            f"Milliseconds in a step, averaged over {profile['steps']}: {1000 * step:.1f}",
            f"{'forward':>10}{'backward':>10}{'share':>8}  stage, by the value that it ends at",
            *(line(name, *passes.values()) for name, passes in profile["stages"].items()),
            f"{'time':>10}{'share':>8}  operator",
            *(line(name, seconds) for name, seconds in large.items()),
            line("other operators, and the runtime's own work", inside - sum(large.values())),
            line("outside the runtime: data, sums, the optimizer", profile["outside_stages"]),
        ]
    )
