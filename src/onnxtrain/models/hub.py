"""From what the user typed as MODEL to a model on disk."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.models.convert import converted, obstacle
from onnxtrain.models.folder import GENAI_CONFIG, ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.runtime.invalid_models import explained_if_invalid

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")


def locate(model: str, subfolder: str | None, notify: Callable[[str], None]) -> ModelFolder:
    """A local path wins over a Hub name.

    Safetensors are converted if they can be, and otherwise give way to an `onnx` folder.
    """
    root = Path(model).expanduser()
    if root.exists():
        path = root / (subfolder or "")
        if not path.exists():
            raise OnnxTrainError(f"{path} does not exist. Check --subfolder.")
    elif _HUB_NAME.fullmatch(model) and root.suffix != ".onnx":
        path = _download(model, subfolder, notify)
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
    return ModelFolder.at(path)


def files_to_fetch(name: str, files: list[str], subfolder: str | None) -> tuple[str, list[str]]:
    """Where the model lies in a repository, and the files that it needs."""
    paths = [PurePosixPath(file) for file in files]
    genai = [path.parent for path in paths if path.name == GENAI_CONFIG]
    chosen = PurePosixPath((subfolder or "").strip("/"))
    at_root = any(len(p.parts) == 1 and p.suffix in (".onnx", ".safetensors") for p in paths)
    if not subfolder and not at_root:
        if len(genai) > 1:
            folders = listing(map(str, genai), 12)
            raise OnnxTrainError(
                f"{name} holds several models. Pass --subfolder, one of: {folders}."
            )
        chosen = genai[0] if genai else PurePosixPath("onnx")
    folder = chosen.parent if chosen.suffix == ".onnx" else chosen
    inside = [path for path in paths if path.parent == folder]
    graphs = [path for path in inside if path.suffix == ".onnx"]
    if folder not in genai:
        wanted = chosen if chosen.suffix == ".onnx" else folder / "model.onnx"
        graphs = [wanted] if wanted in graphs or chosen.suffix == ".onnx" else graphs
        if len(graphs) > 1:
            options = listing(map(str, graphs), 12)
            raise OnnxTrainError(
                f"{name} holds several models. Pass --subfolder, one of: {options}."
            )
    # External weights are named after their graph by convention only, so a genai folder goes whole.
    weights = [
        p for p in inside if folder in genai or any(p.name.startswith(g.name) for g in graphs)
    ]
    weights = weights or [path for path in inside if path.suffix == ".safetensors"]
    if not weights:
        places = sorted({str(p.parent) for p in paths if p.suffix == ".onnx"})
        remedy = (
            f"Pass --subfolder, one of: {listing(places)}." if places else "Choose another model."
        )
        raise OnnxTrainError(f"{name} has no ONNX model or safetensors in {chosen}. {remedy}")
    small = [p for p in paths if p.parent in (folder, folder.parent) and p.suffix in _SMALL_FILES]
    return str(chosen), sorted({str(path) for path in [*weights, *small]})


def _download(name: str, subfolder: str | None, notify: Callable[[str], None]) -> Path:
    import huggingface_hub  # Slow to import, and local models never need it.
    from huggingface_hub import errors

    try:
        files = huggingface_hub.list_repo_files(name)
        place, wanted = files_to_fetch(name, files, subfolder)
        if place == "." and any(file.endswith(".safetensors") for file in wanted):
            root = Path(huggingface_hub.snapshot_download(name, allow_patterns=["config.json"]))
            if refusal := obstacle(root, name):
                if not any(file.endswith(".onnx") for file in files):
                    raise refusal
                place, wanted = files_to_fetch(name, files, "onnx")
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted), place)
    except OnnxTrainError:
        raise
    except Exception as error:  # The client's network errors share no narrower base.
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        try:
            cached = Path(huggingface_hub.snapshot_download(name, local_files_only=True))
        except errors.IncompleteSnapshotError as partial:
            cached = Path(partial.snapshot_path)
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            raise OnnxTrainError(
                f"{name} is not a local path, and cannot be fetched from the Hub: {cause}\n"
                "Check the name and the network. A gated model needs `hf auth login`."
            ) from error
    notify(f"The Hub did not answer ({cause}), so the cached copy of {name} is used.")
    present = [file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file()]
    return cached / files_to_fetch(name, present, subfolder)[0]


@contextlib.contextmanager
def located(model: StrPath, subfolder: str | None, observer: Observer) -> Iterator[ModelFolder]:
    """The model, while any fault that its being invalid causes is explained."""
    folder = locate(str(model), subfolder, observer.notify)
    with explained_if_invalid(folder.graph):
        yield folder
