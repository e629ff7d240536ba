"""Deployed adapters in 8 bits. Decoding is bound by the bytes that each token reads."""

import numpy as np
import onnx_ir as ir

from onnxtrain.graph import editing
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import MICROSOFT, free_values, nodes_for, reads

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
_INT8_ARITHMETIC = 4


def compact(model: ir.Model, adapters: set[str]) -> None:
    """Make a `MatMulNBits` of each matmul whose matrix is made of the named weights."""
    graph = model.graph
    editing.allow_fused_operators(model)
    for node in [node for node in graph if node.op_type == "MatMul"]:
        x, matrix = reads(node)
        sources = [free_values(nodes_for([each]), [each]) for each in (x, matrix)]
        is_stored = [all(value.is_initializer() for value in each) for each in sources]
        if is_stored != [False, True] or adapters.isdisjoint(value.name for value in sources[1]):
            continue
        weights = evaluate(Tensor(Builder(editing.opset_of(model)), matrix)).T
        codes, scales = _quantized(weights)
        stored = [
            editing.add_weight(graph, f"{node.name}/{name}", array)
            for name, array in (("codes", codes), ("scales", scales))
        ]
        sizes = {"N": len(weights), "K": weights.shape[1], "block_size": codes.shape[2]}
        attributes = sizes | {"bits": 8, "accuracy_level": _INT8_ARITHMETIC}
        new = ir.node("MatMulNBits", [x, *stored], attributes, domain=MICROSOFT, name=node.name)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], [new], node.outputs, new.outputs
        )
    editing.prune(graph)


def _quantized(weights: Array) -> tuple[Array, Array]:
    rows, columns = weights.shape
    block = int(np.clip(columns & -columns, _SMALLEST_BLOCK, _LARGEST_BLOCK))
    padded = np.pad(weights.astype(np.float32), [(0, 0), (0, -columns % block)])
    blocks = padded.reshape(rows, -1, block)
    scales = (np.abs(blocks).max(2, keepdims=True) / 127).astype(weights.dtype)
    steps = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0)
    return (steps.round().clip(-127, 127) + 128).astype(np.uint8), scales[..., 0]
