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
    """For each column of a `ClassLabel` or a list of them, from a Hugging Face dataset."""
    items = {
        column: feature.get("feature", feature)
        for column, feature in features.items()
        if isinstance(feature, dict)
    }
    return {
        column: item["names"]
        for column, item in items.items()
        if isinstance(item, dict) and item.get("_type") == "ClassLabel" and "names" in item
    }


def restored(row: dict[str, Any], classes: dict[str, list[str]]) -> dict[str, Any]:
    """A row of an Arrow table, as it was before it went in."""
    row = {column: _without_nulls(value) for column, value in row.items()}
    return row | {key: _named(row[key], names) for key, names in classes.items() if key in row}


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    if not isinstance(value, int):
        return value
    if not 0 <= value < len(names):  # A row with no label has -1.
        return None
    name = ClassName(names[value])
    name.number = value
    return name


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others, so each call all calls' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
