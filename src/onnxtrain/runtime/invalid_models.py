"""Telling a damaged model from a fault of our own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.libraries import session_options
from onnxtrain.graph.storage import ModelLike
from onnxtrain.runtime.devices import CPU
from onnxtrain.runtime.session import runtime_message


@contextlib.contextmanager
def explained_if_invalid(model: ModelLike) -> Iterator[None]:
    """Rewrites and rules take a valid graph for granted. If one trips, the runtime is asked."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AssertionError,
        AttributeError,
    ) as error:
        if isinstance(model, onnx.ModelProto):
            source: str | bytes
            source, origin = model.SerializeToString(), "The model"
        elif isinstance(model, str | os.PathLike):
            source = origin = str(Path(model))
        else:
            raise
        if refusal := _refusal(source):
            raise OnnxTrainError(
                f"{origin} is not a valid model: {refusal}\nExport or download it again."
            ) from error
        raise


def _refusal(source: str | bytes) -> str | None:
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.strict_shape_type_inference", "1")
    try:
        CPU.open(source, options)
    except Exception as error:  # The runtime's errors share no narrower base.
        return runtime_message(error)
    return None
