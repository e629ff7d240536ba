"""`evaluate`: scoring what a run made, or any model."""

import datetime
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.data.given_rows import GivenRows, as_file
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.resolving import scoring_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.jobs.stored_run import StoredRun
from onnxtrain.models.hub import locate
from onnxtrain.tasks.decoder_task import DecoderTask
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
    pair_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    exact_match: bool = False,
) -> dict[str, Any]:
    """Score a model, or a run: on `data`, or else on the run's own validation rows."""
    reading = {
        "text_column": text_column,
        "label_column": label_column,
        "pair_column": pair_column,
        "prompt_column": prompt_column,
        "completion_column": completion_column,
        "encoding": encoding,
        "skip_bad_rows": skip_bad_rows,
    }
    options, result = {name: value for name, value in reading.items() if value}, {}
    with Progress() as observer, as_file(data, "data", observer) as file:
        if RunFolder(Path(target)).exists:
            run = StoredRun(target, base, observer, **options)
            tasks = {"": run.first_task()}
            rows, result = run.validation(tasks[""].corpus, file), {"step": run.folder.shipped_step}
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
        scores: dict[str, Any] = {"rows": len(rows), **result}
        for prefix, task in tasks.items():
            which, matched = f" {prefix}".rstrip("_ "), {}
            if exact_match and not isinstance(task, DecoderTask):
                raise OnnxTrainError("Only a language model generates answers. Drop --exact-match.")
            if exact_match and isinstance(task, DecoderTask):
                matched = {"exact_match": task.exact_match(rows, f"Answering{which}")}
            found = task.evaluate(rows, f"Scoring{which}") | matched
            scores |= {prefix + name: score for name, score in found.items()}
        return scores
