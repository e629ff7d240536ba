"""The model that blocks add their nodes to."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxtrain.autodiff.custom import load_library
from onnxtrain.compat import graphs
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph import storage
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.storage import Array

_serial = itertools.count(1)


@dataclass(frozen=True)
class Base:
    model: onnx.ModelProto
    path: Path | None
    """Weights in a separate file lie beside it."""

    def loaded(self) -> ir.Model:
        return storage.load_proto(self.model, self.path)

    def described(self, name: str) -> onnx.ValueInfoProto:
        """A copy of any tensor's type and shape."""
        graph = self.model.graph
        for value in [*graph.input, *graph.output]:
            if value.name == name and value.type.tensor_type.HasField("shape"):
                return copy.deepcopy(value)
        model = self.loaded()
        graphs.choose_outputs(model.graph, [name])
        graphs.describe_outputs(model)
        return ir.serde.serialize_value(model.graph.outputs[0])

    def has(self, name: str) -> bool:
        graph = self.model.graph
        given: list[Any] = [*graph.input, *graph.initializer]
        named = any(each.name == name for each in given)
        return named or any(name in node.output for node in graph.node)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Append `Op` or `domain.Op`, and return its output's name."""
        domain, _, op_type = operator.rpartition(".")
        output = self.new_name(f"{op_type.lower()}_output")
        name = self.new_name(op_type)
        self.model.graph.node.append(
            onnx.helper.make_node(op_type, inputs, [output], name, None, domain, **attributes)
        )
        if domain and all(each.domain != domain for each in self.model.opset_import):
            self.model.opset_import.add(domain=domain, version=2)
        return output

    def weight(self, stem: str, contents: Array) -> str:
        name = self.new_name(stem)
        self.model.graph.initializer.append(onnx.numpy_helper.from_array(contents, name))
        return name

    def new_name(self, stem: str) -> str:
        """The model may have been built from blocks before, by another process."""
        return next(name for n in _serial if not self.has(name := f"onnx::{stem}::{n}"))


_current: ContextVar[Base | None] = ContextVar("base", default=None)


def current() -> Base:
    if (found := _current.get()) is None:
        raise OnnxTrainError("Call a block inside `with onnxblock.base(model)` or `empty_base()`.")
    return found


@contextlib.contextmanager
def base(model: onnx.ModelProto, model_path: StrPath | None = None) -> Iterator[Base]:
    """Blocks build on a copy. `model_path` is needed if the weights were not loaded with it."""
    if not isinstance(model, onnx.ModelProto):
        raise OnnxTrainError(f"A base is an onnx.ModelProto, not {type(model)}.")
    token = _current.set(Base(copy.deepcopy(model), Path(model_path) if model_path else None))
    try:
        yield current()
    finally:
        _current.reset(token)


def empty_base(opset_version: int | None = None) -> AbstractContextManager[Base]:
    opsets = [onnx.helper.make_opsetid("", opset_version or OPSET)]
    graph = onnx.GraphProto(name="graph")
    return base(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10))


@contextlib.contextmanager
def custom_op_library(custom_op_library_path: StrPath) -> Iterator[None]:
    """The library stays loaded afterwards, since a module needs it too."""
    load_library(custom_op_library_path)
    yield
