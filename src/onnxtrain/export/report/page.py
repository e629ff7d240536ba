"""`report.html`: one file, with no script and nothing fetched."""

from pathlib import Path
from typing import Any

import jinja2

from onnxtrain.errors import plain
from onnxtrain.export.report import charts
from onnxtrain.export.report.charts import Curve, chart
from onnxtrain.export.report.findings import ANSWER_TOKENS, Findings
from onnxtrain.export.report.history import History, title_of
from onnxtrain.files import new_file
from onnxtrain.training.run_folder import RunFolder

OF_UPDATES = {
    "lr": "Learning rate",
    "speed": "Tokens a second",
    "grad_norm": "Gradient norm, before clipping",
}


def write_page(folder: RunFolder, findings: Findings) -> None:
    run = History(folder)

    def validated(key: str) -> Curve:
        return Curve("validation", run.series(key), 1, is_dotted=True, marked=run.shipped)

    unvalidated = None if run.scores else run.shipped
    losses = Curve("training", run.series("loss"), marked=unvalidated), validated("valid_loss")
    render(
        "page.html",
        folder.report,
        name=folder.path.absolute().name,
        date=run.description["date"],
        figures=run.figures(),
        charts=[
            chart("Loss", losses),
            *(chart(title_of(key), [validated(key)]) for key in run.scores[1:]),
            *(chart(title, [Curve("", run.series(key))]) for key, title in OF_UPDATES.items()),
        ],
        findings=findings,
        answer_tokens=ANSWER_TOKENS,
        settings=run.settings(),
    )


def render(template: str, path: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    text = environment.get_template(template).render(frame=charts, **values)
    with new_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))
