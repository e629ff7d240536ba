"""Train ONNX models as they were shipped, on the stock onnxruntime.

`__init__.pyi` lists the public names. Each is imported on first use, so that `--help` is quick.
"""

from importlib.metadata import version as _version

import lazy_loader as _lazy_loader

from onnxtrain import versions as _versions

# A wrong version may break the imports. This is not an error, so that `doctor` can run.
_versions.warn_about("onnx")
_versions.warn_about("onnxruntime")

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__version__ = _version("onnxtrain")
