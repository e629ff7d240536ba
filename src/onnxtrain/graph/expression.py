"""Graph building that reads like NumPy. Every operation appends a node to a `Builder`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.dims import Dim, Dims, dims_of, known
from onnxtrain.graph.inference import infer
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import MICROSOFT

INT64 = ir.DataType.INT64
END = np.iinfo(np.int64).max
_WIDE = 256
"""From this many columns on, transposing a matmul's left side first beats `transA`."""

_serial = itertools.count()


def new_name(stem: str) -> str:
    return f"{stem}#{next(_serial)}"


class Builder:
    """Collects nodes that belong to no graph yet. Asking twice for the same node makes it once."""

    def __init__(self, opset: int, scope: Iterable[ir.Value] = ()) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self._made: dict[Hashable, Sequence[ir.Value]] = {}
        self._measured_on: dict[str, tuple[ir.Value, int]] = {}
        for value in scope:
            self._note_sizes(value)

    def input(self, name: str, dtype: ir.DataType, *dims: Dim) -> Tensor:
        return Tensor(self, ir.val(name, dtype, dims))

    def constant(self, contents: Any, dtype: ir.DataType | None = None) -> Tensor:
        array = np.asarray(contents, None if dtype is None else dtype.numpy())
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._made:
            name = new_name("constant")
            tensor = ir.Tensor(array, name=name)
            self._made[key] = [ir.val(name, tensor.dtype, array.shape, const_value=tensor)]
        return Tensor(self, self._made[key][0])

    def emit(
        self, operator: str, inputs: Sequence[Tensor | None], outputs: int = 1, **attributes: Any
    ) -> list[Tensor]:
        """Append `Op` or `domain.Op`. Attributes that are None are left out."""
        values = [None if tensor is None else tensor.value for tensor in inputs]
        while values and values[-1] is None:
            values.pop()
        key = (operator, *values, outputs, repr(attributes))
        if key not in self._made:
            domain, _, op_type = operator.rpartition(".")
            made = [ir.Value(name=new_name(op_type)) for _ in range(outputs)]
            given = {name: value for name, value in attributes.items() if value is not None}
            node = ir.node(op_type, values, given, domain=domain, outputs=made, name=made[0].name)
            infer(node, self.opset)
            self.nodes.append(node)
            self._made[key] = made
            for value in made:
                self._note_sizes(value)
        return [Tensor(self, value) for value in self._made[key]]

    def sizes(self, *parts: Size | Sequence[int]) -> Tensor:
        """An int64 vector from integers and other such vectors."""
        vectors: list[Tensor] = []
        for dynamic, group in itertools.groupby(parts, lambda part: isinstance(part, Tensor)):
            run: list[Any] = list(group)
            vectors += run if dynamic else [self.constant(np.hstack(run), INT64)]
        return concat(vectors, 0) if vectors else self.constant([], INT64)

    def full(self, shape: Tensor, fill: float, dtype: ir.DataType) -> Tensor:
        return shape.op("ConstantOfShape", value=ir.Tensor(np.array([fill], dtype.numpy())))

    def arange(self, end: Size, start: int = 0) -> Tensor:
        limit = end.reshape() if isinstance(end, Tensor) else end
        return self.constant(start, INT64).op("Range", limit, 1)

    def measure(self, symbol: str, fallback: tuple[ir.Value, int]) -> Tensor:
        """A size at run time, read off the first value that has it: later ones may be dead."""
        value, axis = self._measured_on.setdefault(symbol, fallback)
        return Tensor(self, value).op("Shape", start=axis, end=axis + 1)

    def _note_sizes(self, value: ir.Value) -> None:
        for axis, dim in enumerate(dims_of(value) or ()):
            if isinstance(dim, str):
                self._measured_on.setdefault(dim, (value, axis))


class Tensor:
    """A value in a graph. Python numbers beside it take its type."""

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def dtype(self) -> ir.DataType:
        assert self.value.dtype is not None, f"{self.value.name} has no type"
        return self.value.dtype

    @property
    def dims(self) -> Dims | None:
        return dims_of(self.value)

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    @property
    def known(self) -> Array | None:
        """The contents, if they are few and fixed before the graph runs."""
        return known(self.value)

    @property
    def shape(self) -> Tensor:
        return self.span(None, None)

    def span(self, start: int | None, end: int | None) -> Tensor:
        """`shape[start:end]` at run time."""
        if self.rank is None:
            return self.op("Shape", start=start, end=end)
        return self.builder.sizes(*map(self.size, range(self.rank)[start:end]))

    def size(self, axis: int) -> Size:
        """One dimension: an integer if it is fixed, or else a vector of one element."""
        if self.dims is None:
            return self.span(axis, axis + 1 or None)
        dim = self.dims[axis]
        if isinstance(dim, int):
            return dim
        return self.builder.measure(dim, (self.value, axis % len(self.dims)))

    def op(self, operator: str, *others: Operand | None, **attributes: Any) -> Tensor:
        """Apply an operator to this tensor and the others."""
        inputs = [None if other is None else self.like(other) for other in others]
        return self.builder.emit(operator, [self, *inputs], **attributes)[0]

    def like(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else self.builder.constant(other, self.dtype)

    def cast(self, dtype: ir.DataType) -> Tensor:
        return self if self.dtype == dtype else self.op("Cast", to=int(dtype))

    def zeros_like(self) -> Tensor:
        return self.builder.full(self.shape, 0, self.dtype)

    def filled(self, number: float, dtype: ir.DataType | None = None) -> Tensor:
        """One number in this tensor's shape, by elementwise operators, which unpadding follows."""
        fill = self.builder.constant(number, dtype or self.dtype)
        return self.op("IsNaN").where(fill, fill)

    def reshape(self, *sizes: Size) -> Tensor:
        return self.op("Reshape", self.builder.sizes(*sizes), allowzero=1)

    def reshape_like(self, other: Tensor) -> Tensor:
        same = self.dims is not None and self.dims == other.dims
        return self if same else self.reshape(other.shape)

    def expand(self, *sizes: Size) -> Tensor:
        return self.op("Expand", self.builder.sizes(*sizes))

    def flat(self) -> Tensor:
        return self if self.rank == 1 else self.reshape(self.op("Size").unsqueeze(0))

    def rows(self, axis: int = -1) -> Tensor:
        """A matrix whose rows run over the axes before `axis`."""
        return self.op("Flatten", axis=axis)

    def transpose(self, *perm: int) -> Tensor:
        return self.op("Transpose", perm=list(perm) or None)

    def unsqueeze(self, *axes: Size) -> Tensor:
        return self.op("Unsqueeze", self.builder.sizes(*axes))

    def slice(self, axis: int, start: Size, end: Size = END) -> Tensor:
        return self.op("Slice", *map(self.builder.sizes, (start, end, axis)))

    def split(self, sizes: Sequence[Size], axis: int) -> list[Tensor]:
        if len(sizes) == 1:
            return [self]
        return self.builder.emit("Split", [self, self.builder.sizes(*sizes)], len(sizes), axis=axis)

    def sum(self, *axes: Size, keepdims: bool = True) -> Tensor:
        return self.reduce("ReduceSum", *axes, keepdims=keepdims)

    def total(self) -> Tensor:
        """The sum of every element, as a scalar."""
        return self.op("ReduceSum", keepdims=0)

    def mean(self, *axes: Size, keepdims: bool = True) -> Tensor:
        return self.reduce("ReduceMean", *axes, keepdims=keepdims)

    def reduce(self, operator: str, *axes: Size, keepdims: bool = True) -> Tensor:
        over = self.builder.sizes(*axes)
        return self.op(operator, over, keepdims=int(keepdims), noop_with_empty_axes=1)

    def scatter(self, indices: Tensor, updates: Tensor, axis: int = 0, how: str = "add") -> Tensor:
        """`ScatterElements` with a reduction, which the runtime lacks in half precision."""
        wide = ir.DataType.FLOAT if self.dtype.itemsize < 4 else self.dtype
        into, values = self.cast(wide), updates.cast(wide)
        return into.op("ScatterElements", indices, values, axis=axis, reduction=how).cast(
            self.dtype
        )

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        """Choose by this boolean tensor. One of the choices must be a tensor."""
        typed = chosen if isinstance(chosen, Tensor) else otherwise
        assert isinstance(typed, Tensor)
        return self.op("Where", typed.like(chosen), typed.like(otherwise))

    def equals(self, other: Operand) -> Tensor:
        return self.op("Equal", other)

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __add__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int | float) and other == 0 else self.op("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int | float) and other == 0 else self.op("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int | float) and other == 1 else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.op("Div", other)

    def __floordiv__(self, other: Operand) -> Tensor:
        """Division of sizes, which are never negative."""
        return self.op("Div", other)

    def __pow__(self, other: Operand) -> Tensor:
        return self.op("Sqrt") if other == 0.5 else self.op("Pow", other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Tensor:
        return self.op("Less", other)

    def __le__(self, other: Operand) -> Tensor:
        return self.op("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.op("Greater", other)

    def __ge__(self, other: Operand) -> Tensor:
        return self.op("GreaterOrEqual", other)

    def __and__(self, other: Tensor) -> Tensor:
        return self.op("And", other)

    def __or__(self, other: Tensor) -> Tensor:
        return self.op("Or", other)

    def __invert__(self) -> Tensor:
        return self.op("Not")

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.op("MatMul", other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Tensor | float
Size = Tensor | int


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else tensors[0].op("Concat", *tensors[1:], axis=axis)


def matmul(
    a: Tensor, b: Tensor, *, flip_a: bool = False, flip_b: bool = False, scale: float = 1.0
) -> Tensor:
    """`scale * a @ b` for stacks of matrices, either of which may be transposed."""
    if not (flip_a or flip_b) and scale == 1:
        return a @ b
    if flip_a and a.rank == b.rank == 2:
        columns = b.size(0 if flip_b else 1)
        if not isinstance(columns, int) or columns >= _WIDE:
            return matmul(a.transpose(1, 0), b, flip_b=flip_b, scale=scale)
    attributes = {"transA": int(flip_a), "transB": int(flip_b), "alpha": float(scale)}
    if a.rank == b.rank == 2:
        return a.op("Gemm", b, **attributes)
    if a.dtype == ir.DataType.FLOAT:
        return a.op(f"{MICROSOFT}.FusedMatMul", b, **attributes)
    a, b = (
        x.op("Einsum", equation="...ij->...ji") if flip else x
        for x, flip in ((a, flip_a), (b, flip_b))
    )
    return (a @ b) * scale


class Node:
    """A node as a rule sees it: its inputs and outputs as tensors, and its attributes."""

    def __init__(self, builder: Builder, source: ir.Node) -> None:
        self.builder = builder
        self.source = source

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs up to the first that is left out."""
        inputs = map(self.optional, range(len(self.source.inputs)))
        return [tensor for tensor in itertools.takewhile(bool, inputs) if tensor]

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self.builder, value) for value in self.source.outputs]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: attribute.value for name, attribute in self.source.attributes.items()}

    def input(self, index: int) -> Tensor:
        tensor = self.optional(index)
        assert tensor, f"{self.source.name} lacks input {index}"
        return tensor

    def optional(self, index: int) -> Tensor | None:
        value = self.source.inputs[index] if index < len(self.source.inputs) else None
        return None if value is None else Tensor(self.builder, value)

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.source.attributes.get(name)
        return default if attribute is None else attribute.value
