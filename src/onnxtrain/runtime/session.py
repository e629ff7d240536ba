"""Sessions that can exist by the dozen in one process."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.libraries import session_options
from onnxtrain.graph.storage import Array
from onnxtrain.machine import cores
from onnxtrain.runtime.profile import Profile

PROVIDERS = ["CPUExecutionProvider"]
_ARENA = {"initial_chunk_size_bytes": 1 << 27, "max_dead_bytes_per_chunk": 1 << 12}
"""Few regions, cut exactly, fragment least. A region's index takes 3% of its size at once."""


class Session:
    """Runs one of our graphs node by node as it is written, or a file as it would be deployed."""

    def __init__(self, model: onnx.ModelProto | Path) -> None:
        self._source = str(model) if isinstance(model, Path) else model.SerializeToString()
        self._session = self._load()
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.output_names = [value.name for value in self._session.get_outputs()]

    def run(
        self,
        feeds: Mapping[str, Any],
        names: Sequence[str] | None = None,
        *,
        counted_as: tuple[str, str] = ("model", "forward"),
    ) -> dict[str, Array]:
        """`feeds` may hold more than the graph reads. A profile counts the time for a stage."""
        names = self.output_names if names is None else names
        profile = Profile.active
        session = profile.twin(self, self._load) if profile else self._session
        began = time.perf_counter_ns()
        try:
            results = session.run(names, {name: feeds[name] for name in self.input_names})
        except Exception as error:
            raise OnnxTrainError(
                f"onnxruntime could not run the model: {runtime_message(error)}\n"
                "Check the inputs' shapes and values."
            ) from error
        if profile:
            profile.add(*counted_as, time.perf_counter_ns() - began)
        return dict(zip(names, results, strict=True))

    def _load(self, profile_prefix: Path | None = None) -> onnxruntime.InferenceSession:
        options = session_options() if isinstance(self._source, str) else _options()
        options.intra_op_num_threads = cores()
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        try:
            return onnxruntime.InferenceSession(
                self._source, options, PROVIDERS, enable_fallback=False
            )
        except Exception as error:  # The runtime's errors share no narrower base.
            raise OnnxTrainError(
                f"onnxruntime cannot load the model: {runtime_message(error)}\n"
                "Check that it runs for inference on the CPU."
            ) from error


def feedable(tensor: ir.TensorProtocol) -> Any:
    """A stored tensor in a form that a session reads without a copy."""
    if tensor.dtype.numpy().isbuiltin == 1:
        return tensor.numpy()
    if tensor.dtype.bitwidth >= 8:
        array = tensor.numpy().view(f"u{tensor.dtype.bitwidth // 8}")
    else:
        packed = (
            tensor.numpy_packed()
            if isinstance(tensor, ir.PackedTensor)
            else np.frombuffer(tensor.tobytes(), np.uint8)
        )
        # The runtime takes the address and the shape from this view, and reads only the packed
        # bytes. NumPy itself must never read it.
        shape = tensor.shape.numpy()
        strides = np.cumprod([1, *shape[:0:-1]])[::-1].tolist()
        array = np.lib.stride_tricks.as_strided(packed, shape, strides, writeable=False)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(tensor.dtype))


def runtime_message(error: Exception) -> str:
    """The runtime's message, without its status code and C++ source locations."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return re.sub(
        r"\S+\.(?:cc|h):\d+ (?:.*?onnxruntime::\S*\(.*?\)(?: const)? )?", "", message
    ).strip()


def _options() -> onnxruntime.SessionOptions:
    _register_shared_arena()
    options = session_options()
    # The optimizer would merge recomputed nodes, fold dequantization and drop Dropout, and the
    # default order would dequantize every weight before the first is used.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Both of these hold buffers beyond their last use. The arena keeps freed ones warm.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Each session has its own threads, which must not spin while another session runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


@functools.cache
def _register_shared_arena() -> None:
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    try:
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(_ARENA))
    except RuntimeError as error:
        if "already been registered" not in str(error):  # The host program's arena serves too.
            raise
