"""`report`: the page of one run, or a page that compares several."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.comparison import write_comparison
from onnxtrain.export.report.findings import Findings
from onnxtrain.export.report.reporter import UNFINISHED, Reporter
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.stored_run import StoredRun


@explained
def report(
    run: StrPath | Sequence[StrPath], *, base: StrPath | None = None, output: StrPath | None = None
) -> dict[str, Any]:
    """Write a run's `report.html` again, with no limit on memory. Several runs share one page."""
    paths = [run] if isinstance(run, str | os.PathLike) else list(run)
    if not paths:
        raise OnnxTrainError("Give at least one run to report on.")
    if output is not None and Path(output).suffix.lower() not in (".html", ".htm"):
        raise OnnxTrainError(f"{output} does not end in .html. Name it so.")
    with Progress() as observer:
        stored, *others = runs = [StoredRun(path, base, observer) for path in paths]
        if others:
            page = Path(output or stored.folder.path / "comparison.html")
            write_comparison(page, [(each.folder, vars(each.settings)) for each in runs])
            return {"report": str(page)}

        def findings() -> Findings:
            if not stored.folder.model.exists():
                return UNFINISHED
            task = stored.first_task()
            return task.findings_on(stored.folder.model, stored.validation(task.corpus, None), None)

        stored.folder.report = Path(output or stored.folder.report)
        return {"report": Reporter(stored.folder, "html", observer).finish(findings)}
