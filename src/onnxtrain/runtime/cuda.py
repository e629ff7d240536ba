"""Starting CUDA, and asking it how much memory is free."""

import contextlib
import ctypes
import functools
import io
import sys

import onnxruntime

from onnxtrain.errors import OnnxTrainError

SETTINGS = {
    "use_tf32": 0,  # Or float32 matmuls would keep only ten bits.
    # The default times every algorithm for each new shape, in as much memory as there is.
    "cudnn_conv_algo_search": "HEURISTIC",
    "cudnn_conv_use_max_workspace": 0,
}
_ARENA = {"arena_extend_strategy": 1, "max_dead_bytes_per_chunk": 1 << 12}
"""Left to double, it would take twice what it needs. This way it needs trimming at times."""


@functools.cache
def start(index: int) -> None:
    """Give the GPU one arena for all our sessions."""
    missing = _load_libraries()
    kinds, kind = onnxruntime.OrtAllocatorType, onnxruntime.OrtMemType.DEFAULT
    memory = onnxruntime.OrtMemoryInfo("Cuda", kinds.ORT_ARENA_ALLOCATOR, index, kind)
    try:
        onnxruntime.create_and_register_allocator_v2(
            "CUDAExecutionProvider", memory, {}, onnxruntime.OrtArenaCfg(_ARENA)
        )
    except Exception as error:  # The runtime's errors share no narrower base.
        if "already been registered" not in str(error):  # The host program's arena serves too.
            raise OnnxTrainError(
                f"CUDA did not start on GPU {index}: {missing or error}\nCheck the driver with "
                "nvidia-smi, and run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
            ) from error


def count() -> int:
    """Of the GPUs, or 0 if CUDA does not tell."""
    _load_libraries()
    found, cuda = ctypes.c_int(), _runtime()
    return 0 if not cuda or cuda.cudaGetDeviceCount(ctypes.byref(found)) else found.value


def free_bytes(index: int) -> int | None:
    start(index)
    free, total, cuda = ctypes.c_size_t(), ctypes.c_size_t(), _runtime()
    if (
        not cuda
        or cuda.cudaSetDevice(index)
        or cuda.cudaMemGetInfo(*map(ctypes.byref, (free, total)))
    ):
        return None
    return free.value


@functools.cache
def _runtime() -> ctypes.CDLL | None:
    major = onnxruntime.cuda_version.partition(".")[0]
    with contextlib.suppress(OSError):
        return ctypes.CDLL(
            f"cudart64_{major}" if sys.platform == "win32" else f"libcudart.so.{major}"
        )
    return None


@functools.cache
def _load_libraries() -> str:
    """Find those that pip installed. Returns the runtime's complaints, which it only prints."""
    with contextlib.redirect_stdout(io.StringIO()) as complaints:
        onnxruntime.preload_dlls()
    return complaints.getvalue().strip()
