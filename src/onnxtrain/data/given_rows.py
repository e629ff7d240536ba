"""Rows that a program hands over, rather than a file."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxtrain.data.parquet import class_names, restored
from onnxtrain.data.sources import Split, fetched
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.observer import Observer

GivenRows = StrPath | Iterable[Mapping[str, Any]]


@contextlib.contextmanager
def as_file(
    rows: GivenRows | None,
    name: str,
    observer: Observer,
    splits: Sequence[Split] = ("test", "valid"),
) -> Iterator[str | None]:
    """A local path. Rows go into a temporary file, which messages call by the `name`.

    Of a Hub dataset, the `splits` are fetched.
    """
    if rows is None or is_path(rows):
        yield None if rows is None else fetched(str(rows), splits, observer.notify)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.jsonl")
        with path.open("w", encoding="ascii") as file:
            for number, row in numbered(rows, name):
                try:
                    print(json.dumps(dict(row), default=_plain), file=file)
                except (TypeError, ValueError) as error:
                    raise OnnxTrainError(f"`{name}`, row {number}: {error}.") from None
        observer.aliases |= {f"{path}, line": f"`{name}`, row", str(path): f"`{name}`"}
        try:
            yield str(path)
        except OnnxTrainError as error:
            error.args = (observer.aliased(str(error)),)
            raise


def is_path(rows: object) -> bool:
    return isinstance(rows, str | os.PathLike)


def numbered(rows: object, name: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    features: Any = getattr(getattr(rows, "features", None), "to_dict", dict)()  # Of a dataset.
    classes = class_names(features)
    for number, row in enumerate(
        rows if isinstance(rows, Iterable) and not is_path(rows) else [rows], 1
    ):
        if not isinstance(row, Mapping):
            raise OnnxTrainError(
                f"`{name}`, row {number}: it is a {type(row).__name__}, and not a dictionary. Pass "
                'a list of those, one split of a dataset, or a table\'s to_dict("records").'
            )
        yield number, restored(dict(row), classes) if features else row


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # Arrays, tensors and their scalars have it.
        raise TypeError(f"it holds a {type(value).__name__}. Give texts, numbers and lists")
    return value.tolist()
