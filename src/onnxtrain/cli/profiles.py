"""A profile as people read it."""

from collections.abc import Mapping
from typing import Any

_LEAST_SHARE = 0.003


def profile_text(profile: Mapping[str, Any]) -> str:
    step = profile["seconds"]

    def line(name: str, *seconds: float) -> str:
        return "".join(f"{1000 * s:10.1f}" for s in seconds) + f"{sum(seconds) / step:8.1%}  {name}"

    large = {name: s for name, s in profile["operators"].items() if s >= _LEAST_SHARE * step}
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
