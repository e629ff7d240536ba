"""What loading and running must know of users' own operators."""

from pathlib import Path

import onnxruntime

LIBRARIES: list[Path] = []
RULED: set[str] = set()
"""Operators with a user's rule. A function of that name is not inlined on loading."""


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Faults arrive as exceptions.
    for library in LIBRARIES:
        options.register_custom_ops_library(str(library))
    return options
