"""Where a few steps spend their time, by stage and by operator."""

import contextlib
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnxruntime

_STEPS = 3
_SUFFIX = "_kernel_time"


class Profile:
    """While one is `active`, each session runs a twin that the runtime profiles."""

    active: "Profile | None" = None

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._twins: dict[object, onnxruntime.InferenceSession] = {}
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

    def twin(
        self, key: object, load: Callable[[Path], onnxruntime.InferenceSession]
    ) -> onnxruntime.InferenceSession:
        """`load` makes a session that writes its profile under the given prefix."""
        if key not in self._twins:
            began = time.perf_counter_ns()
            self._twins[key] = load(Path(self._folder.name, str(len(self._twins))))
            self._nanoseconds -= time.perf_counter_ns() - began
        return self._twins[key]

    def add(self, stage: str, direction: str, nanoseconds: int) -> None:
        self._stages.setdefault(stage, Counter())[direction] += nanoseconds

    def finish(self) -> dict[str, Any]:
        """Seconds for each step."""
        operators: Counter[str] = Counter()
        for twin in self._twins.values():
            events = json.loads(Path(twin.end_profiling()).read_bytes())
            for operator, microseconds in _own_times(events):
                operators[operator] += 1000 * microseconds
        self._twins.clear()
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

    def __init__(self, report: Callable[[dict[str, Any]], None]) -> None:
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
                self._report(self.result)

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
