"""`finetune`: from a model and rows to a folder that deploys."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.choices import Parallel, ReportTo, require_choice
from onnxtrain.data.given_rows import GivenRows, as_file, is_path
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.reporter import Reporter
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.ranks import strategy_for
from onnxtrain.jobs.run import Run
from onnxtrain.jobs.settings import Settings
from onnxtrain.jobs.training_job import Finetuning
from onnxtrain.runtime.profile import Profiler
from onnxtrain.training.run_folder import RunFolder


@explained
def finetune(
    model: StrPath,
    data: GivenRows,
    output: StrPath,
    *,
    valid: GivenRows | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    parallel: Parallel | None = None,
    profile: bool = False,
    report_to: ReportTo = "html",
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> Any:
    """Fine-tune a model, and return the `Run`. Every option of the command is a keyword.

    `data` and `valid` are a path, or rows as dictionaries. `on_log` gets each line of
    `metrics.jsonl`. Ctrl-C saves the step, and returns a run that is not `finished`.

    With `dry_run` the result is the plan, as a dictionary. Ranks but the first return None.
    """
    if resume and overwrite:
        raise OnnxTrainError("--resume keeps a run and --overwrite discards it. Pass one.")
    require_choice("parallel", parallel or "data", Parallel)
    require_choice("report_to", report_to, ReportTo)
    settings, folder = Settings.given(model=model, data="", **options), RunFolder(Path(output))
    with contextlib.ExitStack() as stack:
        strategy = stack.enter_context(strategy_for(parallel, settings.device))
        observer = stack.enter_context(Progress(silent=not strategy.leads))
        given = {"data": data, "valid": valid}
        files: dict[str, Any] = {
            name: stack.enter_context(as_file(rows, name, observer)) for name, rows in given.items()
        }
        job = Finetuning(
            replace(settings, **files),
            folder,
            strategy,
            Reporter(folder, report_to, observer, on_log),
            observer,
            copied=[name for name, rows in given.items() if files[name] and not is_path(rows)],
            resume=resume,
            overwrite=overwrite,
        )
        result = job.plan() if dry_run else job.run(Profiler(observer.notify) if profile else None)
    if dry_run or not strategy.leads:
        return result if strategy.leads else None
    run = Run(output)
    run.summary = result
    return run
