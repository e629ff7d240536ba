"""Choosing native kernels for a finished pass, just before our own session loads it.

The given nodes are not changed. As in `to_proto`, new ones join them by name.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxtrain.graph.dims import Dim, dims_of
from onnxtrain.graph.expression import Node
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import MICROSOFT, bodies, needed_by_name, operator_of, reads
from onnxtrain.machine import cores
from onnxtrain.ops import activation, norm, quantized
from onnxtrain.ops.cross_entropy import LINEAR_CROSS_ENTROPY
from onnxtrain.ops.expert_linear import EXPERT_LINEAR
from onnxtrain.ops.library import kernels
from onnxtrain.ops.linear import INPUTS, LINEAR
from onnxtrain.ops.registry import has_kernel, is_plain, view_of

_NARROWEST_INT8 = 64
"""Rounding the operands of a thinner matmul costs more than integers save."""
_HIGHEST_RANK = 256
"""Of a low-rank branch that is added in another matmul's pass."""


@dataclass(frozen=True)
class _Linear:
    inputs: dict[str, ir.Value]
    attributes: dict[str, Any]

    def having(self, inputs: dict[str, ir.Value], **attributes: int) -> "_Linear":
        return _Linear(self.inputs | inputs, self.attributes | attributes)

    def flips(self, attribute: str) -> int:
        return int(self.attributes.get(attribute, 0))

    @property
    def sides(self) -> tuple[Dim | None, Dim, Dim]:
        """Of a float matmul: its rows if they lie along one axis, its depth and its columns."""
        x, matrix = (dims_of(self.inputs[name]) or () for name in ("x", "matrix"))
        depth, columns = matrix[:: -1 if self.flips("transB") else 1]
        return x[self.flips("transA")] if len(x) == 2 else None, depth, columns

    @property
    def is_thin(self) -> bool:
        if "scales" in self.inputs:
            return False
        return any(isinstance(side, int) and side < _NARROWEST_INT8 for side in self.sides)

    @property
    def is_worth_rounding(self) -> bool:
        if "scales" in self.inputs:
            return True
        # Two sides of a layer's matmul are its weight's. The third is the tokens.
        return sum(isinstance(side, int) for side in self.sides) >= 2 and not self.is_thin

    @property
    def is_low_rank(self) -> bool:
        if self.inputs.keys() - {"x", "matrix", "addend"} or self.flips("transA"):
            return False
        rank = self.sides[1]
        return isinstance(rank, int) and rank <= _HIGHEST_RANK and "alpha" not in self.attributes


def is_selected(node: ir.Node, int8: bool) -> bool:
    """Whether `with_kernels` gives the node a kernel, so that it must not be lowered first."""
    if operator_of(node) == LINEAR_CROSS_ENTROPY:
        return has_kernel(node) and _takes_large(int8)
    if operator_of(node) == LINEAR or not has_kernel(node):
        return _selected_linear(view_of(node), int8) is not None
    return True


def _takes_large(int8: bool) -> bool:
    return int8 or bool((found := kernels()) and found.wins_in_floats)


def _selected_linear(node: Node, int8: bool) -> _Linear | None:
    linear = _as_linear(node)
    if linear is None or linear.is_thin:
        return linear
    return linear if _takes_large(int8 and linear.is_worth_rounding) else None


def unrounded(nodes: Sequence[ir.Node]) -> list[str]:
    """A notice of the quantized matmuls that have no int8 kernel, if there are any."""
    inner = [each for node in nodes for body in bodies(node) for each in body.all_nodes()]
    left = [node for node in nodes if not is_selected(node, int8=True)] + inner
    count = sum(node.op_type in ("MatMulNBits", "MatMulBnb4") for node in left)
    notice = (
        f"{count} of the quantized matmuls will compute in fp32. There is no int8 kernel for "
        "MatMulBnb4, for g_idx, or inside a branch or a loop."
    )
    return [notice] if count else []


def with_kernels(
    nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], *, int8: bool
) -> list[ir.Node]:
    readers = Counter(map(name_of, [*outputs, *(v for node in nodes for v in reads(node))]))
    linears: dict[str, _Linear] = {}
    transposes: dict[str, ir.Value] = {}

    def only_here(value: ir.Value) -> _Linear | None:
        return linears.get(name_of(value)) if readers[name_of(value)] == 1 else None

    chosen = []
    for node in nodes:
        view, result = view_of(node), node.outputs[0]
        linear = _selected_linear(view, int8)
        if operator_of(node) == "Add":
            a, b = reads(node)
            linear = _sum(only_here(a), only_here(b), a, b, int8)
        elif _is_matrix_transpose(view):
            linear = _transposed(only_here(view.input(0).value))
            if linear is None:
                transposes[name_of(result)] = view.input(0).value
        if linear:
            linears[name_of(result)] = linear = _through_transposes(linear, transposes)
            rounds = int(int8 and linear.is_worth_rounding)
            inputs = list(map(linear.inputs.get, INPUTS))
            chosen.append(_kernel(LINEAR, inputs, [result], linear.attributes | {"int8": rounds}))
        else:
            chosen.append(_other_kernel(view, readers, int8) or node)
    return needed_by_name(chosen, outputs)


def _as_linear(node: Node) -> _Linear | None:
    operator = operator_of(node.source)
    if operator == LINEAR and has_kernel(node.source):
        pairs = zip(INPUTS, node.source.inputs, strict=False)
        return _Linear({name: v for name, v in pairs if v is not None}, node.attributes)
    if operator == quantized.MATMUL_NBITS:
        if not is_plain(node.input(0)) or node.optional(4) or quantized.obstacle(node):
            return None
        given = zip(INPUTS, map(node.optional, (0, 1, 2, 3, 5)), strict=False)
        attributes = quantized.Quantized.of(node).attributes | {"transB": 1}
        return _Linear({name: x.value for name, x in given if x}, attributes)
    if operator not in ("MatMul", "Gemm", f"{MICROSOFT}.FusedMatMul"):
        return None
    x, matrix, bias = node.input(0), node.input(1), node.optional(2)
    flips = {name: node.attribute(name, 0) for name in ("transA", "transB")}
    batched = node.attribute("transBatchA") or node.attribute("transBatchB")
    if batched or not is_plain(x) or matrix.rank != 2 or (flips["transA"] and x.rank != 2):
        return None
    alpha = {"alpha": node.attribute("alpha")} if node.attribute("alpha", 1) != 1 else {}
    linear = _Linear({"x": x.value, "matrix": matrix.value}, flips | alpha)
    if bias and (node.attribute("beta", 1) != 1 or bias.dims != linear.sides[2:]):
        return None
    return linear.having({"bias": bias.value}) if bias else linear


def _sum(
    first: _Linear | None, second: _Linear | None, a: ir.Value, b: ir.Value, int8: bool
) -> _Linear | None:
    """`a + b` in one pass. `first` and `second` are the matmuls that make them for this alone."""
    alike = dims_of(a) is not None and dims_of(a) == dims_of(b)
    for main, thin in ((first, second), (second, first)):
        if not (alike and main and thin and thin.is_low_rank):
            continue
        if not {"low", *thin.inputs.keys() & {"addend"}}.isdisjoint(main.inputs):
            continue
        # A branch is added in floats, so a layer that would be rounded does not count as one.
        if not (int8 and thin.is_worth_rounding) or "scales" in main.inputs:
            renamed = {"x": "low", "matrix": "up", "addend": "addend"}
            branch = {renamed[name]: value for name, value in thin.inputs.items()}
            return main.having(branch, transUp=thin.flips("transB"))
    for linear, own, other in ((first, a, b), (second, b, a)):
        if linear and alike and "addend" not in linear.inputs:
            return linear.having({"addend": other})
        dims = dims_of(own)
        if linear and dims and dims_of(other) == dims[-1:] and "bias" not in linear.inputs:
            return linear.having({"bias": other})
    return None


def _is_matrix_transpose(node: Node) -> bool:
    is_matrix = operator_of(node.source) == "Transpose" and node.input(0).rank == 2
    return is_matrix and tuple(node.attribute("perm", (1, 0))) == (1, 0)


def _transposed(linear: _Linear | None) -> _Linear | None:
    """`(a @ b).T` is `b.T @ a.T`."""
    if linear is None or linear.inputs.keys() != {"x", "matrix"}:
        return None
    swapped = {"x": linear.inputs["matrix"], "matrix": linear.inputs["x"]}
    return linear.having(
        swapped, transA=1 - linear.flips("transB"), transB=1 - linear.flips("transA")
    )


def _through_transposes(linear: _Linear, transposes: dict[str, ir.Value]) -> _Linear:
    for name, flag in (("x", "transA"), ("matrix", "transB"), ("up", "transUp")):
        while name in linear.inputs and name_of(linear.inputs[name]) in transposes:
            if name == "matrix" and "scales" in linear.inputs:
                break
            source = transposes[name_of(linear.inputs[name])]
            linear = linear.having({name: source}, **{flag: 1 - linear.flips(flag)})
    return linear


def _other_kernel(node: Node, readers: Counter[str], int8: bool) -> ir.Node | None:
    source, operator = node.source, operator_of(node.source)
    first, *later = source.outputs
    if has_kernel(source):
        rounds = {"int8": int(int8)} if operator in (LINEAR_CROSS_ENTROPY, EXPERT_LINEAR) else {}
        return _kernel(operator, source.inputs, source.outputs, node.attributes | rounds)
    if operator in activation.CURVES and is_plain(node.input(0)):
        attributes = activation.attributes_for(node)
        return _kernel(activation.ACTIVATION, source.inputs, [first], attributes)
    if operator in norm.NORMS and norm.stands_for(node):
        if any(readers[value.name or ""] for value in later):
            return None
        return _kernel(norm.NORM, source.inputs, [first], norm.attributes_for(node))
    return None


def _kernel(
    operator: str,
    inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value],
    attributes: dict[str, Any],
) -> ir.Node:
    domain, _, op_type = operator.rpartition(".")
    made = [ir.val(name_of(value), type=value.type, shape=value.shape) for value in outputs]
    attributes = attributes | {"threads": cores()}
    return ir.node(op_type, inputs, attributes, domain=domain, outputs=made, name=made[0].name)
