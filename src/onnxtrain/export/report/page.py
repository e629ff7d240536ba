"""`report.html`: one file, with no script and nothing fetched."""

import importlib.resources
from typing import Any

import jinja2

from onnxtrain.errors import plain
from onnxtrain.export.report import charts
from onnxtrain.export.report.findings import ANSWER_TOKENS, Findings
from onnxtrain.files import new_file
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.units import show_bytes, show_seconds


def write_page(folder: RunFolder, findings: Findings) -> None:
    description, records = folder.describe(), folder.records()
    updates = [record for record in records if "loss" in record]
    validations = [record for record in records if "valid_loss" in record]
    for update in updates:
        update["speed"] = update["tokens"] / (update["seconds"] or 1)

    def series(key: str) -> list[charts.Point]:
        return [(record["step"], record[key]) for record in records if record.get(key) is not None]

    settings = description["settings"] | {"steps": description["steps"]}
    settings["max_memory"] = settings["max_memory"] and show_bytes(settings["max_memory"])
    if "lora" not in settings["train"].split(","):
        del settings["rank"], settings["alpha"]
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    text = environment.from_string(template).render(
        name=folder.path.absolute().name,
        date=description["date"],
        figures=_figures(updates, validations, description["steps"]),
        charts=[
            charts.chart("Loss", series("loss"), series("valid_loss")),
            charts.chart("Learning rate", series("lr")),
            charts.chart("Tokens a second", series("speed")),
            charts.chart("Gradient norm, before clipping", series("grad_norm")),
        ],
        frame=charts,
        findings=findings,
        answer_tokens=ANSWER_TOKENS,
        settings={key.replace("_", "-"): v for key, v in settings.items() if v is not None},
    )
    with new_file(folder.report) as file:
        file.write(text.encode(errors="backslashreplace"))


def _figures(
    updates: list[dict[str, Any]], validations: list[dict[str, Any]], steps: int
) -> dict[str, str]:
    seconds = sum(update["seconds"] for update in updates)
    figures = {"updates": f"{len(updates):,}" + f" of {steps:,}" * (len(updates) < steps)}
    for key, form in (("loss", ".3f"), ("accuracy", ".1%")):
        if scores := [format(v[f"valid_{key}"], form) for v in validations if f"valid_{key}" in v]:
            figures[f"validation {key}"] = " → ".join(scores[:1] + scores[1:][-1:])
    figures["of training"] = show_seconds(seconds)
    figures["tokens a second"] = f"{sum(each['tokens'] for each in updates) / (seconds or 1):,.0f}"
    if skipped := sum("skipped" in update for update in updates):
        figures["skipped for overflow"] = str(skipped)
    return figures
