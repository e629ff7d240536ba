"""Checking what callers pass, so that a mistake is named before the runtime trips on it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float
from onnxtrain.errors import GradientError, OnnxTrainError, listing, suggestion
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.losses.objectives import SHAPED_LIKE

Names = str | Iterable[str]


def as_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def look_up(names: Iterable[str], values: Iterable[ir.Value], kind: str) -> list[ir.Value]:
    by_name = {name_of(value): value for value in values}
    names = list(names)
    _require_known(names, by_name, kind)
    return [by_name[name] for name in names]


def differentiable(names: Iterable[str], values: Iterable[ir.Value], kind: str) -> list[ir.Value]:
    found = look_up(names, values, kind)
    for value in found:
        if not is_float(value):
            raise GradientError(
                f'"{value.name}" holds {value.dtype} values, which have no gradient. '
                "To train a quantized weight, use a Module with `trainable` or `lora`."
            )
    return found


def checked_inputs(given: Mapping[str, Any], inputs: Collection[ir.Value]) -> dict[str, Array]:
    """Private copies in the model's types, since the caller may reuse its arrays."""
    _require_known(given, [name_of(value) for value in inputs], "input")
    if missing := [name_of(value) for value in inputs if value.name not in given]:
        raise OnnxTrainError(f"The model also needs these inputs: {listing(missing)}.")
    return {name_of(value): _checked(given[name_of(value)], value) for value in inputs}


def require_matching_truth(
    inputs: Iterable[ir.Value], feeds: Mapping[str, Array], outputs: Mapping[str, Array]
) -> None:
    """The graph would take any labels or target with the right number of elements."""
    for value in inputs:
        if SHAPED_LIKE in value.meta:
            name, axis = value.meta[SHAPED_LIKE]
            given, wanted = feeds[name_of(value)].shape, list(outputs[name].shape)
            if axis is not None:
                del wanted[axis]
            if [n for n in given if n != 1] != [n for n in wanted if n != 1]:
                raise OnnxTrainError(
                    f'The input "{value.name}" must have shape {tuple(wanted)} to go with the '
                    f'output "{name}", not {given}.'
                )


def checked_gradients(given: Mapping[str, Any], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """`outputs` need only have the right shapes and types."""
    _require_known(given, outputs, "output")
    gradients = {}
    for name, gradient in given.items():
        output, gradient = outputs[name], _as_array(gradient, f'The gradient of "{name}"')
        if not np.issubdtype(output.dtype, np.floating):
            raise GradientError(f'The output "{name}" holds {output.dtype}, and takes no gradient.')
        if np.shape(gradient) != output.shape:
            raise OnnxTrainError(
                f'The gradient of "{name}" has shape {np.shape(gradient)}, but that output has '
                f"shape {output.shape}."
            )
        if not np.can_cast(gradient.dtype, output.dtype, "same_kind"):
            raise OnnxTrainError(f'The gradient of "{name}" holds {gradient.dtype}, not numbers.')
        gradients[name] = np.asarray(gradient, output.dtype, order="C")
    return gradients


def _require_known(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise OnnxTrainError(f'The model has no {kind} "{name}". {suggestion(name, known)}')


def _as_array(given: Any, what: str) -> Array:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise OnnxTrainError(f"{what} is not an array ({error}). Pass a NumPy array.") from error


def _checked(given: Any, value: ir.Value) -> Any:
    if not isinstance(value.type, ir.TensorType):
        return given
    array = _as_array(given, f'The input "{value.name}"')
    dtype, dims = value.type.dtype.numpy(), dims_of(value)
    if not np.can_cast(array.dtype, dtype, "same_kind") or (
        dtype.kind in "iu" and not np.array_equal(array, array.astype(dtype))
    ):
        raise OnnxTrainError(f'The input "{value.name}" must hold {dtype}, not {array.dtype}.')
    if dims is not None and (
        len(dims) != array.ndim
        or any(isinstance(d, int) and d != size for d, size in zip(dims, array.shape, strict=True))
    ):
        wanted = ", ".join(str(dim) if isinstance(dim, int) else "any" for dim in dims)
        raise OnnxTrainError(
            f'The input "{value.name}" must have shape ({wanted}), not {array.shape}.'
        )
    return np.array(array, dtype, order="C")
