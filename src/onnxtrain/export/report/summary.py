"""A finished run's result, in a few figures."""

from typing import Any

from onnxtrain.training.run_folder import RunFolder


def summarise(folder: RunFolder, steps: int, peaks: list[int], states: list[int]) -> dict[str, Any]:
    """`peaks` and `states` are each rank's bytes: in all, and of training state."""
    records = folder.records()
    updates = [record for record in records if "loss" in record]
    validations = [record for record in records if "valid_loss" in record] or [{}]
    before, after = validations[0], validations[-1]
    seconds = sum(update["seconds"] for update in updates)
    return {
        "model": str(folder.model),
        "steps": steps,
        "loss": updates[-1]["loss"] if updates else None,
        **{f"{name}_before": score for name, score in before.items() if name != "step"},
        **{name: score for name, score in after.items() if name != "step"},
        "tokens_per_second": sum(update["tokens"] for update in updates) / (seconds or 1),
        "peak_memory": max(peaks),
        "peak_memory_by_rank": peaks,
        "state_by_rank": states,
    }
