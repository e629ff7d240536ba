"""Proving that an encoder's result does not depend on what stands at padded positions.

A trace of a small batch gives each value's shape, and the contents of those that follow from the
mask alone. From these, marks show which elements padding can reach. No mark rests on a weight or
a token, so what holds before training holds throughout.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.rules.integers import DYNAMIC_MATMUL
from onnxtrain.graph.dims import known
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import label_of, operator_of, reads

Trace = Mapping[str, Array]
"""The contents of values in one padded run, by name."""

_REACHED, _ZERO, _HIDDEN = map(np.uint8, (1, 2, 4))
"""Padding may change the element; it is always zero; it is so low that Softmax ignores it."""
_HIDING = -1e4
_UNMARKED = np.zeros((), np.uint8)


def following(nodes: Sequence[ir.Node], sources: Collection[ir.Value]) -> set[ir.Value]:
    """The sources, and the values that depend on more than their shapes."""
    reached = set(sources)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def leak(
    graph: ir.Graph, trace: Trace, free: Collection[ir.Value], flat: Collection[str], real: Array
) -> str | None:
    """How the outputs may depend on the padded positions of the `flat` values, if they can.

    `free` values depend on tokens or trained weights. `real` is the traced batch's mask.
    """
    marks = _Marks(trace, free)
    for node in graph:
        outputs = [value for value in node.outputs if value.name in trace and value in free]
        if not outputs:
            continue
        rule, found = _rule_for(node), None
        if rule and len(outputs) == 1 and outputs[0] is node.outputs[0]:
            found = rule(node, marks)
        parts = _split(node, marks) if node.op_type == "Split" else {}
        if found is None and not parts and any(marks.reached(v).any() for v in reads(node)):
            return f"{node.op_type} ({label_of(node)}) may read padding"
        for value in outputs:
            own = parts.get(value, _UNMARKED if found is None else found)
            if value.name in flat:
                own = np.where(real[..., None], own, _REACHED)
            marks.found[value] = np.broadcast_to(own, marks.shape(value))
    for value in graph.outputs:
        if marks.reached(value).any():
            return f'padding may change "{value.name}"'
    return None


class _Marks:
    def __init__(self, trace: Trace, free: Collection[ir.Value]) -> None:
        self._trace, self._free = trace, free
        self.found: dict[ir.Value, Array] = {}

    def __getitem__(self, value: ir.Value | None) -> Array:
        if value is None:
            return _UNMARKED
        if value in self.found:
            return self.found[value]
        if (fixed := self.fixed(value)) is not None:
            return np.asarray((fixed == 0) * _ZERO | (fixed.astype(float) <= _HIDING) * _HIDDEN)
        return np.broadcast_to(_UNMARKED, self.shape(value))

    def fixed(self, value: ir.Value | None) -> Array | None:
        """The contents, if the mask alone decides them."""
        if value is None or value in self._free:
            return None
        return self._trace.get(name_of(value), known(value))

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        if value.name in self._trace:
            return self._trace[name_of(value)].shape
        return value.shape.numpy() if value.shape is not None and value.shape.is_static() else ()

    def reached(self, value: ir.Value | None) -> Array:
        return np.asarray(self[value] & _REACHED)


def _elementwise(node: ir.Node, marks: _Marks) -> Array:
    found = _UNMARKED
    for value in node.inputs:
        found = found | marks.reached(value)
    return found


def _same(node: ir.Node, marks: _Marks) -> Array:
    return marks[node.inputs[0]]


def _cast(node: ir.Node, marks: _Marks) -> Array:
    keeps_range = node.outputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return _same(node, marks) if keeps_range else _elementwise(node, marks)


def _add(node: ir.Node, marks: _Marks) -> Array:
    return np.asarray((marks[node.inputs[0]] | marks[node.inputs[1]]) & ~_ZERO)


def _multiply(node: ir.Node, marks: _Marks) -> Array:
    either = marks[node.inputs[0]] | marks[node.inputs[1]]
    return np.where(either & _ZERO, _ZERO, either & _REACHED)


def _divide(node: ir.Node, marks: _Marks) -> Array:
    above, below = marks[node.inputs[0]], marks.reached(node.inputs[1])
    return np.where(below, _REACHED, above & ~_HIDDEN)


def _choose(node: ir.Node, marks: _Marks) -> Array:
    condition, first, second = node.inputs
    if (fixed := marks.fixed(condition)) is not None:
        return np.where(fixed, marks[first], marks[second])
    return np.asarray(_elementwise(node, marks) | (marks[first] & marks[second]))


def _softmax(node: ir.Node, marks: _Marks) -> Array:
    scores, axis = marks[node.inputs[0]], node.attributes.get_int("axis", -1)
    hidden = scores & _HIDDEN > 0
    counted = ~hidden | hidden.all(axis, keepdims=True)
    return np.where(counted, (scores & _REACHED * counted).max(axis, keepdims=True), _ZERO)


def _matmul(node: ir.Node, marks: _Marks) -> Array | None:
    first, second = node.inputs[:2]
    if any(map(node.attributes.get_int, ("transA", "transBatchA", "transBatchB"))):
        return None
    if first is None or second is None or any(marks.reached(v).any() for v in node.inputs[2:]):
        return None
    a, b = marks[first], marks[second]
    if a.ndim < 2 or b.ndim < 2:
        return None
    if second not in marks.found and b.ndim == 2:
        return _along_features(node, marks)
    b = b.swapaxes(-1, -2) if node.attributes.get_int("transB") else b
    reached = (a & _REACHED > 0) @ (b & _ZERO == 0) | (a & _ZERO == 0) @ (b & _REACHED > 0)
    return np.asarray(reached * _REACHED)


def _along_features(node: ir.Node, marks: _Marks) -> Array | None:
    x = marks.reached(node.inputs[0])
    if not x.ndim or any(marks.reached(value).any() for value in node.inputs[1:]):
        return None
    axes = range(node.attributes.get_int("axis", -1) % x.ndim, x.ndim)
    return np.asarray(x.max(tuple(axes), keepdims=True))


def _reduce(node: ir.Node, marks: _Marks) -> Array | None:
    axes = marks.fixed(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or not axes.size:
        return None
    keep = bool(node.attributes.get_int("keepdims", 1))
    return np.asarray(marks.reached(node.inputs[0]).max(tuple(axes.flat), keepdims=keep))


def _reshape(node: ir.Node, marks: _Marks) -> Array | None:
    x = _same(node, marks)
    if any(marks.reached(value).any() for value in node.inputs[1:]):
        return None
    return x.reshape(marks.shape(node.outputs[0])) if x.ndim and node.op_type != "Expand" else x


def _transpose(node: ir.Node, marks: _Marks) -> Array:
    x = _same(node, marks)
    return x.transpose(node.attributes.get_ints("perm")) if x.ndim else x


def _gather(node: ir.Node, marks: _Marks) -> Array | None:
    x, indices = _same(node, marks), marks.fixed(node.inputs[1])
    if indices is None or not x.ndim:
        return None
    return np.asarray(x.take(indices, node.attributes.get_int("axis", 0)))


def _slice(node: ir.Node, marks: _Marks) -> Array | None:
    x, given = _same(node, marks), [marks.fixed(value) for value in node.inputs[1:]]
    bounds = [each.tolist() for each in given if each is not None]
    if len(bounds) < max(3, len(given)) or not x.ndim or set(*bounds[3:]) - {1}:
        return None
    spans = [slice(None)] * x.ndim
    for start, end, axis in zip(*bounds[:3], strict=True):
        spans[axis] = slice(start, end)
    return x[tuple(spans)]


def _concat(node: ir.Node, marks: _Marks) -> Array | None:
    parts = [marks[value] for value in node.inputs]
    axis = node.attributes["axis"].as_int()
    return np.concatenate(parts, axis) if all(part.ndim for part in parts) else None


def _split(node: ir.Node, marks: _Marks) -> dict[ir.Value, Array]:
    x, axis = _same(node, marks), node.attributes.get_int("axis", 0)
    shapes = [marks.shape(value) for value in node.outputs]
    if not x.ndim or not all(shapes):
        return {}
    ends = np.cumsum([shape[axis] for shape in shapes])
    return dict(zip(node.outputs, np.split(x, ends[:-1], axis), strict=True))


_Rule = Callable[[ir.Node, _Marks], Array | None]


def _rule_for(node: ir.Node) -> _Rule | None:
    if has(node, Trait.CONVOLUTION) or operator_of(node) == DYNAMIC_MATMUL:
        return None
    by_trait = (rule for trait, rule in _BY_TRAIT.items() if has(node, trait))
    return _RULES.get(operator_of(node)) or next(by_trait, None)


_BY_TRAIT: dict[Trait, _Rule] = {
    Trait.VIEW: _reshape,
    Trait.ELEMENTWISE: _elementwise,
    Trait.BILINEAR: _matmul,
    Trait.NORM | Trait.LAYER: _along_features,
}
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"], _reduce),
    "Expand": _reshape,
    "Identity": _same,
    "Dropout": lambda node, marks: _same(node, marks) & ~_HIDDEN,
    "Cast": _cast,
    "Add": _add,
    "Mul": _multiply,
    "Div": _divide,
    "Where": _choose,
    "Softmax": _softmax,
    "Transpose": _transpose,
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
}
"""The marks of a node's result, or None for a form whose marks are not known."""
