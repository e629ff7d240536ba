"""Other ways to write the operators that CUDA lacks, or computes wrongly."""

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT, operator_of
from onnxtrain.ops.quantized import GATHER, looked_up

_INT32 = ir.DataType.INT32


def formula_for_cuda(node: ir.Node) -> Rewrite | None:
    return _FORMULAS.get(operator_of(node))


def _gather_quantized(node: Node) -> list[Tensor]:
    """CUDA's kernel misplaces blocks in rows of odd lengths, and has ignored the default zero."""
    (packed, indices, scales), zeros = node.inputs[:3], node.optional(3)
    axes = node.attribute("gather_axis", 0), node.attribute("quantize_axis", 1) % 2
    if packed.dtype != ir.DataType.UINT8 or packed.rank != 2 or axes != (0, 1):
        length = (packed.dims or [None] * 8)[node.attribute("quantize_axis", 1)]
        if isinstance(length, int) and length % node.attribute("block_size", 128):
            raise OnnxTrainError(
                f"CUDA reads {packed.value.name} wrongly, since its rows end inside a block. "
                "Quantize it with a smaller block_size, or use another device."
            )
        raise UnsupportedError
    layout = node.attribute("bits", 4), node.attribute("block_size", 128)
    return [looked_up(packed, indices, scales, zeros, *layout)]


def _murmur_hash(node: Node) -> list[Tensor]:
    """Of keys of four bytes, so that dropout has the masks that it has on the CPU."""
    keys = node.input(0)
    if keys.dtype != _INT32 or node.attribute("seed") or node.attribute("positive", 1):
        raise UnsupportedError

    def shifted(x: Tensor, count: int, direction: str = "RIGHT") -> Tensor:
        return x.op("BitShift", count, direction=direction)

    def rotated(x: Tensor, count: int) -> Tensor:
        return shifted(x, count, "LEFT") + shifted(x, 32 - count)

    def folded(x: Tensor, count: int) -> Tensor:
        return x.op("BitwiseXor", shifted(x, count))

    mixed = rotated(keys.cast(ir.DataType.UINT32) * 0xCC9E2D51, 15) * 0x1B873593
    state = (rotated(mixed, 13) * 5 + 0xE6546B64).op("BitwiseXor", 4)
    return [folded(folded(folded(state, 16) * 0x85EBCA6B, 13) * 0xC2B2AE35, 16).cast(_INT32)]


def _idle_dropout(node: Node) -> list[Tensor]:
    """CUDA finds no kernel for one that lacks its optional inputs."""
    x, is_training = node.input(0), node.optional(2)
    if is_training and (is_training.known is None or is_training.known):
        raise UnsupportedError
    return [x, x.filled(1, ir.DataType.BOOL)]


_FORMULAS: dict[str, Rewrite] = {
    "Dropout": _idle_dropout,
    GATHER: _gather_quantized,
    f"{MICROSOFT}.MurmurHash3": _murmur_hash,
}
