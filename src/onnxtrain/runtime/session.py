"""Sessions that can exist by the dozen in one process."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.libraries import session_options
from onnxtrain.graph.storage import Array, past_links, read_proto
from onnxtrain.graph.walk import INTERNAL
from onnxtrain.machine import cores
from onnxtrain.ops.library import kernels
from onnxtrain.passes.inner_norms import NORMS, take_out_norms
from onnxtrain.runtime.devices import (
    CPU,
    Device,
    OutOfDeviceMemoryError,
    Resident,
    on_host,
    require_memory,
)
from onnxtrain.runtime.host_sizes import keep_sizes_on_host
from onnxtrain.runtime.profile import Profile
from onnxtrain.runtime.weights import Weight
from onnxtrain.versions import upgrade_advice

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_BFLOAT = "tensor(bfloat16)"
_TOO_NEW = "IR version|Unrecognized attribute|has input size|not a registered function"
_ARENAS = {"cpu": "cpu", "cuda": "gpu"}
_ARENA = {"initial_chunk_size_bytes": 1 << 27, "max_dead_bytes_per_chunk": 1 << 12}
"""Few regions, cut exactly, fragment least. A region's index takes 3% of its size at once."""


class Session:
    """Runs one of our graphs node by node as it is written, or a file as it would be deployed."""

    def __init__(
        self,
        model: onnx.ModelProto | Path,
        device: Device = CPU,
        edit: Callable[[ir.Model], None] | None = None,
    ) -> None:
        self.device, self._nodes, self._edit = device, {}, edit
        nodes = () if isinstance(model, Path) else _all_nodes(model.graph)
        self._ours = {node.op_type for node in nodes if node.domain == INTERNAL}
        self._kernels = kernels() if self._ours else None
        if device != CPU and isinstance(model, onnx.ModelProto):
            self._nodes = dict(_named_nodes(model.graph))
            keep_sizes_on_host(model.graph)
        self.source = model if isinstance(model, Path) else model.SerializeToString()
        self._session = session = self._load()
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self.input_names = [value.name for value in inputs]
        self.output_names = [value.name for value in outputs]
        self._opaque = {value.name for value in outputs if value.type == _BFLOAT}
        self._read_there: set[str] = set()
        self._made_there: set[str] = set()
        if device.is_gpu:
            self._read_there = _off_host(inputs, session.get_input_memory_infos())
            self._made_there = _off_host(outputs, session.get_output_memory_infos())

    def run(
        self,
        feeds: Mapping[str, Any],
        names: Sequence[str] | None = None,
        *,
        stay: Container[str] = (),
        counted_as: tuple[str, str] | None = ("model", "forward"),
    ) -> dict[str, Array]:
        """`feeds` may hold more than the graph reads. A profile counts the time for a stage.

        Outputs that may `stay` on the device come as a `Resident` if they were made there.
        """
        names = self.output_names if names is None else names
        profile = Profile.active if counted_as else None
        session = profile.copy_of(self, self._load) if profile else self._session
        began, results = time.perf_counter_ns(), None
        with contextlib.suppress(OutOfDeviceMemoryError):
            results = self._run(session, feeds, names, stay)
        if results is None:  # The arena may hold enough, in pieces of the wrong sizes.
            shrink_arena(self.device)
            results = self._run(session, feeds, names, stay)
        if profile and counted_as:
            profile.add(*counted_as, time.perf_counter_ns() - began)
        return dict(zip(names, results, strict=True))

    def left_to_cpu(self) -> dict[str, str]:
        """The operators of the nodes that the device did not take, by their first outputs."""
        parts = self._session.get_provider_graph_assignment_info() if self._nodes else []
        return {
            self._nodes[node.name]: node.op_type
            for part in parts
            if part.ep_name == CPU.provider
            for node in part.get_nodes()
            if node.name in self._nodes
        }

    def _run(
        self, session: Any, feeds: Mapping[str, Any], names: Sequence[str], stay: Container[str]
    ) -> list[Any]:
        try:
            given = {name: self._placed(name, feeds[name]) for name in self.input_names}
            if any(name in self._opaque or name in self._made_there for name in names):
                return self._run_bound(session, given, names, stay)
            return list(session.run(names, given))
        except OnnxTrainError:
            raise
        except Exception as error:
            require_memory(error, self.device)
            raise OnnxTrainError(
                f"onnxruntime could not run the model: {runtime_message(error)}\n"
                "Check the inputs' shapes and values."
            ) from error

    def _placed(self, name: str, value: Any) -> Any:
        if isinstance(value, Weight):
            return value.on(self.device).value if name in self._read_there else value.host
        if isinstance(value, Resident):
            return value.value if value.device == self.device else on_host(value)
        return value

    def _run_bound(
        self, session: Any, given: Mapping[str, Any], names: Sequence[str], stay: Container[str]
    ) -> list[Any]:
        binding, device = session.io_binding(), self.device
        for name, value in given.items():
            if isinstance(value, onnxruntime.OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, np.asarray(value, order="C"))
        there = {name for name in names if name in self._made_there and name in stay}
        for name in names:
            binding.bind_output(name, *((device.memory, device.index) if name in there else ()))
        session.run_with_iobinding(binding)
        return [
            Resident(value, device) if name in there or name in self._opaque else value.numpy()
            for name, value in zip(names, binding.get_outputs(), strict=True)
        ]

    def _load(self, profile_prefix: Path | None = None) -> onnxruntime.InferenceSession:
        source: str | bytes
        if isinstance(self.source, bytes):
            source, options = self.source, _options(self.device)
        elif relocated := past_links(self.source, self._edit):
            (source, folder), options = relocated, session_options()
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(folder))
        else:
            source, options = str(self.source), session_options()
        options.intra_op_num_threads = cores()
        if self._kernels:
            self._kernels.register(options, self._ours)
        if self._nodes:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
        try:
            return self.device.open(source, options)
        except OnnxTrainError:
            raise
        except Exception as error:  # The runtime's errors share no narrower base.
            require_memory(error, self.device)
            is_too_new = re.search(_TOO_NEW, str(error))
            raise OnnxTrainError(
                f"onnxruntime cannot load the model: {runtime_message(error)}\n"
                + (
                    upgrade_advice()
                    if is_too_new
                    else f"Check that it runs for inference on {self.device}."
                )
            ) from error


def stock_session(path: Path) -> Session:
    """A decoder as it would be deployed. Only what the CPU refuses of a GPU's build is changed."""
    nodes = read_proto(path).graph.node
    is_refused = any(n.op_type == "GroupQueryAttention" and any(n.input[NORMS]) for n in nodes)
    del nodes  # They hold the whole file.
    return Session(path, edit=take_out_norms if is_refused else None)


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g) if attribute.HasField("g") else ()


def _named_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """Each node's name and its first output. A node that has no name is given one."""
    for node in _all_nodes(graph):
        node.name = node.name or node.output[0]
        yield node.name, node.output[0]


def _off_host(values: Sequence[Any], memories: Sequence[Any]) -> set[str]:
    pairs = zip(values, memories, strict=True)
    return {value.name for value, memory in pairs if memory and memory.name != "Cpu"}


def shrink_arena(device: Device = CPU) -> None:
    """Give back to the system what the shared arena holds and nothing uses."""
    if arena := _ARENAS.get(device.kind):
        options = onnxruntime.RunOptions()
        options.add_run_config_entry(
            "memory.enable_memory_arena_shrinkage", f"{arena}:{device.index}"
        )
        _idle_session(device).run(None, {"x": np.array(True)}, options)


@functools.cache
def _idle_session(device: Device) -> onnxruntime.InferenceSession:
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> copy (bool x) => (bool y) {y = Identity(x)}'
    )
    options = _options(device)
    options.intra_op_num_threads = 1
    return device.open(model.SerializeToString(), options)


def runtime_message(error: Exception) -> str:
    """The runtime's message, without its status code and C++ source locations."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return re.sub(
        r"\S+\.(?:cc|h):\d+ (?:.*?onnxruntime::\S*\(.*?\)(?: const)? )?", "", message
    ).strip()


def _options(device: Device) -> onnxruntime.SessionOptions:
    _register_shared_arena()
    options = session_options()
    # The optimizer would merge recomputed nodes, fold dequantization and drop Dropout, and the
    # default order would dequantize every weight before the first is used.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Both of these hold buffers beyond their last use. The arena keeps freed ones warm.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    if device.is_plug_in:
        # On its shared allocator, WebGPU 0.5 gives wrong results as soon as it reuses a buffer.
        options.enable_cpu_mem_arena = False
    else:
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
