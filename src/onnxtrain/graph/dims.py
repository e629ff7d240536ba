"""Symbolic sizes. Two dimensions share a symbol only if the graph proves them equal."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.storage import Array

Dim = int | str
Dims = tuple[Dim, ...]

_SMALL = 64
_FEW_FLOATS = 8  # Enough for settings, such as the scales of Resize. More is a weight.
_symbols = itertools.count()


def fresh_symbol() -> str:
    return f"size{next(_symbols)}"


def dims_of(value: ir.Value) -> Dims | None:
    """The value's dimensions, or None if even its rank is unknown."""
    if value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else str(dim.value) for dim in value.shape)


def known(value: ir.Value | None) -> Array | None:
    """The contents of a small value, if they are fixed before the graph runs."""
    if value is not None and value.const_value is not None:
        tensor = value.const_value
        most = _FEW_FLOATS if tensor.dtype.is_floating_point() else _SMALL
        return tensor.numpy() if tensor.size <= most else None
    sizes = _contents(value)
    if sizes is None or not all(isinstance(size, int) for size in sizes.flat):
        return None
    return sizes.astype(np.int64)


def follow_sizes(node: ir.Node) -> None:
    """Carry symbols through shape arithmetic, which ONNX's inference of one node cannot do."""
    if node.domain or not node.inputs or (data := node.inputs[0]) is None:
        return
    output, dims = node.outputs[0], dims_of(data)
    contents = [_contents(value) for value in node.inputs]
    if node.op_type == "Shape" and dims is not None:
        span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        output.meta["sizes"] = np.array(dims[span], object)
    elif node.op_type == "ConstantOfShape" and contents[0] is not None:
        output.shape = ir.Shape(_as_dims(contents[0]))
    elif node.op_type == "Reshape" and contents[1] is not None:
        copy_zeros = not node.attributes.get_int("allowzero")
        output.shape = ir.Shape(_reshaped(dims, _as_dims(contents[1]), copy_zeros))
    elif node.op_type == "Expand" and contents[1] is not None and dims is not None:
        output.shape = ir.Shape(broadcast(dims, _as_dims(contents[1])))
    if node.op_type != "Shape" and output.dtype == ir.DataType.INT64 and contents[0] is not None:
        output.meta["sizes"] = _rearranged(node, contents)


def broadcast(first: Sequence[Dim], second: Sequence[Dim]) -> Dims:
    def merged(a: Dim, b: Dim) -> Dim:
        sizes = {a, b} - {1} or {1}
        fixed = [size for size in sizes if isinstance(size, int)]
        return fixed[0] if fixed else sizes.pop() if len(sizes) == 1 else fresh_symbol()

    pairs = itertools.zip_longest(reversed(first), reversed(second), fillvalue=1)
    return tuple(merged(a, b) for a, b in pairs)[::-1]


def _contents(value: ir.Value | None) -> Array | None:
    if value is None or value.dtype != ir.DataType.INT64:
        return None
    if value.const_value is not None and value.const_value.size <= _SMALL:
        return value.const_value.numpy().astype(object)
    sizes: Array | None = value.meta.get("sizes")
    dims = dims_of(value) or ()
    if sizes is None and len(dims) == 1 and isinstance(dims[0], int) and dims[0] <= _SMALL:
        return np.full(dims[0], None)
    return sizes


def _as_dims(sizes: Array) -> list[Dim]:
    # An element that is not known may be -1 or 0, so it cannot share a symbol between its uses.
    return [fresh_symbol() if size is None else size for size in sizes.tolist()]


def _rearranged(node: ir.Node, contents: list[Array | None]) -> Array | None:
    sizes, *others = contents
    assert sizes is not None
    shape = node.outputs[0].shape
    if sizes.ndim > 1 or shape is None or not shape.is_static():
        return None
    fixed = [known(value) for value in node.inputs[1:]]
    if node.op_type in ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape"):
        return sizes.reshape(shape.numpy())
    if node.op_type == "Concat" and all(other is not None for other in others):
        return np.concatenate([part for part in contents if part is not None])
    if node.op_type == "Gather" and fixed[0] is not None and np.all(abs(fixed[0]) <= sizes.size):
        return np.array(sizes.take(fixed[0], mode="wrap"), object)
    if node.op_type == "Slice" and all(bound is not None for bound in fixed):
        start, end, *rest = (bound.item() for bound in fixed if bound is not None)
        return sizes[start:end] if rest[1:] in ([], [1]) else None
    return None


def _reshaped(dims: Dims | None, target: list[Dim], copy_zeros: bool) -> list[Dim]:
    if copy_zeros:
        target = [
            size if size != 0 else dims[axis] if dims and axis < len(dims) else fresh_symbol()
            for axis, size in enumerate(target)
        ]
    if -1 in target:
        axis = target.index(-1)
        others = target[:axis] + target[axis + 1 :]
        target[axis] = fresh_symbol() if dims is None else _quotient(dims, others)
    return target


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    left, taken = (Counter(d for d in dims if isinstance(d, str)) for dims in (whole, part))
    total, divisor = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, part))
    if divisor and not taken - left:
        symbols = list((left - taken).elements())
        if not symbols:
            return total // divisor
        if len(symbols) == 1 and total == divisor:
            return symbols[0]
    return fresh_symbol()
