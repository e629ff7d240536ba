"""The releases of other packages that this one works with."""

import functools
import importlib.metadata
import warnings
from dataclasses import dataclass

from packaging.version import Version

from onnxtrain.errors import OnnxTrainError

RANGES = {
    "onnx": ("1.24", "2"),
    "onnxruntime": ("1.32", "2"),
    "torch": ("2.13", "3"),
    "transformers": ("5.27", "6"),
    "deepspeed": ("0.20", "1"),
}
"""The oldest that works, and the first that is not expected to. `pyproject.toml` says the same."""
_EXTRAS = {"torch": "torch", "transformers": "transformers", "deepspeed": "deepspeed"}
_RUNTIMES = ("", "-gpu", "-directml", "-openvino", "-qnn", "-migraphx", "-webgpu")
_DISCONTINUED = ("onnxruntime-training", "onnxruntime-training-cpu")


@dataclass(frozen=True)
class Found:
    package: str
    version: str | None

    @property
    def wanted(self) -> str:
        return ">={},<{}".format(*RANGES[self.package])

    @property
    def is_too_new(self) -> bool:
        return self._release >= Version(RANGES[self.package][1])

    @property
    def problem(self) -> str | None:
        if self.version is None:
            extra = _EXTRAS.get(self.package)
            remedy = f"the `{extra}` extra (onnxtrain[{extra}])" if extra else "it"
            return f"{self.package} is not installed. Install {remedy}."
        if self.is_too_new or self._release < Version(RANGES[self.package][0]):
            return (
                f"{self.package} {self.version} is installed, and onnxtrain needs {self.wanted}. "
                f"Run: pip install '{self.package}{self.wanted}'"
            )
        return None

    @property
    def _release(self) -> Version:
        return Version(Version(self.version or "0").base_version)


def found(package: str) -> Found:
    """Without importing it, which a wrong version may not survive."""
    names = runtimes() if package == "onnxruntime" else [package]
    return Found(package, next(filter(None, map(_version, names)), None))


def runtimes() -> list[str]:
    """The installed packages that provide `onnxruntime`. Several overwrite each other's files."""
    return list(filter(_version, [*_DISCONTINUED, *(f"onnxruntime{each}" for each in _RUNTIMES)]))


def require(package: str) -> None:
    """One that is too new may well work, and gets only a warning."""
    installed = found(package)
    if installed.problem and not installed.is_too_new:
        raise OnnxTrainError(installed.problem)
    warn_about(package)


def warn_about(package: str) -> None:
    if (installed := found(package)).version and installed.problem:
        warnings.warn(installed.problem, stacklevel=3)


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
