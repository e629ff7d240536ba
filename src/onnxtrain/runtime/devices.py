"""Execution providers by their short names, and values that lie in their memory."""

import contextlib
import functools
import importlib
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array
from onnxtrain.runtime import cuda

_SUFFIX = "ExecutionProvider"
_PLUGINS = {"webgpu": "onnxruntime_ep_webgpu"}
_MEMORIES = {"cuda": "cuda", "tensorrt": "cuda", "webgpu": "webgpu"}
"""The runtime's name for a provider's memory. Any other provider is handed arrays on the host."""
_OUT_OF_MEMORY = "out.?of.?(device.)?memory|failed to allocate|available memory of|alloc_failed"
_REMEDIES = {
    "cuda": "Run pip install 'onnxruntime-gpu[cuda,cudnn]'",
    "tensorrt": "Install onnxruntime-gpu",
    "webgpu": "Install the `webgpu` extra (onnxtrain[webgpu]) on a machine with a GPU",
}


@dataclass(frozen=True)
class Device:
    kind: str
    provider: str
    index: int = 0

    @property
    def memory(self) -> str | None:
        return _MEMORIES.get(self.kind)

    @property
    def is_gpu(self) -> bool:
        """Whether values can stay in its memory from one session to the next."""
        return self.memory is not None

    @property
    def is_plug_in(self) -> bool:
        """Whether its provider is a package of its own, released apart from the runtime."""
        return self.kind in _PLUGINS

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    def free_bytes(self) -> int | None:
        """What this process may still take of the device's own memory, if the device tells."""
        return cuda.free_bytes(self.index) if self.memory == "cuda" else None

    def open(self, source: str | bytes, options: Any) -> onnxruntime.InferenceSession:
        """A session that runs what it can here, and the rest on the CPU."""
        if self.is_plug_in and (plugged := _plugged(self.provider)):
            options.add_provider_for_devices([plugged[self.index]], {})
            return onnxruntime.InferenceSession(source, options, enable_fallback=False)
        settings: dict[str, Any] = {"device_id": self.index} if self.index else {}
        if self.memory == "cuda":
            cuda.start(self.index)
        if self.kind == "cuda":
            settings |= cuda.SETTINGS
        providers = [(self.provider, settings), *([CPU.provider] if self != CPU else [])]
        session = onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)
        if self.provider not in session.get_providers():  # The runtime itself only logs this.
            raise OnnxTrainError(
                f"{self.provider} is installed, but did not start. Check its driver and libraries."
            )
        return session

    def copy_of(self, value: onnxruntime.OrtValue) -> onnxruntime.OrtValue:
        blank = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        there = blank(value.shape(), value.element_type(), self.memory, self.index)
        if self.is_plug_in:
            onnxruntime.copy_tensors([value], [there])
        else:
            there.update_inplace(value)
        return there


CPU = Device("cpu", f"CPU{_SUFFIX}")


def available() -> dict[str, str]:
    """The provider of each kind of device, plug-ins included."""
    for kind in _PLUGINS:
        _register(kind)
    return _installed()


def device_named(name: str) -> Device:
    """From `cpu`, `cuda:1` and the like. Under torchrun, `cuda` is the rank's own."""
    found = re.fullmatch(r"([a-z]+)(?::(\d{1,4}))?", str(name).strip().lower())
    kind = found[1] if found else name
    installed = available() if kind in _PLUGINS else _installed()
    if found is None or kind not in installed:
        known = kind in map(_kind_of, onnxruntime.get_all_providers())
        remedy = _REMEDIES.get(kind, "Install a build of onnxruntime that has it")
        raise OnnxTrainError(
            f'This onnxruntime has no device "{name}". '
            + (f"{remedy}, or use" if known else "Use")
            + f" one of: {listing(installed)}."
        )
    own = os.environ.get("LOCAL_RANK", "0") if kind == "cuda" else "0"
    device = Device(kind, installed[kind], int(found[2] or own))
    count = 1 if kind == "cpu" else len(_plugged(device.provider)) if kind in _PLUGINS else 0
    count = cuda.count() if device.memory == "cuda" else count
    if 0 < count <= device.index:
        raise OnnxTrainError(f'There is no device "{name}". The last is {kind}:{count - 1}.')
    return device


@dataclass(frozen=True)
class Resident:
    """A tensor that the runtime holds: on a device, or in a type that NumPy lacks."""

    value: onnxruntime.OrtValue
    device: Device

    @property
    def nbytes(self) -> int:
        return int(self.value.tensor_size_in_bytes())

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType(self.value.element_type())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape())


class OutOfDeviceMemoryError(OnnxTrainError):
    """Raised before anything that training keeps has changed."""


def require_memory(error: Exception, device: Device) -> None:
    """Raise a clear error if this one says that the device is full."""
    if device != CPU and re.search(_OUT_OF_MEMORY, str(error), re.IGNORECASE):
        raise OutOfDeviceMemoryError(
            f"{device} has run out of memory. Use smaller batches, or leave a part of the model to "
            f"the CPU. For finetune: --device {device},cpu --max-memory {device}=SIZE --resume"
        ) from error


def on_host(value: Any) -> Array:
    result: Array = np.asarray(value.value.numpy()) if isinstance(value, Resident) else value
    return result


def upload(value: Any, device: Device) -> Resident:
    """From an array, or from the runtime's view of one."""
    if isinstance(value, np.ndarray):
        value = onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
    try:
        return Resident(device.copy_of(value), device)
    except RuntimeError as error:
        require_memory(error, device)
        raise


def _installed() -> dict[str, str]:
    providers = {_kind_of(each): each for each in onnxruntime.get_available_providers()}
    providers.pop("azure", None)  # It calls a service, and has no kernels.
    return {
        kind: provider
        for kind, provider in providers.items()
        # A plug-in is listed even where it has found no hardware.
        if kind not in _PLUGINS or _plugged(provider)
    }


def _kind_of(provider: str) -> str:
    return provider.removesuffix(_SUFFIX).lower()


def _plugged(provider: str) -> list[Any]:
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider]


@functools.cache
def _register(kind: str) -> None:
    with contextlib.suppress(ImportError):
        plugin = importlib.import_module(_PLUGINS[kind])
        if plugin.get_ep_name() not in onnxruntime.get_available_providers():
            onnxruntime.register_execution_provider_library(kind, plugin.get_library_path())
