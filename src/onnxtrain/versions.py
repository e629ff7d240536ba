"""The releases of other packages that this one works with."""

import functools
import importlib.metadata
import warnings
from dataclasses import dataclass

from packaging.version import Version

from onnxtrain.errors import OnnxTrainError

RANGES = {
    "onnx": ("1.19", "2"),
    "onnxruntime": ("1.24", "2"),
    "torch": ("2.13", "3"),
    "transformers": ("5.27", "6"),
    "deepspeed": ("0.20", "1"),
}
"""The oldest that works, and the first that is not expected to. `pyproject.toml` says the same."""
TESTED_RUNTIME = "1.32"
"""It has every operator that has a rule."""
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


@functools.cache
def has_older_runtime() -> bool:
    """Whether some kernels may be missing, or compute otherwise than the rules expect."""
    return Version(importlib.import_module("onnxruntime").__version__) < Version(TESTED_RUNTIME)


def upgrade_advice() -> str:
    """For a model that the runtime does not understand."""
    runtime, name = found("onnxruntime"), next(iter(runtimes()[::-1]), "onnxruntime")
    if not has_older_runtime():
        return f"Upgrade {name} from {runtime.version}, or export the model for that version."
    return (
        f"{name} {runtime.version} is installed, and today's models may need {TESTED_RUNTIME}. "
        f"Run pip install --upgrade {name} onnx, or export the model for {runtime.version}."
    )


def clash() -> str | None:
    """How to mend it, if onnxtrain's own requirement has written over another build."""
    names = runtimes()
    others = [name for name in names if name not in ("onnxruntime", *_DISCONTINUED)]
    if "onnxruntime" not in names or not others:
        return None
    if getattr(importlib.import_module("onnxruntime"), "package_name", "") in others:
        return None
    return (
        f"onnxruntime has replaced the files of {others[0]}, so its devices are gone. To mend it, "
        f"run: pip install --force-reinstall --no-deps {others[0]}=={_version(others[0])}"
    )


def require(package: str) -> None:
    """One that is too new may well work, and gets only a warning."""
    installed = found(package)
    if installed.problem and not installed.is_too_new:
        raise OnnxTrainError(installed.problem)
    warn_about(package)


def warn_about(package: str) -> None:
    if (installed := found(package)).version and installed.problem:
        warnings.warn(installed.problem, stacklevel=3)
    if package == "onnxruntime" and (mending := clash()):
        warnings.warn(mending, stacklevel=3)


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
