"""Mixtures of experts. Both passes read only the experts that were chosen."""

import math
from typing import Any

from onnxtrain.autodiff.driver import Reached
from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.rules.indexing import scatter_add
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.graph.traits import MATMUL, Trait, declare
from onnxtrain.graph.walk import MICROSOFT, operator_of
from onnxtrain.ops.activation import QUICK_GELU
from onnxtrain.ops.expert_linear import BIAS, CHOSEN, EXPERT_LINEAR, MATRIX, SCALES, ZEROS, Choices
from onnxtrain.ops.swiglu import SWIGLU, SWIGLU_GRADIENT

MOE, QMOE = f"{MICROSOFT}.MoE", f"{MICROSOFT}.QMoE"
ROUTER = 1
LAYERS = {MOE: ((2, None, None, 3), (4, None, None, 5)), QMOE: ((2, 3, 11, 4), (5, 6, 12, 7))}
"""The inputs that hold the matrix, scales, zero points and bias of the experts' two layers."""

_PLAIN_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {"approximate": "tanh"}),
    "silu": (QUICK_GELU, {"alpha": 1.0}),
    "identity": ("Identity", {}),
}

declare(SWIGLU_GRADIENT, traits=Trait.FUSED_GRADIENT)


@formula(MOE, traits=MATMUL)
@formula(QMOE, traits=MATMUL, quantized=[2, 5], settings=[3, 6])
def mixture(node: Node) -> list[Tensor]:
    (up, up_sizes), (down, down_sizes) = layers_of(node)
    x, bias = node.input(0), down.pop()
    logits = node.input(ROUTER).reshape(x.span(None, -1), node.input(2).size(0))
    normalises = operator_of(node.source) == QMOE or node.attribute("normalize_routing_weights")
    scores = logits if normalises else logits.op("Softmax", axis=-1)
    count = node.builder.sizes(node.attribute("k", 1))
    weights, chosen = node.builder.emit("TopK", [scores, count], 2, axis=-1)
    weights = weights.op("Softmax", axis=-1) if normalises else weights
    hidden = node.builder.emit(EXPERT_LINEAR, [x, *up, chosen], transB=1, **up_sizes)[0]
    # Weighting comes before the second layer, so that no expert's own result need be saved.
    inputs = [_activated(node, hidden, weights), *down, None, chosen]
    (y,) = node.builder.emit(EXPERT_LINEAR, inputs, transB=1, sums=1, **down_sizes)
    if bias:
        y += logits.filled(0).op("ScatterElements", chosen, weights, axis=-1) @ bias
    return [y]


@gradient(
    EXPERT_LINEAR, traits=MATMUL | Trait.TOKENWISE | Trait.FUSED_GRADIENT, settings=[SCALES, ZEROS]
)
def expert_linear(node: Reached, dy: Tensor) -> Gradients:
    x, matrix, bias, chosen = (
        node.input(0),
        node.input(MATRIX),
        node.optional(BIAS),
        node.input(CHOSEN),
    )
    flipped, sums = node.attribute("transB", 0), node.attribute("sums", 0)
    other_way = node.attributes | {"transB": 1 - flipped, "sums": 1 - sums}
    stored = matrix, node.optional(SCALES), node.optional(ZEROS)
    dx = dy.op(EXPERT_LINEAR, *stored, None, chosen, **other_way)
    dmatrix = None
    if matrix.value in node.wanted:
        choices = Choices(chosen)
        sides = (
            choices.rows_of(x, for_each_choice=sums),
            choices.rows_of(dy, for_each_choice=not sums),
        )
        parts = choices.map(
            lambda _, a, b: matmul(a, b, flip_a=True).unsqueeze(0),
            matrix.slice(0, 0, 0),
            *sides[:: -1 if flipped else 1],
        )
        dmatrix = matrix.zeros_like().op("ScatterND", choices.experts.unsqueeze(1), parts)
    dbias = scatter_add(bias, chosen, dy, 0) if bias and not sums else None
    return dx, dmatrix, None, None, dbias


@gradient(SWIGLU, traits=Trait.TOKENWISE | Trait.CHEAP | Trait.TOLERANT)
def swiglu(node: Node, dy: Tensor) -> Gradients:
    return node.builder.emit(SWIGLU_GRADIENT, [dy, *node.inputs], 2, **node.attributes)


def layers_of(node: Node) -> list[tuple[list[Tensor | None], dict[str, int]]]:
    """For each of the experts' layers, the inputs and attributes that `ExpertLinear` takes."""
    places = LAYERS[operator_of(node.source)]
    known = {0, ROUTER, *places[0], *places[1]}
    if others := [i for i in range(len(node.source.inputs)) if node.optional(i) and i not in known]:
        raise UnsupportedError(f"has no gradient rule with its input {others[0]}")
    if (kind := node.attribute("quant_type", "int")) != "int":
        raise UnsupportedError(f"has no gradient rule for {kind} weights. Build them as integers")
    if node.attribute("use_sparse_mixer"):
        raise UnsupportedError("has no gradient rule for use_sparse_mixer")
    return [_layer(node, number, each) for number, each in enumerate(places, 1)]


def _layer(
    node: Node, number: int, places: tuple[int | None, ...]
) -> tuple[list[Tensor | None], dict[str, int]]:
    matrix, scales, zeros, bias = (None if i is None else node.optional(i) for i in places)
    dims = [size for size in (matrix and matrix.dims) or () if isinstance(size, int)]
    if len(dims) != 3:
        raise UnsupportedError("has no gradient rule for experts whose sizes only a run would show")
    if scales is None:
        return [matrix, None, None, bias], {}
    bits = node.attribute(f"fc{number}_expert_weight_bits") or node.attribute(
        "expert_weight_bits", 4
    )
    experts, rows, columns = dims[0], dims[1], dims[2] * 8 // bits
    block = node.attribute("block_size", 0) if scales.rank == 3 else math.gcd(columns, 256)
    blocks = (columns // block,) if scales.rank == 3 and block else ()
    if bits not in (2, 4, 8) or block < 16:
        raise UnsupportedError(
            "has a gradient rule only for 2, 4 and 8 bits, in blocks of 16 or more"
        )
    # Only their shape shows that the builder has prepacked them.
    if node.attribute("weights_prepacked") == 1 or scales.dims != (experts, rows, *blocks):
        raise UnsupportedError(
            "has weights that are prepacked for CUDA. Build with qmoe_weights_prepacked=0"
        )
    if not blocks:  # A scale for each row serves for all its blocks.
        if zeros:
            raise UnsupportedError("has no gradient rule for zero points without a block_size")
        scales = scales.unsqueeze(2).expand(experts, rows, columns // block)
    sizes = {"N": experts * rows, "K": columns, "bits": bits, "block_size": block}
    return [matrix, scales, zeros, bias], sizes


def _activated(node: Node, hidden: Tensor, weights: Tensor) -> Tensor:
    kind = node.attribute("activation_type", "relu")
    if kind in _PLAIN_ACTIVATIONS:
        operator, attributes = _PLAIN_ACTIVATIONS[kind]
        return hidden.op(operator, **attributes) * weights.unsqueeze(-1)
    is_usual = node.attribute("swiglu_fusion") == 1
    if kind != "swiglu" or not is_usual or node.attribute("swiglu_limit_after_activation"):
        raise UnsupportedError(f"has no gradient rule for the activation {kind} in this form")
    settings = {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta")}
    return hidden.op(SWIGLU, weights, limit=node.attribute("swiglu_limit"), **settings)


@formula(f"{MICROSOFT}.GatedAdd")
def gated_add(node: Node) -> list[Tensor]:
    x, y, gate, *projection = node.inputs
    if projection:
        raise UnsupportedError("has no gradient rule with a gate_weight")
    return [x + y * gate]
