"""Results as people read them."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from onnxtrain.errors import listing, plain
from onnxtrain.units import show_bytes, show_limits, show_seconds

_LABELS = {
    "update_kept": "fraction of the update kept by requantizing",
    "rounding_error": "rounding error, in sizes of the update",
}


def console() -> Console:
    return Console(soft_wrap=True, markup=False, highlight=False, emoji=False)


def show(
    result: Mapping[str, Any], as_json: bool, layout: Callable[[Any], None] | None = None
) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        (layout or _show_figures)(result)


def _show_figures(result: Mapping[str, Any]) -> None:
    shown = _with_sizes(result) | {"profile": None}  # It was shown when it was taken.
    for key in ("peak_memory_by_rank", "state_by_rank"):
        sizes = result.get(key, ())
        shown[key] = ", ".join(map(show_bytes, sizes)) if len(sizes) > 1 else None
    shown["stopped_early"] = "yes" if shown.get("stopped_early") else None
    _table({_label(key): value for key, value in shown.items()})


def _label(key: str) -> str:
    if key.startswith("valid_"):
        key = key.replace("valid", "validation") + "_after" * (not key.endswith("_before"))
    return _LABELS.get(key, key.replace("_", " "))


def show_scores(result: Mapping[str, Any]) -> None:
    _show_figures({**result, "classes": None})
    if classes := result.get("classes"):
        console().print(
            f"\n{'precision':>9}  {'recall':>6}  {'F1':>6}  {'count':>6}  class", style="bold"
        )
        for name, scores in classes.items():
            line = "{precision:9.3f}  {recall:6.3f}  {f1:6.3f}  {support:6}  ".format_map(scores)
            console().print(line + plain(name))


def show_doctor(result: Mapping[str, Any]) -> None:
    facts = {key: result[key] for key in ("python", "system", "cores")}
    facts["kernels"] = result["kernels"] or f"none: {result['no_kernels_because']}"
    packages = {
        name: f"{each['version'] or 'not installed'} (supported: {each['supported']})"
        for name, each in result["packages"].items()
    }
    devices = {f"device {name}": outcome for name, outcome in result["devices"].items()}
    _table(facts | {"free memory": show_bytes(result["free_memory"])} | packages | devices)
    console().print(Text(plain("\n".join(["", *(result["problems"] or ["All is well."])]))))


def show_stages(result: Mapping[str, Any]) -> None:
    _table({key: result[key] for key in ("train", "loss", "optimizer")})
    for stage in result["stages"]:
        console().print(f"\n{plain(stage['folder'])}", style="bold")
        facts = {
            "weights": show_bytes(stage["bytes"]),
            "trainable": f"{stage['trainable']:,}",
            "takes": listing(stage["inputs"], 4),
            "sends": listing(stage["sends"], 4) or None,
        }
        _table(facts, "  ")


def show_plan(plan: Mapping[str, Any]) -> None:
    out = console()
    out.print("Settings", style="bold")
    counts = {"rows to train on": plan["train_rows"], "rows to validate on": plan["valid_rows"]}
    settings = _with_sizes(plan["settings"])
    _table({key.replace("_", "-"): value for key, value in settings.items()} | counts, "  ")
    memory = plan["memory"]
    out.print("\nMemory", style="bold")
    choices = {
        "limit": show_bytes(memory["limit"]),
        "expected peak": show_bytes(memory["expected"]),
        "tokens in a micro-batch": f"up to {memory['slice_tokens']}, or one longer row",
        "stages recomputed": f"up to {memory['recomputed']} of {memory['stages']}",
        "weights": "streamed, a stage at a time" if memory["streams"] else "held",
    }
    for device, own in memory["devices"].items():
        choices[f"on {device}"] = (
            f"{show_bytes(own['expected'])} of {show_bytes(own['limit'])}, for {own['stages']} "
            f"stages, of which up to {own['recomputed']} are recomputed"
        )
    _table(choices, "  ")
    out.print("\nTime and disk", style="bold")
    needs = {
        "time, from a short trial": f"about {show_seconds(plan['estimated_seconds'])}"
        + ", unless it stops early" * bool(settings["patience"]),
        "disk": f"about {show_bytes(plan['disk_bytes'])}",
    }
    _table(needs, "  ")
    weights = plan["trainable"]
    total = sum(map(math.prod, weights.values()))
    out.print(f"\nTrainable: {total:,} parameters in {len(weights)} tensors", style="bold")
    _table(_by_layer({name: str(shape) for name, shape in weights.items()}), "  ")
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


def show_answers(result: Mapping[str, Any]) -> None:
    out = console()
    for index, answer in enumerate(result["answers"]):
        for name, text in answer.items():
            label = ("\n" if index and name == "prompt" else "") + f"{name + ':':8}"
            out.print(
                Text.assemble((label, "bold"), plain(text).strip().replace("\n", "\n" + " " * 8))
            )


def show_inspection(found: Mapping[str, Any]) -> None:
    out = console()
    opsets = ", ".join(f"{domain} {version}" for domain, version in found["opsets"].items())
    out.print(plain(f"{found['model']} ({opsets})"))
    for side in ("inputs", "outputs"):
        out.print(f"\n{side.title()}", style="bold")
        _table(_by_layer(found[side]), "  ")
    weights = found["weights"]
    size = sum(weight["bytes"] for weight in weights) / 1e6
    trainable = sum(weight["trainable"] for weight in weights)
    out.print(f"\nWeights: {len(weights)} ({size:,.1f} MB), {trainable} trainable", style="bold")

    def uses(weight: Mapping[str, Any]) -> str:
        own = "train as float" if weight["stored_as"] == "packed" else "train"
        ways = f"{own}, LoRA" if weight["lora"] else own if weight["trainable"] else "no gradient"
        form = weight["operator" if weight["stored_as"] == "packed" else "stored_as"]
        return f"{weight['shape']!s:18}  {form:11}  {ways}"

    _table(_by_layer({weight["name"]: uses(weight) for weight in weights}), "  ")
    if found["constants"]:
        out.print("\nConstants, trained only if named exactly", style="bold")
        _table(_by_layer(found["constants"]), "  ")
    out.print(f"\nBlockers: {len(found['blockers']) or 'none'}", style="bold")
    for each in found["blockers"]:
        out.print(plain(f"  {each['operator']} {each['reason']}: {listing(each['nodes'], 3)}"))
    if not any(weight["trainable"] for weight in weights):
        out.print("\nNo weight of this model can be trained.", style="bold")


def show_check(result: Mapping[str, Any]) -> None:
    rows = {"forward pass, against the stock runtime": f"{result['forward_error']:.1e}"}
    for each in result["gradients"]:
        error = "" if each["error"] is None else f"{each['error']:.1e}"
        rows[each["name"]] = f"{error:7}  {each['verdict']}"
    _table(rows)
    console().print(result["conclusion"], style="bold")


def _with_sizes(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: show_limits(value) if value and key.endswith("_memory") else value
        for key, value in values.items()
    }


def _by_layer(rows: Mapping[str, str]) -> dict[str, str]:
    """One row for those that differ only in their layer's number."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for name, detail in rows.items():
        number = re.search(r"(?<=\.)\d+(?=\.)", name)
        parts = (name[: number.start()], name[number.end() :]) if number else (name, "")
        groups.setdefault((*parts, detail), []).extend([int(number[0])] if number else [])
    return {
        f"{before}{_span(numbers) if numbers else ''}{after}": detail
        for (before, after, detail), numbers in groups.items()
    }


def _table(rows: Mapping[str, Any], indent: str = "") -> None:
    rows = {name: value for name, value in rows.items() if value is not None}
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        shown = f"{value:.5g}" if isinstance(value, float) else str(value)
        console().print(plain(f"{indent}{name:{width}}  {shown}"))


def _span(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return str(numbers[0]) if len(numbers) == 1 else f"{{{','.join(map(str, numbers))}}}"
