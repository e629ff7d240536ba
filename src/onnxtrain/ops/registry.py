"""What is known about each named operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.graph.dims import Dims
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.inference import SHAPE_FUNCTIONS
from onnxtrain.graph.walk import INTERNAL, operator_of

FLOAT = ir.DataType.FLOAT
_MOST_AXES = 8

Shapes = Sequence[tuple[ir.DataType, Dims | None]]
"""Each output's type and dimensions."""


@dataclass(frozen=True)
class Operator:
    expansion: Rewrite
    fits: Callable[[Node], bool]
    """Whether the kernel takes the node in this form."""
    scratch: Callable[[Node], tuple[int, float]]
    """The kernel's working memory: an input, and the bytes for each byte of that input."""


OPERATORS: dict[str, Operator] = {}


def is_plain(x: Tensor | None) -> bool:
    """Whether kernels read this tensor."""
    return x is not None and x.value.dtype == FLOAT and 0 < (x.rank or 0) <= _MOST_AXES


def define(
    name: str,
    expansion: Rewrite,
    shapes: Callable[[Node], Shapes],
    fits: Callable[[Node], bool] = lambda node: is_plain(node.input(0)),
    scratch: Callable[[Node], tuple[int, float]] = lambda node: (0, 0),
) -> str:
    """Returns the operator's name, with its domain."""
    operator = f"{INTERNAL}.{name}"
    OPERATORS[operator] = Operator(expansion, fits, scratch)
    SHAPE_FUNCTIONS[operator] = lambda node: shapes(view_of(node))
    return operator


def like(*indices: int) -> Callable[[Node], Shapes]:
    """For outputs that are like these inputs."""
    return lambda node: [(x.dtype, x.dims) for x in map(node.optional, indices) if x]


def has_kernel(node: ir.Node) -> bool:
    operator = OPERATORS.get(operator_of(node))
    return operator is not None and operator.fits(view_of(node))


def view_of(node: ir.Node) -> Node:
    """For reading a node. Nothing that is built on this view belongs in a graph."""
    return Node(Builder(opset=0), node)
