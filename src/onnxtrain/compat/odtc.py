"""The old runtime's checkpoint: a FlatBuffer tagged ODTC, with large tensors in `NAME.data`."""

import contextlib
import functools
import importlib
import math
import struct
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_file
from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array

Property = int | float | str

VERSION = 2
INLINE_BYTES = 1800 << 20
"""A FlatBuffer ends at 2 GB. Beyond this much, tensors go into the second file."""
_TAG, _GROUP = b"ODTC", "group0"
_CLASSES = "ort_flatbuffers_py"
_KINDS: dict[str, type] = {"Int": int, "Float": float, "String": str}


@dataclass
class OptimizerState:
    step: int
    learning_rate: float
    moments: dict[str, list[Array]]


@dataclass
class Contents:
    """A nominal checkpoint has the parameters' names and types, but no values."""

    trainable: dict[str, Array]
    frozen: dict[str, Array]
    optimizer: OptimizerState | None = None
    properties: dict[str, Property] = field(default_factory=dict)
    is_nominal: bool = False


def read(path: Path) -> Contents:
    try:
        stored = _Bounded(path.read_bytes())
    except OSError as error:
        raise OnnxTrainError(f"{path}: {error.strerror}. Give a checkpoint's path.") from error
    if len(stored) >= 8 and stored[4:8] != _TAG:
        raise OnnxTrainError(
            f"{path} is not a checkpoint of onnxruntime-training: it lacks the tag ODTC. "
            "Give the file that generate_artifacts or save_checkpoint wrote."
        )
    try:
        return _Reader(path).contents(_schema("Checkpoint").Checkpoint.GetRootAs(stored))
    except (struct.error, IndexError, ValueError, TypeError, AttributeError) as error:
        raise OnnxTrainError(f"{path} is truncated or damaged. Restore the file.") from error


def write(path: Path, contents: Contents) -> None:
    moments = contents.optimizer.moments.values() if contents.optimizer else []
    groups = [contents.trainable.values(), contents.frozen.values(), *moments]
    is_large = sum(array.nbytes for group in groups for array in group) > INLINE_BYTES
    with contextlib.ExitStack() as stack:
        main = stack.enter_context(new_file(path))
        data = stack.enter_context(new_file(_data_file(path))) if is_large else None
        main.write(_Writer(None if contents.is_nominal else data).checkpoint(contents))


class _Bounded(bytes):
    """The library would cut a string short where the file ends."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop > len(self):
            raise IndexError
        return super().__getitem__(key)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._nominal = path, False

    def contents(self, root: Any) -> Contents:
        if not 0 < root.Version() <= VERSION:
            raise OnnxTrainError(
                f"{self._path} has checkpoint version {root.Version()}, and only those up to "
                f"{VERSION} can be read. Restore the file, or upgrade onnxtrain."
            )
        state, bag = root.ModuleState(), root.PropertyBag()
        self._nominal = state.IsNominalState()
        trainable, frozen = (
            dict(map(self._tensor, _each(state, name)))
            for name in ("RequiresGradParams", "FrozenParams")
        )
        properties = {
            each.Name().decode(): each.Value().decode() if kind == "String" else each.Value()
            for kind in (_KINDS if bag else ())
            for each in _each(bag, f"{kind}s")
        }
        optimizer = next(map(self._optimizer, _each(root, "OptimizerGroups")), None)
        return Contents(trainable, frozen, optimizer, properties, self._nominal)

    def _optimizer(self, group: Any) -> OptimizerState:
        moments = {}
        for each in _each(group, "OptimizerStates"):
            named = dict(map(self._tensor, _each(each, "Momentums")))
            moments[each.ParamName().decode()] = [named[name] for name in sorted(named)]
        return OptimizerState(group.Step(), group.InitialLearningRate(), moments)

    def _tensor(self, tensor: Any) -> tuple[str, Array]:
        name, dtype = tensor.Name().decode(), ir.DataType(tensor.DataType()).numpy()
        if self._nominal:
            return name, np.zeros(0, dtype)
        shape = list(_each(tensor, "Dims"))
        size = math.prod(shape) * dtype.itemsize
        if (offset := tensor.ExternalDataOffset()) < 0:
            raw = np.array(tensor.RawDataAsNumpy() if tensor.RawDataLength() else [], np.uint8)
        else:
            raw = self._external(offset, size)
        if raw.size != size or min(shape, default=0) < 0:
            raise ValueError(name)
        return name, raw.view(dtype).reshape(shape)

    def _external(self, offset: int, size: int) -> Array:
        path = _data_file(self._path)
        if not path.is_file() or path.stat().st_size < offset + size:
            raise OnnxTrainError(
                f"{path} holds the checkpoint's weights, and is missing or truncated. Restore it."
            )
        return np.fromfile(path, np.uint8, size, offset=offset)


class _Writer:
    def __init__(self, data: BinaryIO | None) -> None:
        self._builder, self._data = flatbuffers.Builder(), data

    def checkpoint(self, contents: Contents) -> memoryview:
        def tensors(arrays: Mapping[str, Array]) -> int:
            empty = {name: np.zeros(0, array.dtype) for name, array in arrays.items()}
            chosen = empty if contents.is_nominal else arrays
            return self._vector(self._tensor(*pair) for pair in chosen.items())

        state = self._table(
            "ModuleState",
            RequiresGradParams=tensors(contents.trainable),
            FrozenParams=tensors(contents.frozen),
            IsNominalState=contents.is_nominal,
            HasExternalData=self._data is not None,
        )
        groups = self._vector(map(self._optimizer, filter(None, [contents.optimizer])))
        kinds = {f"{kind}s": self._properties(kind, contents.properties) for kind in _KINDS}
        root = self._table(
            "Checkpoint",
            Version=VERSION,
            ModuleState=state,
            OptimizerGroups=groups,
            PropertyBag=self._table("PropertyBag", **kinds),
        )
        self._builder.Finish(root, _TAG)
        return memoryview(self._builder.Bytes)[self._builder.Head() :]

    def _optimizer(self, state: OptimizerState) -> int:
        each = (
            self._table(
                "ParameterOptimizerState",
                ParamName=name,
                Momentums=self._vector(self._tensor(f"momentum{i}", a) for i, a in enumerate(own)),
            )
            for name, own in state.moments.items()
        )
        return self._table(
            "OptimizerGroup",
            GroupName=_GROUP,
            Step=state.step,
            InitialLearningRate=state.learning_rate,
            OptimizerStates=self._vector(each),
        )

    def _properties(self, kind: str, properties: Mapping[str, Property]) -> int:
        chosen = {name: v for name, v in properties.items() if isinstance(v, _KINDS[kind])}
        return self._vector(
            self._table(f"{kind}Property", Name=n, Value=v) for n, v in chosen.items()
        )

    def _tensor(self, name: str, array: Array) -> int:
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self._data is None:
            place = {"RawData": self._builder.CreateNumpyVector(raw)}
        else:
            self._data.write(bytes(-self._data.tell() % 8))
            place = {"ExternalDataOffset": self._data.tell()}
            self._data.write(raw.data)
            mapping.release()
        dims = self._builder.CreateNumpyVector(np.array(array.shape, np.int64))
        dtype = int(ir.DataType.from_numpy(array.dtype))
        return self._table("Tensor", Name=name, Dims=dims, DataType=dtype, **place)

    def _table(self, kind: str, **fields: Any) -> int:
        builder, schema = self._builder, _schema(kind)
        made = {n: builder.CreateString(v) if isinstance(v, str) else v for n, v in fields.items()}
        schema.Start(builder)
        for name, value in made.items():
            getattr(schema, f"Add{name}")(builder, value)
        return int(schema.End(builder))

    def _vector(self, tables: Iterable[int]) -> int:
        offsets = list(tables)
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())


def _each(table: Any, vector: str) -> Iterator[Any]:
    item: Callable[[int], Any] = getattr(table, vector)
    return map(item, range(getattr(table, f"{vector}Length")()))


@functools.cache
def _schema(table: str) -> Any:
    """The stock wheel still ships the generated classes, which import each other from the top.

    The package that holds them is passed over, since it would import PyTorch.
    """
    if _CLASSES not in sys.modules:
        folder = Path(onnxruntime.__file__).parent / "tools/ort_format_model" / _CLASSES
        sys.modules[_CLASSES] = package = types.ModuleType(_CLASSES)
        package.__path__ = [str(folder)]
    return importlib.import_module(f"{_CLASSES}.fbs.{table}")


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
