"""Telling a model's constants from its weights, which a file stores alike."""

import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.weights import exporter_metadata

Use = tuple[ir.Node, int]

_MOVES = Trait.MOVES | Trait.RELAYOUT
_STATISTIC = re.compile(r"(?:^|[./]|(?<!log)_)(?:mean|std|var|variance)(?::0)?$")
_BUFFER = re.compile(
    r"(?:^|[./_])(?:(?:attn|attention|causal)_mask|inv_freq|(?:cos|sin)_cached|expert_bias)$"
)
_LEARNED = re.compile(r"(?:^|[./_])(?:weights?|bias|kernel|gamma|beta)(?::0)?$")
_LITERAL = re.compile(r"(?:^|/)Constant(?:_\d+)?_output_0$|^\w+cst\d*$")
_MASKED = -1e4
_SAMPLE = 16


def why_constant(value: ir.Value, uses: Sequence[Use]) -> str | None:
    """What this float initializer is, if it is not a weight. `uses` look through reshapes."""
    graph, name, tensor = value.graph, name_of(value), tensor_of(value)
    assert graph is not None
    roles = {exporter_metadata.layer_role(*use) for use in uses}
    if roles & {"running_mean", "running_var"}:
        return "a running statistic"
    if any(_scales_integers(node) for node, _ in uses):
        return "a quantization scale"
    if not tensor.size:
        return "empty"
    if _is_mask(array := tensor.numpy()):
        return "a mask"
    if _is_sinusoid(array):
        return "a table of sines"
    if kind := value.metadata_props.get(exporter_metadata.KIND):
        return None if kind == exporter_metadata.PARAMETER else "a buffer or a literal"
    sources = exporter_metadata.sources_of(graph)
    if sources and exporter_metadata.FOLDED_FROM in value.metadata_props:
        if exporter_metadata.folded_parameters(value, sources):
            return None
        return "computed from constants"
    if _BUFFER.search(name):
        return "a buffer"
    if all({"Sin", "Cos"} <= _takers(node) for node, _ in uses):
        return "a list of frequencies"
    if roles != {""} or any(_is_bias(*use) for use in uses):
        # Exporters fill in ones and zeros for a layer that has no scale or bias.
        made_up = _LITERAL.search(name) or name.startswith("val_")
        return "a literal" if made_up and (array == array.flat[0]).all() else None
    return _why_no_layer_owns(value, uses)


def may_be_fixed(value: ir.Value, uses: Sequence[Use]) -> bool:
    """Whether a tensor that passes for a weight could as well be a table that must not change."""
    tensor, metadata = tensor_of(value), value.metadata_props
    is_recorded = exporter_metadata.KIND in metadata or exporter_metadata.FOLDED_FROM in metadata
    if is_recorded or tensor.size < 2 or _LEARNED.search(name_of(value)):
        return False
    if not any(exporter_metadata.layer_role(*use) or _is_bias(*use) for use in uses):
        return True
    if len(tensor.shape) < 2:
        return False
    # A layer may hold a filter or a transform. Learned numbers are seldom repeated.
    array = tensor.numpy()
    corner = array.reshape(len(array), -1)[:_SAMPLE, :_SAMPLE].astype(np.float64)
    is_symmetric = len(corner) > 2 and np.array_equal(corner, corner.T)
    kinds = len(np.unique(corner))
    return kinds > 1 and (is_symmetric or kinds <= corner.size / 8)


def _why_no_layer_owns(value: ir.Value, uses: Sequence[Use]) -> str | None:
    """For an operand of plain arithmetic, where only its name and place can tell."""
    name, size = name_of(value), tensor_of(value).size
    if _LITERAL.search(name):
        return "a literal"
    if _STATISTIC.search(name):
        return "a statistic"
    if _LEARNED.search(name):
        return None
    # The TorchScript exporter keeps the name of a parameter, and makes one up for a literal.
    traced = value.graph is not None and value.graph.name in ("main_graph", "torch_jit")
    if size == 1 and (not traced or exporter_metadata.is_generated(value)):
        return "a single number"
    if all(_normalises_input(*use) for use in uses) and _has_layers(uses[0][0]):
        return "part of the preprocessing"
    return None


def _scales_integers(node: ir.Node) -> bool:
    makers = {maker.op_type for maker in node.predecessors()}
    return node.op_type == "Mul" and "DynamicQuantizeLinear" in makers


def _is_bias(node: ir.Node, index: int) -> bool:
    if node.op_type != "Add" or (other := node.inputs[1 - index]) is None:
        return False
    own, matmul = node.inputs[index], other.producer()
    if matmul is None or not has(matmul, Trait.MATMUL) or own is None:
        return False
    # A scalar shifts every column alike, and attention's scores are a matmul of two activations.
    stored = any(each is not None and each.is_initializer() for each in matmul.inputs)
    return stored and (own.const_value is None or len(own.const_value.shape) > 0)


def _is_mask(array: Array) -> bool:
    """Whether it shuts scores out with huge negative numbers, or is a triangle of ones."""
    if array.ndim < 2:
        return False
    matrix = array[(0,) * (array.ndim - 2)]
    edge = matrix[0].astype(np.float64)
    if edge.min() <= _MASKED and set(edge.tolist()) <= {0, edge.min()}:
        return True
    corner = matrix[:_SAMPLE, :_SAMPLE].astype(np.float64)
    ones = np.ones_like(corner)
    triangles = (np.tril(ones), np.triu(ones), np.triu(ones, 1))
    square = matrix.shape[0] == matrix.shape[1] > 2
    return square and any(np.array_equal(corner, each) for each in triangles)


def _is_sinusoid(array: Array) -> bool:
    """Whether each column is a sine or a cosine of the row's number."""
    table = array.squeeze()
    if table.ndim != 2 or min(table.shape) < 2 or len(table) < 4:
        return False
    rows = table[:_SAMPLE].astype(np.float64)
    peak = abs(rows).max()
    if not np.isfinite(peak) or len(np.unique(rows)) < 4:
        return False
    # Pairs of a sine and a cosine, on a line or a grid. Early rows may be kept for padding.
    if peak <= 1 and np.allclose((rows[2:] ** 2).mean(1), 0.5, atol=5e-4):
        return True
    if not set(rows[0].tolist()) <= {0, rows[0].max()}:
        return False
    # A wave's two neighbours add up to a fixed multiple of it.
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    multiple = (middle * around).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
    return bool(abs(around - multiple * middle).max() < 4e-3 * peak)


def _takers(node: ir.Node) -> set[str]:
    """The operators that take the node's result, however it is rearranged on the way."""
    found, pending, seen = set(), list(node.successors()), set()
    while pending:
        if (taker := pending.pop()) not in seen:
            seen.add(taker)
            found.add(taker.op_type)
            pending += taker.successors() if has(taker, _MOVES) else []
    return found


def _normalises_input(node: ir.Node, index: int) -> bool:
    """Whether the node shifts or scales a graph input that no layer has touched."""
    if node.op_type not in ("Sub", "Div", "Mul", "Add"):
        return False
    own, value = node.inputs[index], node.inputs[1 - index]
    standardises = node.op_type in ("Sub", "Div") and index == 1
    while value is not None and (before := value.producer()) is not None:
        fixed = all(each is None or each.is_initializer() for each in before.inputs[1:])
        if not fixed or not (
            has(before, _MOVES | Trait.LINEAR) or before.op_type in ("Div", "Resize")
        ):
            return False
        standardises |= before.op_type == "Sub"
        value = before.inputs[0]
    if value is None or value.is_initializer() or own is None:
        return False
    colours = len(value.shape or ()) == 4 and own.is_initializer() and tensor_of(own).size == 3
    return standardises or colours


def _has_layers(node: ir.Node) -> bool:
    return any(has(each, Trait.MATMUL) for each in node.graph or ())
