"""Parquet files, a batch of rows at a time."""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxtrain.data.records import Record, is_filled
from onnxtrain.errors import OnnxTrainError

_BATCH = 256


class ClassName(str):
    """A label that the file stores as a `number`."""

    number: int


def parquet_rows(name: Path, path: Path) -> Iterator[Record]:
    """`name` is what messages call the file."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnnxTrainError(
            f"{name} is a Parquet file. Install the `parquet` extra (onnxtrain[parquet])."
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            classes = class_names(described.get("info", {}).get("features", {}))
            batches = file.iter_batches(_BATCH, use_threads=False)
            rows = (each.to_pylist(maps_as_pydicts="strict") for each in batches)
            for number, row in enumerate(itertools.chain.from_iterable(rows), 1):
                if any(map(is_filled, row.values())):
                    yield Record(number, functools.partial(restored, row, classes), "row")
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise OnnxTrainError(
            f"{name} cannot be read as Parquet ({cause}). Save or copy the file again."
        ) from error


def class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """For each `ClassLabel` column, from the features of a Hugging Face dataset."""
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def restored(row: dict[str, Any], classes: dict[str, list[str]]) -> dict[str, Any]:
    """A row of an Arrow table, as it was before it went in."""
    row = {column: _without_nulls(value) for column, value in row.items()}
    for column, names in classes.items():
        if isinstance(number := row.get(column), int):
            row[column] = None  # A row with no label has -1.
            if 0 <= number < len(names):
                row[column] = ClassName(names[number])
                row[column].number = number
    return row


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, so each call all calls' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
