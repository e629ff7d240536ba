"""The model card of what a run ships. It has none of the user's rows or paths."""

import json
import re
from pathlib import Path
from typing import Any

from onnxtrain.data.repository import HUB_NAME
from onnxtrain.models.folder import CARD, LICENCES, companions_in
from onnxtrain.training.run_folder import RunFolder

_OF_LORA = ("lora_targets", "rank", "alpha", "lora_dropout")
_SHOWN = (
    *("task", "train", *_OF_LORA, "lr", "schedule", "warmup", "weight_decay", "label_smoothing"),
    *("beta", "batch_size", "max_length", "seed", "precision", "eval_every", "keep", "patience"),
)
"""A setting that is not listed stays out, since it may name a file or a column."""
_LICENCE_KEYS = ("license", "license_name", "license_link")


def write_card(target: Path, run: RunFolder, step: int) -> None:
    description, records = run.describe(), run.records()
    settings, revision = description["settings"], description.get("revision")
    on_hub = revision and HUB_NAME.fullmatch(settings["model"])
    licence = _licence_in(description.get("card"))
    front = {"base_model": settings["model"]} if on_hub else {}
    front |= {**licence, "library_name": "onnx", "tags": ["onnx", "onnxtrain"]}
    files = ", ".join(_code(file.name) for file in companions_in(target, LICENCES))
    stated = licence.get("license_name") or licence.get("license")
    facts = {
        "Base model": _code(settings["model"]) if on_hub else "A local one",
        "Revision": revision and _code(revision),
        "Fingerprint of its files": _code(description["fingerprints"]["model"][:16]),
        "Its licence": ", in ".join(filter(None, [stated and _code(stated), files]))
        or "Not stated",
        "Updates": f"{step:,}"
        + ", after those of an earlier adapter" * bool(settings.get("adapter")),
    }
    has_lora = "lora" in re.split(r"[\s,]+", settings["train"])
    shown = {
        _code(name.replace("_", "-")): _code(settings[name])
        for name in _SHOWN
        if settings.get(name) is not None and (has_lora or name not in _OF_LORA)
    }
    validations = {record["step"]: record for record in records if "valid_loss" in record}
    before, after = validations.get(0, {}), validations.get(step, {})
    scores = {
        name.removeprefix("valid_").replace(
            "_", " "
        ): f"{_score(before.get(name))} | {_score(score)}"
        for name, score in after.items()
        if name != "step"
    }
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(each)}" for key, each in front.items()), "---"]),
        "# A fine-tuned ONNX model",
        "It was trained with onnxtrain, and runs on the stock onnxruntime.",
        _table(["", ""], facts),
        "## Scores",
        _table(["On the validation rows", "Before", "After"], scores)
        if scores
        else "This step was not validated.",
        "## Settings",
        _table(["Option", "Value"], shown),
    ]
    (target / CARD).write_bytes(("\n\n".join(sections) + "\n").encode(errors="replace"))


def _licence_in(card: str | None) -> dict[str, Any]:
    if card is None:
        return {}
    from huggingface_hub import metadata_load

    try:
        stated = metadata_load(card) or {}
    except Exception:  # The file is gone, or its YAML is broken. Ours then says "Not stated".
        return {}
    return {key: stated[key] for key in _LICENCE_KEYS if isinstance(stated.get(key), str | list)}


def _table(heads: list[str], rows: dict[str, Any]) -> str:
    lines = [heads, ["---"] * len(heads), *([name, each] for name, each in rows.items() if each)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _code(value: object) -> str:
    """Inside backticks, Markdown takes it as text."""
    return "`" + re.sub(r"[`\s]+", " ", str(value)).replace("|", "\\|") + "`"


def _score(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
