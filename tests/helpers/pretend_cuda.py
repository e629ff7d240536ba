"""A "cuda" that is the CPU: the graphs and the bookkeeping of a GPU, with true values.

As a script it runs the command, so that a tool can watch the graphs that CUDA would get.
"""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from onnxtrain.cli.main import main
from onnxtrain.runtime import cuda, devices, session


def pretend(patch, free=24 * 10**9):
    """Returns a running count of the bytes that have `moved`, and the `graphs` that were loaded."""
    seen = SimpleNamespace(moved=0, graphs=[], is_full=lambda: False)
    installed, opened, run = devices._installed, devices.Device.open, session.Session._run_bound
    bind, read = onnxruntime.IOBinding.bind_output, onnxruntime.OrtValue.numpy

    def open_on_cpu(device, source, options):
        seen.graphs += [source] if device.is_gpu else []
        return opened(devices.CPU, source, options)

    def copy_of(device, value):
        seen.moved += value.tensor_size_in_bytes()
        return value if value.element_type() > 15 else _copy(read(value))

    def run_bound(self, runtime, given, *others):
        if self.device.is_gpu and seen.is_full():
            raise RuntimeError("CUDA failure 2: out of memory")
        arrays = (each for each in given.values() if isinstance(each, np.ndarray))
        seen.moved += sum(each.nbytes for each in arrays) * self.device.is_gpu
        return run(self, runtime, given, *others)

    def numpy(value):
        seen.moved += value.tensor_size_in_bytes()
        return read(value).copy()

    def floats_and_indices(values, memories):
        return {each.name for each in values if each.type.startswith("tensor")}

    patch.setattr(devices, "_installed", lambda: installed() | {"cuda": "CUDAExecutionProvider"})
    patch.setattr(devices.Device, "open", open_on_cpu)
    patch.setattr(devices.Device, "copy_of", copy_of)
    patch.setattr(cuda, "free_bytes", lambda index: free)
    patch.setattr(session, "_off_host", floats_and_indices)
    patch.setattr(session, "_ARENAS", {"cuda": "cpu", "cpu": "cpu"})
    patch.setattr(session.Session, "left_to_cpu", lambda self: {})
    patch.setattr(session.Session, "_run_bound", run_bound)
    patch.setattr(onnxruntime.IOBinding, "bind_output", lambda self, name, *_: bind(self, name))
    patch.setattr(onnxruntime.OrtValue, "numpy", numpy)
    return seen


def _copy(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array.copy())


if __name__ == "__main__":
    pretend(pytest.MonkeyPatch())
    main()
