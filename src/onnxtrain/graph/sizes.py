"""The sizes that a graph's values take for given inputs, found without running it."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.dims import Dims, dims_of, known
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import INTERNAL, bodies, made_by, nodes_for, operator_of, reads

Shape = tuple[int, ...]
_FEW = 16
"""Arithmetic on sizes has no more elements than this."""


class Sizes:
    """Binds each symbolic size where it first appears, by inferring that node on fixed shapes."""

    def __init__(self, inputs: Mapping[ir.Value, Array], opset: int) -> None:
        self._opset = opset
        self._symbols: dict[str, int] = {}
        self._shapes: dict[str, Shape] = {}
        self._contents: dict[str, Array | None] = {}
        self._makers: dict[str, ir.Node] = {}
        for value, array in inputs.items():
            self._bind(value, array.shape)
            self._contents[name_of(value)] = array if array.size <= _FEW else None

    @classmethod
    def of(cls, inputs: Iterable[ir.Value], feeds: Mapping[str, Array], opset: int) -> Self:
        return cls({v: feeds[name_of(v)] for v in inputs if v.name in feeds}, opset)

    def follow(self, nodes: Iterable[ir.Node]) -> None:
        """Values are joined by name, so the nodes may stand in for some that were followed."""
        for node in nodes:
            outputs = list(made_by([node]))
            self._makers |= dict.fromkeys(map(name_of, outputs), node)
            if any(self.shape(value) is None for value in outputs):
                inferred = self._on_fixed_shapes(node)
                for index, value in enumerate(node.outputs):
                    if value.name and self.shape(value) is None:
                        self._bind(value, _fixed(inferred, index) or self._guess(node, value))

    def shape(self, value: ir.Value) -> Shape | None:
        return self._shapes.get(name_of(value), self.resolve(dims_of(value)))

    def resolve(self, dims: Dims | None) -> Shape | None:
        if dims is None or any(isinstance(d, str) and d not in self._symbols for d in dims):
            return None
        return tuple(self._symbols[dim] if isinstance(dim, str) else dim for dim in dims)

    def bytes(self, value: ir.Value) -> float:
        return math.prod(self.shape(value) or ()) * (value.dtype.itemsize if value.dtype else 4)

    def alike(self, value: ir.Value, other: ir.Value) -> None:
        self._bind(value, self.shape(other) or ())

    def _bind(self, value: ir.Value, shape: Shape) -> None:
        self._shapes[name_of(value)] = shape
        for dim, size in zip(dims_of(value) or (), shape, strict=False):
            if isinstance(dim, str):
                self._symbols.setdefault(dim, size)

    def _guess(self, node: ir.Node, value: ir.Value) -> Shape:
        """Where only the data would tell, a result is taken to be like the largest input."""
        shapes = [self.shape(each) or () for each in reads(node) if each.const_value is None]
        largest = max(shapes, key=math.prod, default=())
        if (dims := dims_of(value)) is None:
            return largest
        like = (1,) * len(dims) + largest
        return tuple(
            dim if isinstance(dim, int) else self._symbols.get(dim, like[axis - len(dims)])
            for axis, dim in enumerate(dims)
        )

    def _on_fixed_shapes(self, node: ir.Node) -> list[Tensor]:
        if bodies(node) or node.domain == INTERNAL:
            return []
        builder = Builder(self._opset)
        inputs: list[Tensor | None] = []
        for index, value in enumerate(node.inputs):
            if value is None:
                inputs.append(None)
            elif (contents := self._known(value)) is not None:
                inputs.append(builder.constant(contents))
            else:
                shape = self.shape(value)
                fixed = None if shape is None else ir.Shape(shape)
                inputs.append(Tensor(builder, ir.val(f"x{index}", type=value.type, shape=fixed)))
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        return builder.emit(operator_of(node), inputs, len(node.outputs), **attributes)

    def _known(self, value: ir.Value) -> Array | None:
        """The contents of a small value that follows from sizes and constants."""
        if (contents := known(value)) is not None or value.const_value is not None:
            return contents
        name, shape = name_of(value), self.shape(value)
        if name not in self._contents:
            self._contents[name] = None
            node = self._makers.get(name)
            if node and shape is not None and len(shape) < 2 and math.prod(shape) <= _FEW:
                self._contents[name] = self._compute(
                    node, [v.name for v in node.outputs].index(name)
                )
        return self._contents[name]

    def _compute(self, node: ir.Node, output: int) -> Array | None:
        inputs = reads(node)
        if node.op_type in ("Shape", "Size") and (shape := self.shape(inputs[0])) is not None:
            span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return np.array(shape[span] if node.op_type == "Shape" else math.prod(shape), np.int64)
        if node.domain or bodies(node) or any(self._known(value) is None for value in inputs):
            return None
        return _evaluated(self._on_fixed_shapes(node)[output])


def _fixed(tensors: list[Tensor], index: int) -> Shape | None:
    dims = tensors[index].dims if tensors else None
    sizes = tuple(dim for dim in dims or () if isinstance(dim, int))
    return sizes if dims is not None and len(sizes) == len(dims) else None


def _evaluated(tensor: Tensor) -> Array | None:
    if tensor.known is not None:
        return tensor.known
    (node,) = nodes_for([tensor.value])
    contents = [None if value is None else repr(known(value)) for value in node.inputs]
    results = _results(repr((node.op_type, contents, list(node.attributes.values()))))
    if not results:
        try:
            results.append(evaluate(tensor))
        except Exception:  # These sizes may be ones that the model does not take.
            results.append(None)
    return results[0]


@functools.lru_cache(maxsize=1024)
def _results(computation: str) -> list[Array | None]:
    """Every layer repeats the same arithmetic."""
    return []
