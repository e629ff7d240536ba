"""A tuned model in the files that its source had, so that it drops into the same app."""

from pathlib import Path

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import mapping, storage
from onnxtrain.graph.storage import tensor_of
from onnxtrain.models.folder import (
    IN_SUBFOLDERS,
    LICENCES,
    SMALL_FILES,
    ModelFolder,
    companions_in,
    copy_files,
)
from onnxtrain.observer import Observer

_INLINE_BYTES = 1024
"""Shape inference reads small constants, and only from the graph's own file."""
_PROTOBUF_BYTES = 2 * 10**9


def write_source(original: ModelFolder, model: ir.Model, target: Path, observer: Observer) -> Path:
    """Returns the graph's folder. The source's other graphs are not tuned, so they are left out."""
    source, root = original.graph, original.root
    patterns = [*LICENCES, *IN_SUBFOLDERS, *(f"*{suffix}" for suffix in SMALL_FILES)]
    for folder in {root, source.parent}:
        copy_files(companions_in(folder, patterns), root, target)
    original.replace_templates(target)
    graph = target / source.relative_to(root)
    graph.parent.mkdir(exist_ok=True)
    _save(model, graph, source)
    if others := sorted(file.name for file in source.parent.glob("*.onnx") if file != source):
        observer.notify(
            f"Only {source.name} is tuned, so have the app load that. Left out: {listing(others)}."
        )
    return graph.parent


def _save(model: ir.Model, path: Path, source: Path) -> None:
    """A weight goes to the file that it came from, and a new one to the last."""
    pairs = storage.weight_places(source)
    places = dict(pairs)
    files: dict[str, list[ir.Value]] = {file: [] for _, file in pairs}
    last, inline = max(files, key=lambda file: (len(file), file), default=None), 0
    for name, value in model.graph.initializers.items():
        size = tensor_of(value).nbytes
        if file := places.get(name, last if size > _INLINE_BYTES else None):
            files[file].append(value)
        else:
            inline += size
    if inline > _PROTOBUF_BYTES:
        raise OnnxTrainError(
            f"{source} is one file, and the tuned model is too large for one. Use --format genai."
        )
    for file, values in files.items():
        (path.parent / file).parent.mkdir(parents=True, exist_ok=True)
        stored = ir.external_data.convert_tensors_to_external(
            list(map(tensor_of, values)), path.parent, file, callback=lambda *_: mapping.release()
        )
        for value, tensor in zip(values, stored, strict=True):
            value.const_value = tensor
    ir.save(model, path, format="protobuf")
