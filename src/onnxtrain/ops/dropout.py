"""`SeededDropout`: dropout whose mask follows from a seed and each element's place.

So the mask is never saved, and is the same when a stage is recomputed or a run is resumed. The
operator is its own gradient.
"""

import onnx_ir as ir

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT
from onnxtrain.ops.registry import define, like


def dropped(x: Tensor, seed: Tensor, ratio: Tensor) -> list[Tensor]:
    """In stock operators: the result, and the mask."""
    int32 = ir.DataType.INT32
    places = x.builder.arange(x.shape.reduce("ReduceProd", 0)).cast(int32)
    hashes = places.op("BitwiseXor", seed).op(f"{MICROSOFT}.MurmurHash3", positive=0)
    hashes.value.type = ir.TensorType(int32)
    mask = (hashes.cast(x.dtype) >= (ratio - 0.5) * 2.0**32).reshape(x.shape)
    return [mask.where(x / (1 - ratio), 0), mask]


def _expansion(node: Node) -> list[Tensor]:
    x, seed = node.inputs
    return dropped(x, seed, x.like(node.attribute("ratio")))[:1]


SEEDED_DROPOUT = define("SeededDropout", _expansion, like(0))
