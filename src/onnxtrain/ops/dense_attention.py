"""`DenseAttention` over padded rows, `[rows, length, heads, width]`. And its gradient.

The inputs are `q`, `k`, `v` and a `bias` that broadcasts to the scores, and for the gradient `dy`.
"""

from dataclasses import replace

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.ops import attention_blocks as blocks
from onnxtrain.ops.attention_blocks import Operands
from onnxtrain.ops.registry import define, like


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3)


def _operands(node: Node) -> Operands:
    q, k, v = map(_swapped, node.inputs[:3])
    return Operands(q, k, v, bias=node.optional(3), scale=node.attribute("scale"))


def _expansion(node: Node) -> list[Tensor]:
    return [_swapped(blocks.output(_operands(node)))]


def _gradient_expansion(node: Node) -> list[Tensor]:
    a, dy = _operands(node), _swapped(node.input(4))
    found = blocks.gradients(replace(a, dy=dy, expected=(dy * blocks.output(a)).sum(3)), "qkv")
    return [_swapped(found[name]) for name in "qkv"]


DENSE_ATTENTION = define("DenseAttention", _expansion, like(0), scratch=lambda node: (0, 1))
DENSE_ATTENTION_GRADIENT = define(
    "DenseAttentionGradient", _gradient_expansion, like(0, 1, 2), scratch=lambda node: (0, 3)
)
