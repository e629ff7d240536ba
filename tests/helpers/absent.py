"""Where only the core is installed, a test that reaches for PyTorch or its like is skipped."""

import importlib.util
import os
import sys
import types

import pytest

_PACKAGES = ("torch", "torch.nn", "transformers", "onnxruntime_genai")


class _Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        pytest.skip(f"needs {self.__name__}", allow_module_level=True)


if os.environ.get("CORE_ONLY"):
    assert importlib.util.find_spec("torch") is None, "The core's environment has PyTorch."
    sys.modules.update({name: _Absent(name) for name in _PACKAGES})
