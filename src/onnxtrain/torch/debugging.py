"""What an `ORTModule` shows of its work."""

import enum
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxtrain.files import StrPath
from onnxtrain.graph import storage


class LogLevel(enum.IntEnum):
    VERBOSE = 0
    DEVINFO = 1
    INFO = 2
    WARNING = 3
    ERROR = 4
    FATAL = 5


@dataclass(frozen=True)
class DebugOptions:
    """`INFO` prints a line for each export, and lower levels also the whole cause of a fall back.

    With `save_onnx`, each exported graph is written to `save_path` as `PREFIX_N.onnx`.
    """

    log_level: LogLevel = LogLevel.WARNING
    save_onnx: bool = False
    onnx_prefix: str = ""
    save_path: StrPath = ""


def save_export(options: DebugOptions, model: ir.Model, number: int) -> None:
    if options.save_onnx:
        name = f"{options.onnx_prefix or 'export'}_{number}.onnx"
        storage.save(model, Path(options.save_path, name))
