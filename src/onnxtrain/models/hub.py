"""From what the user typed as MODEL to a model on disk."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxtrain.data.repository import HUB_NAME, download
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.models.convert import converted, obstacle
from onnxtrain.models.folder import GENAI_CONFIG, ModelFolder, card_of
from onnxtrain.models.repository import ModelFiles
from onnxtrain.observer import Observer
from onnxtrain.runtime.invalid_models import explained_if_invalid


def locate(
    model: str, subfolder: str | None, notify: Callable[[str], None], revision: str | None = None
) -> ModelFolder:
    """A local path wins over a Hub name.

    Safetensors are converted if they can be, and otherwise give way to an `onnx` folder.
    """
    root = Path(model).expanduser()
    if root.exists():
        path = root / (subfolder or "")
        if revision:
            raise OnnxTrainError(f"{model} is a local path, and only a Hub model has a --revision.")
        if not path.exists():
            raise OnnxTrainError(f"{path} does not exist. Check --subfolder.")
    elif HUB_NAME.fullmatch(model) and root.suffix != ".onnx":
        path, revision = download(
            model, "model", revision, lambda found: ModelFiles(found).fetch(subfolder), notify
        )
    else:
        raise OnnxTrainError(
            f"{model} does not exist. Give a model's folder, its .onnx file, or a Hub name "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    card = card_of(path)
    shipped = [*path.glob("*.onnx"), *path.glob(GENAI_CONFIG)]
    if not shipped and any(path.glob("*.safetensors")):
        if not (error := obstacle(path, model)):
            path = converted(path, notify)
        elif not any(path.glob("onnx/*.onnx")):
            raise error
    return ModelFolder(ModelFolder.at(path).graph, revision, card)


@contextlib.contextmanager
def located(model: StrPath, subfolder: str | None, observer: Observer) -> Iterator[ModelFolder]:
    """The model, while any fault that its being invalid causes is explained."""
    folder = locate(str(model), subfolder, observer.notify)
    with explained_if_invalid(folder.graph):
        yield folder
