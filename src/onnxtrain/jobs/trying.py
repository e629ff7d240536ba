"""Trying what a run made, or any model: `evaluate`, `generate`, `predict` and `report`."""

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.data.chat import Conversation
from onnxtrain.data.given_rows import GivenRows, as_file, numbered
from onnxtrain.data.records import BadRowError, tidy_keys
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import Findings
from onnxtrain.export.report.reporter import UNFINISHED, Reporter
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.resolving import scoring_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.jobs.stored_run import StoredRun
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.generation import Generator
from onnxtrain.models.hub import locate
from onnxtrain.training.run_folder import RunFolder


@explained
def evaluate(
    target: StrPath,
    data: GivenRows | None = None,
    *,
    base: StrPath | None = None,
    subfolder: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
) -> dict[str, Any]:
    """Score a model, or a run: on `data`, or else on the run's own validation rows."""
    reading = {
        "text_column": text_column,
        "label_column": label_column,
        "encoding": encoding,
        "skip_bad_rows": skip_bad_rows,
    }
    options = {name: value for name, value in reading.items() if value}
    with Progress() as observer, as_file(data, "data", observer) as file:
        if RunFolder(Path(target)).exists:
            run = StoredRun(target, base, observer, **options)
            tasks = {"": run.first_task()}
            rows = run.validation(tasks[""].corpus, file)
            if run.kind.compares_with_base:
                tasks = {"base_": tasks[""], "tuned_": run.task(run.tuned)}
        elif file is not None:
            folder = locate(str(target), subfolder, observer.notify)
            settings = Settings.given(model=target, data=file, **options)
            tasks = {"": scoring_task(settings, folder, datetime.date.today(), observer)}
            rows = tasks[""].corpus.read(Path(file))
        else:
            rows = None
        if rows is None:
            raise OnnxTrainError(f"{target} has no validation rows at hand. Pass --data FILE.")
        return {"rows": len(rows)} | {
            prefix + metric: score
            for prefix, task in tasks.items()
            for metric, score in task.evaluate(rows, f"Scoring {prefix}".strip("_ ")).items()
        }


@explained
def generate(
    target: StrPath,
    prompt: str | Sequence[str],
    *,
    system: str | None = None,
    max_tokens: int = 128,
    base: StrPath | None = None,
    subfolder: str | None = None,
) -> dict[str, Any]:
    """Answer prompts with a model, or with a run's base and tuned models."""
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    with Progress() as observer:
        if RunFolder(Path(target)).exists:
            run = StoredRun(target, base, observer)
            models = {"base": run.base_task().model, "tuned": Decoder(run.tuned)}
        else:
            models = {"model": Decoder(locate(str(target), subfolder, observer.notify))}
    asked = [turns_for(each, system) for each in prompts]
    columns = {"prompt": prompts} | {
        name: Generator(model).answers(asked, max_tokens) for name, model in models.items()
    }
    rows = zip(*columns.values(), strict=True)
    return {"answers": [dict(zip(columns, row, strict=True)) for row in rows]}


def turns_for(prompt: str, system: str | None) -> Conversation:
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": prompt})
    return Conversation(turns, [False] * len(turns))


def predict(run: StrPath, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    number = 0

    def tidied() -> Iterator[dict[str, Any]]:
        nonlocal number
        for number, row in numbered(rows, "rows"):  # noqa: B007
            yield tidy_keys(dict(row))

    with Progress() as observer:
        stored = StoredRun(run, None, observer)
        try:
            return stored.task(stored.tuned).predict(tidied())
        except BadRowError as error:
            raise OnnxTrainError(f"`rows`, row {number}: {error}.") from None


@explained
def report(run: StrPath, *, base: StrPath | None = None) -> dict[str, Any]:
    """Write the run's `report.html` again, with no limit on memory."""
    with Progress() as observer:
        stored = StoredRun(run, base, observer)

        def findings() -> Findings:
            if not stored.folder.model.exists():
                return UNFINISHED
            task = stored.first_task()
            return task.findings_on(stored.folder.model, stored.validation(task.corpus, None), None)

        return {"report": Reporter(stored.folder, "html", observer).finish(findings)}
