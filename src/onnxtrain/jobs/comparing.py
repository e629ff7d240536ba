"""Whether two descriptions are of the same run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxtrain.errors import OnnxTrainError
from onnxtrain.jobs.settings import Settings

CORRECTED = (
    "An earlier release began this run, and the reading of rows has been corrected since. If the "
    "files are unchanged, that is the cause: start a new run to train on the rows as they now read."
)


def was_read_otherwise(description: dict[str, Any]) -> bool:
    """Whether the run's rows may have been read before the reading was corrected."""
    return bool(description["format_version"] < 2)


def _differences(first: dict[str, Any], second: dict[str, Any], wording: str) -> list[str]:
    """`wording` takes a setting's two values. Files are compared only if the settings agree."""
    changed = Settings.stored_in(second).differences(Settings.stored_in(first))
    return [f"{name} {wording.format(*values)}" for name, values in changed.items()] or [
        f"the {what} is different"
        for what, fingerprint in second["fingerprints"].items()
        if fingerprint != first["fingerprints"].get(what)
    ]


def require_resumable(
    run: Path,
    earlier: dict[str, Any],
    now: dict[str, Any],
    done: int,
    notify: Callable[[str], None],
) -> None:
    changes = _differences(earlier, now, "was {}, and is now {}")
    if done > now["steps"]:
        changes.append(f"it has made {done} steps, and now asks for {now['steps']}")
    if any("data is different" in change for change in changes) and was_read_otherwise(earlier):
        raise OnnxTrainError(f"{run} cannot be resumed: {'; '.join(changes)}. {CORRECTED}")
    if changes:
        raise OnnxTrainError(
            f"{run} cannot be resumed: {'; '.join(changes)}. "
            "Put that back, or choose another --output."
        )
    if earlier["steps"] != now["steps"] and now["settings"]["schedule"] != "constant":
        notify(
            f"The schedule now ends at step {now['steps']}, not {earlier['steps']}, "
            "so the learning rate jumps."
        )


def require_same_job(leaders: dict[str, Any], own: dict[str, Any], rank: int) -> None:
    changes = _differences(leaders, own, "is {} there, and {} here")
    for name in ("steps", "epochs", "eval_every", "patience", "save_every"):
        if leaders["settings"][name] != own["settings"][name]:
            changes.append(f"{name.replace('_', '-')} is different")
    if changes:
        raise OnnxTrainError(
            f"Rank {rank} has another job than rank 0: {'; '.join(changes)}. "
            "Give every rank the same command and the same files."
        )
