"""Putting together again the operators that exporters write out in pieces.

Each fusion looks back from a pattern's last node and replaces only that. A piece that something
else reads stays in the graph, with its own gradient. A trained number is an input by now, so it
never passes for a constant.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.graph.walk import MICROSOFT, operator_of

_X = Polynomial([0, 1])
_GELU_FORMS = {
    "none": ("Erf", _X / math.sqrt(2)),
    "tanh": ("Tanh", math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)),
}
_ROUNDING = 3e-7
"""How far a few float32 constants may be from the numbers that they stand for."""
_DEEPEST_POLYNOMIAL = 5


def fuse(node: ir.Node) -> Rewrite | None:
    if node.domain or not node.outputs or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    return next(filter(None, (fusion(node) for fusion in _FUSIONS.get(node.op_type, ()))), None)


def _silu(node: ir.Node) -> Rewrite | None:
    for x, gate in _either_order(node.outputs[0], "Mul"):
        if _operands(gate, "Sigmoid") == [x]:
            return _applying(f"{MICROSOFT}.QuickGelu", x, alpha=1.0)
    return None


def _gelu(node: ir.Node) -> Rewrite | None:
    for pair, third in _either_order(node.outputs[0], "Mul"):
        factors = [*_operands(pair, "Mul"), third]
        for x, half, gate in itertools.permutations(factors, 3):
            if _number(half) != 0.5 or not _same_rank(x, node.outputs[0]):
                continue
            for curve, one in _either_order(gate, "Add"):
                for form, (op_type, wanted) in _GELU_FORMS.items():
                    inner = _operands(curve, op_type)
                    if _number(one) == 1 and inner and _is_polynomial(inner[0], x, wanted):
                        return _applying("Gelu", x, approximate=form)
    return None


def _norm(node: ir.Node) -> Rewrite | None:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, which is a layer norm if `x` was centred."""
    for unit, scale in _either_order(node.outputs[0], "Mul"):
        for x, root in _quotients(unit):
            if not (_is_per_feature(scale, x) and _same_rank(x, node.outputs[0])):
                continue
            for mean, small in _either_order(next(iter(_operands(root, "Sqrt")), None), "Add"):
                squares, epsilon = _averaged(mean), _number(small)
                if squares is None or epsilon is None or not _is_polynomial(squares, x, _X**2):
                    continue
                parts = _operands(x, "Sub")
                if parts and _averaged(parts[1]) is parts[0]:
                    return _applying("LayerNormalization", parts[0], scale, epsilon=epsilon)
                return _applying("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=epsilon)
    return None


def _shift_of_norm(node: ir.Node) -> Rewrite | None:
    for normed, shift in _either_order(node.outputs[0], "Add"):
        norm, operands = normed.producer(), _operands(normed, "LayerNormalization")
        if norm is None or len(operands) != 2 or len(norm.outputs) > 1:
            continue
        alone = len(normed.uses()) == 1 and not normed.is_graph_output()
        if alone and norm.attributes.get_int("axis", -1) == -1 and _is_per_feature(shift, normed):
            attributes = {name: attribute.value for name, attribute in norm.attributes.items()}
            return _applying(norm.op_type, *operands, shift, **attributes)
    return None


def _flipped_matmul(node: ir.Node) -> Rewrite | None:
    """A matmul reads a transposed matrix in place, so a tied head never copies the embedding."""
    x, flipped = _operands(node.outputs[0], "MatMul")
    flip, matrix = flipped.producer(), _operands(flipped, "Transpose")
    if flip is None or not matrix or len(dims_of(matrix[0]) or ()) != 2:
        return None
    if tuple(flip.attributes.get_ints("perm", (1, 0))) != (1, 0) or len(dims_of(x) or ()) < 2:
        return None
    return lambda view: [matmul(view.input(0), Tensor(view.builder, matrix[0]), flip_b=True)]


def _flattened_softmax(node: ir.Node) -> Rewrite | None:
    """The opset converter flattens an old Softmax's input, even for its last axis."""
    flat, target = _operands(node.outputs[0], "Reshape")
    softmax, rows = flat.producer(), _operands(flat, "Softmax")
    if softmax is None or not rows or softmax.attributes.get_int("axis", -1) not in (1, -1):
        return None
    flatten, x, measure = rows[0].producer(), _operands(rows[0], "Flatten"), target.producer()
    if flatten is None or measure is None or measure.attributes or not x:
        return None
    last = flatten.attributes.get_int("axis", 1) in (-1, len(dims_of(x[0]) or ()) - 1)
    return _applying("Softmax", *x, axis=-1) if last and _operands(target, "Shape") == x else None


def _applying(operator: str, *inputs: ir.Value, **attributes: float | str) -> Rewrite:
    def build(view: Node) -> list[Tensor]:
        tensors = [Tensor(view.builder, value) for value in inputs]
        return view.builder.emit(operator, tensors, 1, **attributes)

    return build


def _operands(value: ir.Value | None, operator: str) -> list[ir.Value]:
    """What `operator` made the value from, or nothing if another operator made it."""
    node = None if value is None else value.producer()
    if node is None or operator_of(node) != operator:
        return []
    return [_uncopied(each) for each in node.inputs if each is not None]


def _uncopied(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and operator_of(node) in ("Identity", "Cast", "CastLike"):
        source = node.inputs[0]
        if source is None or source.type != value.type:
            break
        value = source
    return value


def _either_order(value: ir.Value | None, operator: str) -> Iterator[tuple[ir.Value, ...]]:
    return itertools.permutations(_operands(value, operator), 2)


def _number(value: ir.Value) -> float | None:
    contents = known(value)
    return float(contents.item()) if contents is not None and contents.size == 1 else None


def _quotients(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each way to read the value as a numerator and a denominator."""
    if parts := _operands(value, "Div"):
        yield parts[0], parts[1]
    for numerator, inverse in _either_order(value, "Mul"):
        if parts := _operands(inverse, "Reciprocal"):
            yield numerator, parts[0]
        elif (parts := _operands(inverse, "Div")) and _number(parts[0]) == 1:
            yield numerator, parts[1]


def _averaged(mean: ir.Value) -> ir.Value | None:
    """The value whose mean along its last axis this is."""
    node, parts = mean.producer(), _operands(mean, "ReduceMean")
    if node is None or len(parts) != 2 or not node.attributes.get_int("keepdims", 1):
        return None
    return parts[0] if _number(parts[1]) in (-1, len(dims_of(parts[0]) or ()) - 1) else None


def _is_polynomial(value: ir.Value, x: ir.Value, wanted: Polynomial) -> bool:
    found = _polynomial(value, x, _DEEPEST_POLYNOMIAL)
    if found is None or len(found) != len(wanted):
        return False
    return np.allclose(found.coef, wanted.coef, rtol=_ROUNDING, atol=0)


def _polynomial(value: ir.Value, x: ir.Value, depth: int) -> Polynomial | None:
    """The value in terms of `x`, however the exporter ordered the arithmetic."""
    if value is x:
        return _X
    if (number := _number(value)) is not None:
        return Polynomial([number]) if math.isfinite(number) else None
    node = value.producer()
    if node is None or not depth or operator_of(node) not in ("Add", "Mul", "Div", "Pow"):
        return None
    first, second = _operands(value, node.op_type)
    a, b, number = (
        _polynomial(first, x, depth - 1),
        _polynomial(second, x, depth - 1),
        _number(second),
    )
    if a is None or b is None:
        return None
    if node.op_type == "Div":
        return a / number if number else None
    if node.op_type == "Pow":
        return a ** int(number) if number and number in (2, 3) else None
    return a + b if node.op_type == "Add" else a * b


def _is_per_feature(vector: ir.Value, x: ir.Value) -> bool:
    dims = dims_of(x)
    return bool(dims) and dims is not None and dims_of(vector) == dims[-1:]


def _same_rank(x: ir.Value, result: ir.Value) -> bool:
    """A constant of one element can still add axes."""
    return x.shape is not None and result.shape is not None and len(x.shape) == len(result.shape)


_FUSIONS = {
    "Mul": [_silu, _gelu, _norm],
    "Add": [_shift_of_norm],
    "MatMul": [_flipped_matmul],
    "Reshape": [_flattened_softmax],
}
