"""What the deployed model does with a few rows, on the stock runtime."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxtrain import machine
from onnxtrain.graph import mapping
from onnxtrain.runtime.session import shrink_arena
from onnxtrain.units import show_bytes

ANSWER_TOKENS, MOST_SCORED, MOST_CELLS = 64, 2000, 12
_BYTES_PER_BYTE, _WORKING_BYTES = 1.4, 150 * 10**6
"""What the stock runtime takes for a model's files, and beyond them."""


@dataclass(frozen=True)
class Findings:
    held_out: bool = True
    answers: list[dict[str, str]] = field(default_factory=list)
    title: str = ""
    summary: str = ""
    """What stands between "The deployed model" and "validation rows"."""
    heads: Sequence[str] = ()
    cells: Sequence[Sequence[object]] = ()
    left_out: str | None = None
    """Why there are none."""


def no_room_for(files: Iterable[Path], limit: int | None) -> Findings | None:
    """Findings that say so, if the stock runtime would not fit a model's files in memory."""
    shrink_arena()
    mapping.release()
    stored = sum(file.stat().st_size for file in files)
    need, held = _BYTES_PER_BYTE * stored + _WORKING_BYTES, machine.resident_bytes()
    if held + need <= (limit or held + machine.free_bytes()):
        return None
    return Findings(left_out=f"that takes about {show_bytes(held + need)} of memory")
