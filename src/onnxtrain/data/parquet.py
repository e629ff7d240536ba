"""Parquet files, a batch of rows at a time."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from onnxtrain.data.records import Record
from onnxtrain.errors import OnnxTrainError

_BATCH = 256


def parquet_rows(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnnxTrainError(
            f"{path} is a Parquet file. Install the `parquet` extra (onnxtrain[parquet])."
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = (each.to_pylist() for each in file.iter_batches(_BATCH, use_threads=False))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                if any(value not in (None, "") for value in row.values()):
                    yield Record(number, functools.partial(dict, row), "row")
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise OnnxTrainError(
            f"{path} cannot be read as Parquet ({cause}). Save or copy the file again."
        ) from error
