"""From what the user typed as MODEL to a model on disk."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.models.convert import converted, obstacle
from onnxtrain.models.folder import GENAI_CONFIG, ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.runtime.invalid_models import explained_if_invalid

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(
    model: str, subfolder: str | None, notify: Callable[[str], None], revision: str | None = None
) -> ModelFolder:
    """A local path wins over a Hub name.

    Safetensors are converted if they can be, and otherwise give way to an `onnx` folder.
    """
    root = Path(model).expanduser()
    if root.exists():
        path = root / (subfolder or "")
        if not path.exists():
            raise OnnxTrainError(f"{path} does not exist. Check --subfolder.")
    elif _HUB_NAME.fullmatch(model) and root.suffix != ".onnx":
        from onnxtrain.models.repository import download  # Slow, and local models never need it.

        path, revision = download(model, subfolder, revision, notify)
    else:
        raise OnnxTrainError(
            f"{model} does not exist. Give a model's folder, its .onnx file, or a Hub name "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    shipped = [*path.glob("*.onnx"), *path.glob(GENAI_CONFIG)]
    if not shipped and any(path.glob("*.safetensors")):
        if not (error := obstacle(path, model)):
            path = converted(path, notify)
        elif not any(path.glob("onnx/*.onnx")):
            raise error
    return ModelFolder(ModelFolder.at(path).graph, revision)


@contextlib.contextmanager
def located(model: StrPath, subfolder: str | None, observer: Observer) -> Iterator[ModelFolder]:
    """The model, while any fault that its being invalid causes is explained."""
    folder = locate(str(model), subfolder, observer.notify)
    with explained_if_invalid(folder.graph):
        yield folder
