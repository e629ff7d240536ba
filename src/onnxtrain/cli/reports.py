"""Results as people read them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from onnxtrain.cli.display import console, plain

_LABELS = {
    "valid_loss_before": "validation loss before",
    "valid_loss": "validation loss after",
    "valid_accuracy_before": "validation accuracy before",
    "valid_accuracy": "validation accuracy after",
    "update_kept": "share of the update kept by requantizing",
    "rounding_error": "rounding error, in sizes of the update",
}


def show(result: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        _table({_LABELS.get(key, key.replace("_", " ")): value for key, value in result.items()})


def show_plan(plan: Mapping[str, Any]) -> None:
    out = console()
    out.print("Settings", style="bold")
    counts = {"rows to train on": plan["train_rows"], "rows to validate on": plan["valid_rows"]}
    _table({key.replace("_", "-"): value for key, value in plan["settings"].items()} | counts, "  ")
    weights = plan["trainable"]
    total = sum(map(math.prod, weights.values()))
    out.print(f"\nTrainable: {total:,} parameters in {len(weights)} tensors", style="bold")
    layers: dict[tuple[str, str], list[int]] = {}
    for name, shape in weights.items():
        number = re.search(r"(?<=\.)\d+(?=\.)", name)
        general = name if number is None else f"{name[: number.start()]}{{}}{name[number.end() :]}"
        layers.setdefault((general, str(shape)), []).extend([int(number[0])] if number else [])
    _table({name.replace("{}", _span(n)): shape for (name, shape), n in layers.items()}, "  ")
    row = plan["first_row"]
    heading = f"\nFirst row: {len(row['ids'])} tokens, with what is supervised in [[ ]]"
    out.print(heading, style="bold")
    pieces = [
        Text(f"[[{plain(piece['text'])}]]", "bold green")
        if piece["supervised"]
        else Text(plain(piece["text"]))
        for piece in row["pieces"]
    ]
    out.print(Text().join(pieces))


def show_answers(answers: list[dict[str, str]]) -> None:
    out = console()
    for index, answer in enumerate(answers):
        for name, text in answer.items():
            label = ("\n" if index and name == "prompt" else "") + f"{name + ':':8}"
            out.print(
                Text.assemble((label, "bold"), plain(text).strip().replace("\n", "\n" + " " * 8))
            )


def _table(rows: Mapping[str, Any], indent: str = "") -> None:
    rows = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, rows))
    for name, value in rows.items():
        shown = f"{value:.5g}" if isinstance(value, float) else str(value)
        console().print(plain(f"{indent}{name:{width}}  {shown}"))


def _span(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return str(numbers[0]) if len(numbers) == 1 else f"{{{','.join(map(str, numbers))}}}"
