"""A finished run's result, in a few figures."""

from typing import Any

from onnxtrain.training.run_folder import RunFolder


def summarise(folder: RunFolder, peaks: list[int], states: list[int]) -> dict[str, Any]:
    """The losses are of the step that shipped.

    `peaks` and `states` are each rank's bytes: in all, and of training state.
    """
    records, shipped = folder.records(), folder.shipped_step
    updates = {record["step"]: record for record in records if "loss" in record}
    validations = {record["step"]: record for record in records if "valid_loss" in record}
    before, after = validations.get(0, {}), validations.get(shipped, {})
    seconds, steps = sum(each["seconds"] for each in updates.values()), max(updates, default=0)
    return {
        "model": str(folder.model),
        "steps": steps,
        "shipped_step": shipped,
        "stopped_early": steps < folder.describe()["steps"],
        "loss": updates.get(shipped, {}).get("loss"),
        **{f"{name}_before": score for name, score in before.items() if name != "step"},
        **{name: score for name, score in after.items() if name != "step"},
        "tokens_per_second": sum(each["tokens"] for each in updates.values()) / (seconds or 1),
        "peak_memory": max(peaks),
        "peak_memory_by_rank": peaks,
        "state_by_rank": states,
    }
