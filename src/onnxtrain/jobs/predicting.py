"""`predict`: the shipped model's answers for rows that have none."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from onnxtrain.arguments import explained
from onnxtrain.data.given_rows import GivenRows, as_file, numbered
from onnxtrain.data.records import BadRowError, tidy, tidy_keys
from onnxtrain.data.writing import require_writable, write_rows
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.stored_run import StoredRun
from onnxtrain.tasks.task import Task

ANSWER_TOKENS = 128


@explained
def predict(
    run: StrPath,
    data: GivenRows,
    output: StrPath,
    *,
    text_column: str | None = None,
    pair_column: str | None = None,
    prompt_column: str | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
    max_tokens: int = ANSWER_TOKENS,
) -> dict[str, Any]:
    """Write each row of `data` to `output`, with the answer of the run's model beside it."""
    require_writable(output := Path(output))
    reading = {
        "text_column": text_column,
        "pair_column": pair_column,
        "prompt_column": prompt_column,
    }
    changes = {name: value for name, value in reading.items() if value}
    with (
        Progress() as observer,
        as_file(data, "data", observer) as source,
        tempfile.TemporaryFile("w+", encoding="ascii") as spool,
    ):
        stored = StoredRun(run, None, observer, encoding=encoding, **changes)
        task = stored.task(stored.tuned)
        files = _files(task, Path(str(source)))
        own = [Path(path) for path in (stored.settings.data, stored.settings.valid) if path]
        if output.exists() and any(f.exists() and output.samefile(f) for f in [*files, *own]):
            raise OnnxTrainError(f"{output} holds your rows. Choose another --output.")
        # Every row is checked first, so that a bad one does not end an hour of answering.
        columns, count = _check(task, files, spool, skip_bad_rows)
        observer.begin("Predicting", count)
        spool.seek(0)
        rows, asked = itertools.tee(map(json.loads, spool))
        answers = task.answers((task.question(tidy_keys(row)) for row in asked), max_tokens)
        first = next(answers)
        # A column that has the name of one of the answer's stays, under another.
        names = {name: _free_name(name, first, columns) for name in columns}

        def joined() -> Iterator[dict[str, Any]]:
            for answer, row in zip(itertools.chain([first], answers), rows, strict=True):
                yield {names[key]: value for key, value in row.items()} | answer
                observer.advance(1)

        write_rows(output, [*names.values(), *first], joined())
    return {"output": str(output), "rows": count}


def answers_for(run: StrPath, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    with Progress() as observer:
        stored = StoredRun(run, None, observer)
        task, questions = stored.task(stored.tuned), []
        for number, row in numbered(rows, "rows"):
            try:
                questions.append(task.question(tidy_keys(dict(row))))
            except BadRowError as error:
                raise OnnxTrainError(f"`rows`, row {number}: {error}.") from None
        return list(task.answers(questions, ANSWER_TOKENS))


def _files(task: Task[Any, Any], source: Path) -> list[Path]:
    if not (files := task.find(source, "test") or task.find(source, "valid")):
        raise OnnxTrainError(f"{source} has no file named like test.csv. Give the path of one.")
    return files


def _check(
    task: Task[Any, Any], files: list[Path], spool: IO[str], skips: bool
) -> tuple[list[str], int]:
    """Copies the sound rows to the spool. Returns their columns and their number."""
    columns, count, skipped = dict[str, None](), 0, []
    notify = task.observer.notify
    for path in files:
        for record in task.question_rows(path):
            try:
                task.question(record.fields())
            except BadRowError as error:
                skipped.append(f"{path}, {record.unit} {record.number}: {error}")
                if not skips:
                    raise OnnxTrainError(f"{skipped[0]}, or pass --skip-bad-rows.") from None
                continue
            print(json.dumps(row := record.read(), default=str), file=spool)
            columns.update(dict.fromkeys(row))
            count += 1
    if skipped:
        notify(f"{len(skipped)} bad rows are left out of the output. The first is {skipped[0]}.")
    if not count:
        raise OnnxTrainError(f"{files[0]} has no rows to answer. Add some.")
    return list(columns), count


def _free_name(name: str, answer: Mapping[str, Any], columns: list[str]) -> str:
    if tidy(name) not in answer:
        return name
    while (name := f"input_{name}") in columns:
        pass
    return name
