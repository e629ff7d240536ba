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
from onnxtrain.jobs.config_file import combined
from onnxtrain.jobs.dry_run import previewed
from onnxtrain.jobs.planning import Plan
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.ranks import strategy_for
from onnxtrain.jobs.resolving import with_adapters_own
from onnxtrain.jobs.run import Run
from onnxtrain.jobs.settings import Settings
from onnxtrain.jobs.training_job import Finetuning
from onnxtrain.runtime.profile import Profiler
from onnxtrain.training.run_folder import RunFolder

_NEEDED = {"model": "a MODEL", "data": "--data", "output": "--output"}


@explained
def finetune(
    model: StrPath | None = None,
    data: GivenRows | None = None,
    output: StrPath | None = None,
    *,
    valid: GivenRows | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    parallel: Parallel | None = None,
    profile: bool | None = None,
    report_to: ReportTo | None = None,
    resume: bool | None = None,
    overwrite: bool | None = None,
    dry_run: bool | None = None,
    config: StrPath | None = None,
    **options: Any,
) -> Any:
    """Fine-tune a model, and return the `Run`. Every option of the command is a keyword.

    `data` and `valid` are a path, or rows as dictionaries. `on_log` gets each line of
    `metrics.jsonl`. Ctrl-C saves the step, and returns a run that is not `finished`.
    What is None comes from the TOML file `config`, or else has its default.

    With `dry_run` the result is the plan, as a dictionary. Ranks but the first return None.
    """
    options |= {"model": model, "data": data, "output": output, "valid": valid}
    options |= {"parallel": parallel, "profile": profile, "report_to": report_to}
    options |= {"resume": resume, "overwrite": overwrite, "dry_run": dry_run}
    options = {name: value for name, value in options.items() if value is not None}
    options = options if config is None else combined(Path(config), options)
    if missing := [shown for name, shown in _NEEDED.items() if name not in options]:
        raise OnnxTrainError(f"Give {' and '.join(missing)}, directly or in a --config file.")
    return _finetune(on_log=on_log, **options)


def _finetune(
    *,
    data: GivenRows,
    output: StrPath,
    on_log: Callable[[dict[str, Any]], object] | None,
    valid: GivenRows | None = None,
    parallel: Parallel | None = None,
    profile: bool = False,
    report_to: ReportTo = "html",
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Any,
) -> Any:
    if resume and overwrite:
        raise OnnxTrainError("--resume keeps a run and --overwrite discards it. Pass one.")
    require_choice("parallel", parallel or "data", Parallel)
    require_choice("report_to", report_to, ReportTo)
    settings, folder = Settings.given(data="", **options), RunFolder(Path(output))
    settings = with_adapters_own(settings, options.keys())
    with contextlib.ExitStack() as stack:
        strategy = stack.enter_context(strategy_for(parallel, settings.device))
        observer = stack.enter_context(Progress(silent=not strategy.leads))
        files: dict[str, Any] = {
            "data": stack.enter_context(as_file(data, "data", observer, ("train", "valid"))),
            "valid": stack.enter_context(as_file(valid, "valid", observer, ("valid",))),
        }
        given = {"data": data, "valid": valid}
        reporter = Reporter(folder, report_to, observer, on_log)
        plan = Plan(
            replace(settings, **files),
            folder,
            strategy,
            observer,
            copied=[name for name, rows in given.items() if files[name] and not is_path(rows)],
            resume=resume,
            overwrite=overwrite,
        )
        if dry_run:
            result: dict[str, Any] | None = previewed(plan, reports=report_to != "none")
        else:
            result = Finetuning(plan, reporter).run(Profiler(observer.notify) if profile else None)
    if dry_run or not strategy.leads:
        return result if strategy.leads else None
    run = Run(output)
    run.summary = result
    return run
