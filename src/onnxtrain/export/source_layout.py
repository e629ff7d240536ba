"""A tuned decoder in the files that its source had, so that it drops into the same app."""

from pathlib import Path

import onnx_ir as ir

from onnxtrain.data.tokenizer import NAMED_TEMPLATES
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import mapping, storage
from onnxtrain.graph.storage import tensor_of
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import LICENCES, SMALL_FILES, companions_in, copy_files

_INLINE_BYTES = 1024
"""Shape inference reads small constants, and only from the graph's own file."""
_PROTOBUF_BYTES = 2 * 10**9


def write_source(decoder: Decoder, model: ir.Model, target: Path) -> str | None:
    """Returns a notice of the source's other graphs, which are not tuned and so are left out."""
    source, root = decoder.folder.graph, decoder.folder.tokenizer
    patterns = [*LICENCES, f"{NAMED_TEMPLATES}/*.jinja", *(f"*{suffix}" for suffix in SMALL_FILES)]
    for folder in {root, source.parent}:
        copy_files(companions_in(folder, patterns), root, target)
    decoder.folder.replace_templates(target)
    graph = target / source.relative_to(root)
    graph.parent.mkdir(exist_ok=True)
    decoder.write_stops(target, graph.parent)
    _save(decoder.shipped(model), graph, source)
    others = sorted(file.name for file in source.parent.glob("*.onnx") if file != source)
    notice = f"Only {source.name} is tuned, so have the app load that. Left out: {listing(others)}."
    return notice if others else None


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
