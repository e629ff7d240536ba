"""`NarrowToInt8` and `NarrowToInt16`: integers, and a scale for each block of the last axis.

`Widen` makes floats of the two again.
"""

import functools

import onnx_ir as ir

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.ops.registry import FLOAT, Shapes, define

BLOCK = 32


def _in_blocks(x: Tensor) -> Tensor:
    return x.reshape(x.span(0, -1), x.size(-1) // BLOCK, BLOCK)


def _expansion(dtype: ir.DataType, node: Node) -> list[Tensor]:
    x, most = node.input(0), 2 ** (dtype.bitwidth - 1) - 1
    blocks = _in_blocks(x)
    # A maximum may pass over NaN, and a sum does not.
    largest = blocks.op("Abs").reduce("ReduceMax", -1) + (blocks * 0).sum(-1)
    codes = (blocks * (largest < 1e-30).where(0, most / largest)).op("Round").cast(dtype)
    return [codes.reshape(x.shape), (largest / most).reshape(blocks.span(0, -1))]


def _shapes(dtype: ir.DataType, node: Node) -> Shapes:
    *leading, width = node.input(0).dims or ()
    return [(dtype, (*leading, width)), (FLOAT, (*leading, int(width) // BLOCK))]


def _widened(node: Node) -> list[Tensor]:
    codes, scales = node.inputs
    return [(_in_blocks(codes.cast(FLOAT)) * scales.unsqueeze(-1)).reshape(codes.shape)]


NARROW = {
    dtype: define(name, functools.partial(_expansion, dtype), functools.partial(_shapes, dtype))
    for name, dtype in {
        "NarrowToInt8": ir.DataType.INT8,
        "NarrowToInt16": ir.DataType.INT16,
    }.items()
}
WIDEN = define("Widen", _widened, lambda node: [(FLOAT, node.input(0).dims)], lambda node: True)
