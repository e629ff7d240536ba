"""Finding the matmuls of activations with a stored matrix. A `QLinearConv` counts as one."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxtrain.autodiff.rules.experts import MOE, QMOE, ROUTER
from onnxtrain.graph.dims import known
from onnxtrain.graph.storage import tensor_of
from onnxtrain.graph.walk import MICROSOFT, free_values, nodes_for, operator_of, reads
from onnxtrain.quantization import qoperators
from onnxtrain.quantization.integers import BLOCKED, integer_matmul, layer_weights

_ATTENTION = f"{MICROSOFT}.Attention"
_FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


@dataclass(frozen=True)
class Part:
    """One layer's columns of a matmul's output."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Linear:
    node: ir.Node
    """Makes the layer's output."""
    name: str
    weight: ir.Value
    inputs: int
    outputs: int
    stored_by_output: bool
    """Whether the stored matrix is `[outputs, inputs]`."""
    quantizer: ir.Node | None = None
    """Reads the float input of an integer matmul."""

    def exposed(self) -> "Linear":
        """The same layer, rewritten in the graph if need be so that it reads and gives floats."""
        if operator_of(self.node) not in qoperators.LAYERS:
            return self
        return replace(self, node=qoperators.expose_float_operator(self.node))

    @property
    def x(self) -> ir.Value | None:
        return (self.quantizer or self.node).inputs[0]

    @property
    def inside_attention(self) -> bool:
        """Whether this is the projection of a fused attention, whose output no value holds."""
        return operator_of(self.node) == _ATTENTION

    @property
    def precision(self) -> ir.DataType:
        """The type of the activations, read off whatever gives the matrix its float type."""
        if self.quantizer is not None or operator_of(self.node) in qoperators.LAYERS:
            return ir.DataType.FLOAT
        value = self.node.inputs[2 if self.node.op_type in BLOCKED else 1]
        while value is not None and (node := value.producer()) is not None:
            if node.op_type == "Cast":
                return ir.DataType(node.attributes["to"].as_int())
            value = node.inputs[1 if node.op_type == "DequantizeLinear" else 0]
        assert value is not None
        return tensor_of(value).dtype

    @property
    def parts(self) -> list[Part]:
        """The layers that were fused into this one, or else just itself."""
        scope, dot, last = self.name.rpartition(".")
        names = _FUSED_LAYERS.get(last, ())
        widths = _widths(self.node.outputs[0], self.outputs) if names else []
        if self.inside_attention:
            scope, dot = self.name.removesuffix("_qkv_weight"), "."
            names, even = ("query", "key", "value"), [self.outputs // 3] * 3
            widths = list(self.node.attributes.get_ints("qkv_hidden_sizes", even))
        if not names or len(widths) != len(names):
            return [Part(self.name, 0, self.outputs)]
        spans = itertools.pairwise([0, *itertools.accumulate(widths)])
        return [Part(scope + dot + name, *span) for name, span in zip(names, spans, strict=True)]


def linears_of(graph: ir.Graph) -> list[Linear]:
    names = {weight.value: weight.name.removesuffix(".weight") for weight in layer_weights(graph)}
    linears = []
    for node in graph:
        matmul = integer_matmul(node)
        if matmul is not None and not (matmul.convolves or matmul.attends):
            quantizer, operand = matmul.first, matmul.kernel.inputs[1]
        elif node.op_type in ("MatMul", "Gemm", *BLOCKED) or operator_of(node) == _ATTENTION:
            quantizer, operand = None, node.inputs[1]
        elif operator_of(node) in qoperators.LAYERS:
            quantizer, operand = None, node.inputs[qoperators.WEIGHT]
        else:
            continue
        weight, flipped = _stored(operand)
        if weight is None or weight not in names or node.attributes.get_int("transA"):
            continue
        if node.op_type in BLOCKED:
            sizes = node.attributes["K"].as_int(), node.attributes["N"].as_int()
            linears.append(Linear(node, names[weight], weight, *sizes, stored_by_output=True))
        elif len(shape := tensor_of(weight).shape.numpy()) > 2 and node.op_type == qoperators.CONV:
            sizes = math.prod(shape[1:]), shape[0]
            linears.append(Linear(node, names[weight], weight, *sizes, stored_by_output=True))
        elif len(shape) == 2:
            flipped ^= bool(node.attributes.get_int("transB"))
            inputs, outputs = shape[::-1] if flipped else shape
            linears.append(Linear(node, names[weight], weight, inputs, outputs, flipped, quantizer))
    return linears


def mixtures_of(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if operator_of(node) in (MOE, QMOE)]


def routers_of(graph: ir.Graph, linears: Sequence[Linear]) -> set[str]:
    """The names of the layers that choose among experts."""
    results = {linear.node.outputs[0]: linear.name for linear in linears}
    logits = [reads(node)[ROUTER] for node in mixtures_of(graph)]
    return {results[v] for v in free_values(nodes_for(logits, results), logits) if v in results}


def _stored(value: ir.Value | None) -> tuple[ir.Value | None, bool]:
    flipped = False
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in (
            "Transpose",
            "QuantizeLinear",
            "DequantizeLinear",
            "Cast",
            "Identity",
        ):
            return None, False
        if node.op_type == "Transpose":
            flipped ^= tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0)
        value = node.inputs[0]
    return value, flipped


def _widths(output: ir.Value, total: int) -> list[int]:
    """How the node that takes a fused projection apart divides it."""
    for node in output.consumers():
        if node.op_type == "Add":
            return _widths(node.outputs[0], total)
        if node.op_type == "GroupQueryAttention":
            heads, shared = (node.attributes[n].as_int() for n in ("num_heads", "kv_num_heads"))
            return [total // (heads + 2 * shared) * count for count in (heads, shared, shared)]
        if node.op_type == "Split":
            sizes = known(node.inputs[1]) if len(node.inputs) > 1 else None
            even = [total // len(node.outputs)] * len(node.outputs)
            return list(
                node.attributes.get_ints("split", even) if sizes is None else sizes.tolist()
            )
    return []
