"""Loading and saving models. External weights stay in their file, mapped read-only."""

import os
import tempfile
from collections.abc import Callable, Container
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath, move
from onnxtrain.graph import limits, mapping
from onnxtrain.graph.libraries import RULED

Array = NDArray[Any]
ModelLike = StrPath | onnx.ModelProto | ir.Model

_SINGLE_FILE_BYTES = 1 << 30  # Well under protobuf's limit of 2 GB.
_WITH_MAPS = ("ZipMap", "CastMap", "DictVectorizer")
_FETCH_AGAIN = "Download or copy it again."


def load(model: ModelLike) -> ir.Model:
    """A private copy of the model's structure, which shares weights with the source."""
    if isinstance(model, ir.Model):
        return _opened(model.clone(), None)
    if isinstance(model, onnx.ModelProto):
        return load_proto(model, None)
    if isinstance(model, str | os.PathLike):
        return load_proto(read_proto(Path(model)), Path(model))
    raise OnnxTrainError(
        f"A model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(model)}."
    )


def load_proto(proto: onnx.ModelProto, origin: Path | None) -> ir.Model:
    """As `load`, for a model that was read from `origin` without its external weights."""
    for node in proto.graph.node:
        if node.domain == "ai.onnx.ml" and node.op_type in _WITH_MAPS:
            raise OnnxTrainError(
                f"{origin or 'The model'} has a {node.op_type}, and training takes and gives only "
                'tensors. Export it without; in skl2onnx, with options={"zipmap": False}.'
            )
    try:
        if not _names_are_text(proto):
            raise ValueError("a name is not UTF-8")
        return _opened(ir.serde.deserialize_model(proto), origin)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise OnnxTrainError(
            f"{origin or 'The model'} is damaged: {cause}. {_FETCH_AGAIN}"
        ) from error


def _names_are_text(proto: onnx.ModelProto) -> bool:
    """Protobuf hands over bytes instead."""
    graph = proto.graph
    nodes = (
        name for n in graph.node for name in (n.name, n.op_type, n.domain, *n.input, *n.output)
    )
    others = [graph.name, *(each.domain for each in proto.opset_import)]
    others += [each.name for group in (graph.input, graph.output) for each in group]
    return all(isinstance(name, str) for name in [*nodes, *others])


def _opened(loaded: ir.Model, origin: Path | None) -> ir.Model:
    if origin:
        loaded.meta["origin"] = origin
    limits.require_within_limits(loaded)
    flatten(loaded, keep=RULED)
    weights = _WeightReader(origin)
    for graph in loaded.graphs():
        for value in graph.initializers.values():
            set_contents(value, weights.read(tensor_of(value)))
        for node in graph:
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, weights.read(attribute.value))
    if origin:
        loaded.meta["weight_files"] = sorted(weights.mapped)
    return loaded


def flatten(model: ir.Model, keep: Container[str] = ()) -> None:
    """Inline local functions and put the nodes in running order, so that every use shows."""
    try:
        if model.functions:
            passes.InlinePass(lambda f: f"{f.domain}.{f.name}".lstrip(".") not in keep)(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError) as error:
        raise OnnxTrainError(
            f"{model.meta.get('origin') or 'The model'} is not a valid graph: {error}"
        ) from error


def save(model: ir.Model, path: StrPath, *, external: bool = False) -> None:
    """Write the model, with its weights in `NAME.data` if asked or if they are large."""
    path = Path(path)
    size = sum(tensor_of(value).nbytes for value in model.graph.initializers.values())
    data = f"{path.name}.data" if external or size > _SINGLE_FILE_BYTES else None
    path.parent.mkdir(parents=True, exist_ok=True)
    # Writing in place would corrupt a file that this model's own weights are mapped from.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        ir.save(
            model,
            Path(scratch, path.name),
            format="protobuf",
            external_data=data,
            callback=lambda *_: mapping.release(),  # Only one weight is resident at a time.
        )
        for file in sorted(Path(scratch).iterdir(), reverse=True):
            move(file, path.parent / file.name)


def bytes_to_save(model: ir.Model) -> int:
    """The memory that `save` takes. Protobuf copies what it holds, and again to encode it."""
    sizes = [tensor_of(value).nbytes for value in model.graph.initializers.values()]
    return max(sizes, default=0) if sum(sizes) > _SINGLE_FILE_BYTES else 7 * sum(sizes) // 2


def tensor_of(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None, f"{value.name} is not a constant"
    return value.const_value


def set_contents(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    # A new type object, because a clone shares the old one with its source.
    value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())


def name_of(value: ir.Value) -> str:
    assert value.name is not None
    return value.name


def read_proto(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise OnnxTrainError(
            f"{path}: {error.strerror}. Give the path of an .onnx file."
        ) from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise OnnxTrainError(f"{path} {limits.TOO_DEEP}") from error
        proto = onnx.ModelProto()
    # The opsets are stored last, so a file that was cut between two fields lacks them.
    if not proto.HasField("graph") or not proto.opset_import:
        raise OnnxTrainError(f"{path} is truncated, or is not an ONNX model. {_FETCH_AGAIN}")
    return proto


def weight_places(path: Path) -> list[tuple[str | None, str]]:
    """Each external weight's name, and its file from the graph's own folder. Names may repeat."""
    try:
        model = ir.serde.deserialize_model(read_proto(path))
    except ir.serde.SerdeError:
        return []  # Loading it will say what is wrong.
    tensors = [value.const_value for g in model.graphs() for value in g.initializers.values()]
    tensors += [a.value for node in model.graph.all_nodes() for a in node.attributes.values()]
    external = (each for each in tensors if isinstance(each, ir.ExternalTensor))
    return [(each.name, str(each.location)) for each in external]


def past_links(
    path: Path, edit: Callable[[ir.Model], None] | None = None
) -> tuple[bytes, Path] | None:
    """The graph with its weights' true places, and their common folder, unless the path will do.

    The runtime refuses the links of a Hub cache that shares its files between repositories.
    """
    near = path.parent.resolve(), path.resolve().parent
    if not edit and all(file.resolve().parent in near for file in path.parent.iterdir()):
        return None
    model, reader = ir.from_proto(read_proto(path)), _WeightReader(path)
    stored = {
        value: (tensor, reader.locate(tensor).resolve())
        for graph in model.graphs()
        for value in graph.initializers.values()
        if isinstance(tensor := value.const_value, ir.ExternalTensor)
    }
    if edit:
        edit(model)
    if not stored:
        return edit and (ir.to_proto(model).SerializeToString(), path.parent)
    folder = Path(os.path.commonpath([place.parent for _, place in stored.values()]))
    for value, (old, place) in stored.items():
        where = place.relative_to(folder).as_posix(), old.offset, old.length
        value.const_value = ir.ExternalTensor(*where, old.dtype, shape=old.shape, name=old.name)
    return ir.to_proto(model).SerializeToString(), folder


class _WeightReader:
    """Turns stored tensors into arrays, mapping each weight file once."""

    def __init__(self, origin: Path | None) -> None:
        self._origin = origin
        self.mapped: dict[Path, Array] = {}

    def read(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            return _from_bytes(self._external_bytes(tensor), tensor)
        if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.dtype != ir.DataType.STRING:
            # One tensor that points into the parsed file would keep all of that file alive.
            return _from_bytes(np.frombuffer(tensor.tobytes(), np.uint8), tensor)
        return tensor

    def _external_bytes(self, tensor: ir.ExternalTensor) -> Array:
        path = self.locate(tensor)
        start = tensor.offset or 0
        end = start + tensor.nbytes
        try:
            size = path.stat().st_size
            if size < end:
                raise OnnxTrainError(
                    f"{path} is truncated: it has {size:,} bytes, and the weight "
                    f"{tensor.name} ends at byte {end:,}. {_FETCH_AGAIN}"
                )
            if path not in self.mapped:
                self.mapped[path] = mapping.map_file(path)
        except OSError as error:
            raise OnnxTrainError(
                f"{path}: {error.strerror}. It holds the model's weights. {_FETCH_AGAIN}"
            ) from error
        return self.mapped[path][start:end]

    def locate(self, tensor: ir.ExternalTensor) -> Path:
        if self._origin is None and not tensor.base_dir:
            raise OnnxTrainError(
                f"The weight {tensor.name} is in a separate file, and this model does not say "
                "which folder it came from. Pass the model's path instead."
            )
        folder = self._origin.parent if self._origin else Path(tensor.base_dir)
        location = PurePath(tensor.location)
        path = folder / location
        # The Hub's cache links a snapshot's files to REPOSITORY/blobs, and those to CACHE/blobs.
        repositories = [up.parent for up in path.absolute().parents if up.name == "snapshots"]
        caches = [each.parent for each in repositories if each.name.startswith("models--")]
        stores = [each / "blobs" for each in (*repositories, *caches)]
        if location.is_absolute() or not any(
            path.resolve().is_relative_to(allowed.resolve()) for allowed in [folder, *stores]
        ):
            raise OnnxTrainError(
                f"{self._origin or folder}: the weight {tensor.name} points to {location}, which "
                "lies outside the model's folder. Copy the weights into that folder."
            )
        return path


def _from_bytes(data: Array, like: ir.TensorProtocol) -> ir.TensorProtocol:
    shape = ir.Shape(like.shape.numpy())
    if data.size != like.nbytes:
        raise OnnxTrainError(f"The weight {like.name} does not fill its shape. {_FETCH_AGAIN}")
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(data, like.dtype, shape=shape, name=like.name)
    array = data.view(like.dtype.numpy()).reshape(shape.numpy())
    return ir.Tensor(np.require(array, requirements="A"), like.dtype, name=like.name)
