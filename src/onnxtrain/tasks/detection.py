"""Which task a model and its rows are for, where the user has not said."""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxtrain.data.columns import LABELS, SCORES, TEXTS
from onnxtrain.data.examples import ALL_PAIRS
from onnxtrain.data.formats import read_rows
from onnxtrain.data.preferences import SIDES
from onnxtrain.data.records import BadRowError, Columns, tidy
from onnxtrain.data.related import ANCHORS, DOCUMENTS
from onnxtrain.data.sources import Split, files_of
from onnxtrain.data.tagged import TAGS, WORDS
from onnxtrain.errors import OnnxTrainError
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.tasks import TASKS
from onnxtrain.tasks.task import Peek, task_named

_ROWS = 500
_NAMES = (*TEXTS, *LABELS, *SCORES, *ANCHORS, *DOCUMENTS, *WORDS, *TAGS, *SIDES, *ALL_PAIRS)
_SPLITS: tuple[Split, ...] = ("train", "test", "valid")
_IOB = re.compile(r"O|[BIESLU]-.+")


def detected_task(
    folder: ModelFolder,
    data: Path,
    columns: Mapping[str, str],
    encoding: str | None,
    notify: Callable[[str], None],
) -> str:
    """The model's usual task, unless the rows can only be for another.

    Rows that are for none get their error from the usual task's reader, which names the choices.
    """
    is_decoder = folder.kind == "decoder"
    usual, named = (
        "causal-lm" if is_decoder else "classify",
        {k: tidy(v) for k, v in columns.items()},
    )
    rows = [] if folder.kind == "images" else _first_rows(data, [*named.values()], encoding)
    if not rows:
        return usual
    peek = Peek(rows, named)
    kinds = {name: task_named(name) for name in TASKS}
    found = [
        n for n, k in kinds.items() if (k.opens is Decoder) == is_decoder and k.recognises(peek)
    ]
    if len(found) > 1:
        choices = " or ".join(f"--task {name}" for name in found)
        raise OnnxTrainError(f"The rows of {data} suit more than one task. Pass {choices}.")
    if found:
        notify(f"By the rows' columns, the task is {found[0]}.")
    elif is_decoder and peek.has(SIDES[:1], SIDES[1:]) and "completion_column" not in named:
        notify(
            'The task is causal-lm. To learn from "chosen" and "rejected", pass --task preference.'
        )
    return found[0] if found else usual


def _first_rows(data: Path, named: list[str], encoding: str | None) -> list[dict[str, Any]]:
    def read(path: Path, *, tagged: bool) -> list[dict[str, Any]]:
        rows, columns = [], Columns([*named, *_NAMES], "", tagged=tagged)
        with contextlib.suppress(OnnxTrainError):
            records = read_rows(path, columns, lambda _: None, encoding=encoding)
            for record in itertools.islice(records, _ROWS):
                with contextlib.suppress(BadRowError):
                    rows.append(record.fields())
        return rows

    files = next(filter(None, (files_of(data, split) for split in _SPLITS)), [])
    if not files or not files[0].is_file():  # A pipe can be read only once.
        return []
    # Any file of two columns could pass for CoNLL, but for its tags.
    if files[0].suffix.lower() in (".txt", ".tsv"):
        rows = read(files[0], tagged=True)
        tags = {str(tag) for row in rows for tag in row.get("tags") or ()}
        if len(tags) > 1 and all(map(_IOB.fullmatch, tags)):
            return rows
    return read(files[0], tagged=False)
