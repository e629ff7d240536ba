"""What an operator is like. Each is declared once, beside its gradient rule.

A trait is a permission: to recompute, to round, to drop padding. An operator that declares none
gets none of that, which is slower and always right.
"""

import enum
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from onnxtrain.graph.dims import known
from onnxtrain.graph.walk import bodies, downstream, made_by, operator_of


class Trait(enum.Flag):
    NONE = 0
    VIEW = enum.auto()
    """Its result is its first input's memory."""
    RELAYOUT = enum.auto()
    """Its result is all of its first input, once, in another shape, order or type."""
    MOVES = enum.auto()
    """It only copies elements."""
    REPEATS = enum.auto()
    """Its result is at least as large as its input."""
    ALONG_AXIS = enum.auto()
    """It treats each position on the axes before `axis` alone."""
    ELEMENTWISE = enum.auto()
    TOKENWISE = enum.auto()
    """It treats each position on the first two axes alone, whatever its inputs' ranks."""
    POSITIONAL = enum.auto()
    """Each token's result depends only on that token and on its position."""
    ACTIVATION = enum.auto()
    NORM = enum.auto()
    CHEAP = enum.auto()
    """Computing it again costs less than keeping its result."""
    TOLERANT = enum.auto()
    """Its inputs can bear half precision."""
    LINEAR = enum.auto()
    """It is linear in each input, so an error in one is not magnified."""
    FUSED_GRADIENT = enum.auto()
    """It is a whole gradient, and neither divides by a saved value nor compares one."""
    MATMUL = enum.auto()
    """Its time goes into matmuls, and not by the size of its result."""
    BILINEAR = enum.auto()
    """It is one float matmul or convolution, which a device may have in half precision."""
    LAYER = enum.auto()
    """It multiplies the last axis of its first input by a matrix, its second."""
    CONVOLUTION = enum.auto()
    ATTENTION = enum.auto()
    RANDOM = enum.auto()


MOVE = Trait.MOVES | Trait.CHEAP | Trait.TOLERANT | Trait.LINEAR
RESHAPE = MOVE | Trait.VIEW | Trait.RELAYOUT
POINTWISE = Trait.ELEMENTWISE | Trait.CHEAP
ARITHMETIC = POINTWISE | Trait.TOLERANT
ACTIVATION = ARITHMETIC | Trait.ACTIVATION
MATMUL = Trait.MATMUL | Trait.TOLERANT
AFFINE = ("", "weight", "bias")


@dataclass(frozen=True)
class Description:
    traits: Trait = Trait.NONE
    roles: Sequence[str] = ()
    """What PyTorch calls each input, if the operator is a layer."""
    quantized: Sequence[int] = ()
    """The inputs that hold quantized weights."""
    settings: Sequence[int] = ()
    """The inputs that configure it. A constant there is not a weight to train."""
    maps: int | None = None
    """If it is causal and can run on unpadded tokens, the input from which it takes their maps."""


DESCRIPTIONS: dict[str, Description] = {}


def declare(*operators: str, **facts: Any) -> None:
    """Add fields of a `Description` to what is known of these operators."""
    for operator in operators:
        DESCRIPTIONS[operator] = replace(DESCRIPTIONS.get(operator, Description()), **facts)


def description_of(node: ir.Node) -> Description:
    return DESCRIPTIONS.get(operator_of(node)) or Description()


def has(node: ir.Node, traits: Trait) -> bool:
    """Whether the node has any of these traits."""
    return bool(description_of(node).traits & traits)


def axis_of(node: ir.Node) -> int | None:
    """The one axis that a node with the trait `ALONG_AXIS` works on, if the file shows that."""
    if node.op_type != "ReduceSum":
        is_first = node.op_type in ("Split", "GatherElements", "ScatterElements")
        return node.attributes.get_int("axis", 0 if is_first else -1)
    axes = known(node.inputs[1]) if len(node.inputs) > 1 else None
    keeps = node.attributes.get_int("keepdims", 1)
    return int(axes.item()) if keeps and axes is not None and axes.size == 1 else None


def operators_with(trait: Trait) -> list[str]:
    return [operator for operator, each in DESCRIPTIONS.items() if trait in each.traits]


def is_random(node: ir.Node) -> bool:
    return has(node, Trait.RANDOM) or any(is_random(n) for body in bodies(node) for n in body)


def per_call(nodes: Collection[ir.Node], inputs: Iterable[ir.Value]) -> set[ir.Value]:
    """The values that differ from call to call. The rest follow from weights alone."""
    return downstream(nodes, [*inputs, *made_by(filter(is_random, nodes))])
