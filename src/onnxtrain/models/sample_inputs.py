"""Inputs for a model that comes with none."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.models.decoder import empty_cache_length

_ROWS, _TOKENS, _PIXELS = 2, 8, 64
_LOWEST_IDS = 16


def read_inputs(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise OnnxTrainError(
            f"{path} is not an .npz of plain arrays. Write it with numpy.savez(path, **inputs)."
        ) from error


def random_inputs(
    inputs: Sequence[ir.Value], head_size: int | None, random: np.random.Generator
) -> dict[str, Array]:
    """Small ones, by each input's declared shape and by the names that exporters use."""
    return {name_of(value): _random_input(value, head_size, random) for value in inputs}


def _random_input(value: ir.Value, head_size: int | None, random: np.random.Generator) -> Array:
    name = name_of(value)
    if value.shape is None or value.dtype in (None, ir.DataType.STRING):
        raise OnnxTrainError(f'The input "{name}" cannot be made up. Pass --inputs FILE.npz.')
    assert value.dtype is not None
    rank, dtype = len(value.shape), value.dtype.numpy()
    guesses = [_ROWS, *[_TOKENS] * rank]
    if "position" in name and rank == 3:
        guesses = [3, _ROWS, _TOKENS]
    if rank == 4:
        cache = [_ROWS, 1, empty_cache_length(value), head_size or _PIXELS]
        guesses = cache if name.startswith("past") else [_ROWS, 3, _PIXELS, _PIXELS]
    shape = [
        size if isinstance(size, int) and size >= 0 else guess
        for size, guess in zip(value.shape, guesses, strict=False)
    ]
    if name == "use_cache_branch" or "type" in name:
        return np.zeros(shape, dtype)
    if "mask" in name or dtype.kind == "b":
        return np.ones(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    if value.dtype.is_floating_point():
        return np.asarray(random.normal(size=shape), dtype)
    return np.asarray(random.integers(0, _LOWEST_IDS if "ids" in name else 2, shape), dtype)
