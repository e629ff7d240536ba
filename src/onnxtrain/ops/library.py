"""The library of native kernels for this machine's processor, or the reason that there is none."""

import ctypes
import functools
import os
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

import onnxruntime

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.walk import INTERNAL

VARIABLE = "ONNXTRAIN_KERNELS"
INSTRUCTION_SETS = ("avx512vnni", "avx512", "avx2", "dotprod", "portable")
"""The fastest first."""
FOLDER = Path(__file__).parent / "lib"


@dataclass(frozen=True)
class Kernels:
    name: str
    """The instruction set."""
    path: Path
    functions: ctypes.CDLL

    def register(self, options: onnxruntime.SessionOptions, operators: Set[str]) -> None:
        """Give a session these of our operators, by their names without the domain."""
        for name in operators:
            options.add_session_config_entry(f"{INTERNAL}.{name}", "1")
        options.register_custom_ops_library(str(self.path))

    @property
    def wins_in_floats(self) -> bool:
        """Whether large float matmuls are known to be as fast here as the runtime's own."""
        if self.name == "avx2":  # The runtime would use wider vectors, where there are any.
            return not self.functions.onnxtrain_runs_avx512()
        return self.name in ("avx512", "avx512vnni")


def kernels() -> Kernels | None:
    found = _chosen()
    return found if isinstance(found, Kernels) else None


def absence() -> str | None:
    """Why there are no kernels."""
    found = _chosen()
    return found if isinstance(found, str) else None


def notice() -> str | None:
    """What to tell a user who has no kernels, and did not turn them off."""
    if _asked() == "off" or not (because := absence()):
        return None
    return f"Training runs on stock operators, which is slower: {because}."


def runnable() -> list[str]:
    """The instruction sets that were built and that this processor has, the fastest first."""
    return _runnable(FOLDER)


def _asked() -> str:
    return os.environ.get(VARIABLE, "").strip().lower()


def _chosen() -> Kernels | str:
    return _load(FOLDER, _asked())


@functools.cache
def _load(folder: Path, asked: str) -> Kernels | str:
    if asked == "off":
        return f"{VARIABLE} is off"
    if asked and asked not in INSTRUCTION_SETS:
        choices = listing(["off", *INSTRUCTION_SETS], 9)
        raise OnnxTrainError(f'{VARIABLE} is "{asked}". Unset it, or set it to one of: {choices}.')
    if (failure := folder / "failure.txt").exists():
        return f"the native kernels did not compile (see {failure})"
    try:
        names = _runnable(folder)
        if asked and asked not in names:
            raise OnnxTrainError(
                f"{VARIABLE} is {asked}, which this processor does not run. "
                f"Unset it, or set it to one of: {listing(['off', *names], 9)}."
            )
        return _open(folder, asked or names[0])
    except OSError as error:
        return f"the native kernels did not load ({error}). Install onnxtrain again"


def _runnable(folder: Path) -> list[str]:
    portable = _open(folder, "portable").functions
    return [name for name in INSTRUCTION_SETS if getattr(portable, f"onnxtrain_runs_{name}", int)()]


def _open(folder: Path, name: str) -> Kernels:
    for suffix in (".so", ".dylib", ".dll"):
        if (path := folder / f"{name}{suffix}").exists():
            # This handle keeps the library loaded after the last session has let go of it.
            return Kernels(name, path, ctypes.CDLL(str(path)))
    raise FileNotFoundError(f"{folder} has no library for {name}")
