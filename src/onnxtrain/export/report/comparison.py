"""Several runs on one page."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxtrain.export.report.charts import Chart, Curve, chart
from onnxtrain.export.report.history import History, title_of
from onnxtrain.export.report.page import OF_UPDATES, render
from onnxtrain.training.run_folder import RunFolder

_FINGERPRINTED = {"data": "training data", "valid": "validation data", "adapter": "adapter"}
_FINGERPRINTED["chat-template"] = "chat template"


def write_comparison(path: Path, runs: Sequence[tuple[RunFolder, Mapping[str, Any]]]) -> None:
    """Each run comes with its settings, in which an older release's have today's defaults."""
    folders = [folder.path.resolve() for folder, _ in runs]
    common = os.path.commonpath([folder.parent for folder in folders])
    names = [str(folder.relative_to(common)) for folder in folders]
    histories = [History(folder) for folder, _ in runs]
    settings = [run.settings(own) for run, (_, own) in zip(histories, runs, strict=True)]
    prints = [run.description["fingerprints"] for run in histories]
    differing, same = {}, {}
    for key, values in _by_key(settings).items():
        # Copies of one file lie in each run's own folder.
        is_alike = (
            key in _FINGERPRINTED and len({each.get(_FINGERPRINTED[key]) for each in prints}) == 1
        )
        if is_alike or len(set(values)) == 1:
            same[key] = values[0]
        else:
            differing[key] = values

    def drawn(title: str, key: str) -> Chart:
        is_score = key.startswith("valid_")
        curves = [
            Curve("", run.series(key), colour, is_score, run.shipped if is_score else None)
            for colour, run in enumerate(histories)
        ]
        return chart(title, curves, from_zero=not is_score)

    scores = dict.fromkeys(key for run in histories for key in run.scores)
    titles = {key: title_of(key) for key in scores} | {"loss": "Training loss"}
    render(
        "comparison.html",
        path,
        names=names,
        figures=_by_key([_comparable(run) for run in histories]),
        charts=[drawn(title, key) for key, title in (titles | OF_UPDATES).items()],
        differing=differing,
        same=same,
        other_rows=len({each["validation data"] for each in prints} - {None}) > 1,
    )


def _comparable(run: History) -> dict[str, str]:
    figures = run.figures()
    updates, made = next(iter(figures.items()))
    del figures[updates]
    shipped = "unfinished" if run.shipped is None else f"{run.shipped:,}"
    own = {"updates": made + updates.removeprefix("updates"), "step that shipped": shipped}
    return own | {label.replace("of training", "time"): each for label, each in figures.items()}


def _by_key(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: [table.get(key, "") for table in tables] for key in keys}
