"""BERT's fused embedding layer."""

import onnx_ir as ir

from onnxtrain.autodiff.registry import formula
from onnxtrain.autodiff.rules.integers import scaled
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT

_WORDS, _POSITIONS, _SEGMENTS, _GAMMA, _BETA, _MASK = range(2, 8)


@formula(f"{MICROSOFT}.EmbedLayerNormalization")
@formula(f"{MICROSOFT}.QEmbedLayerNormalization", settings=range(8, 13))
def embed_layer_normalisation(node: Node) -> list[Tensor]:
    quantized = node.source.op_type == "QEmbedLayerNormalization"

    def weight(index: int, rows: Tensor | None = None) -> Tensor:
        stored = node.input(index).op("Gather", rows) if rows else node.input(index)
        if quantized:  # The five scales follow the mask, and the five zero points follow them.
            return scaled(stored, node.input(index + 6), node.input(index + 11))
        return stored

    ids, segments, mask = node.input(0), node.optional(1), node.optional(_MASK)
    positions = None if quantized else node.optional(8)
    total = weight(_WORDS, ids) + weight(_POSITIONS, positions or node.builder.arange(ids.size(1)))
    if segments:
        total += weight(_SEGMENTS, segments)
    epsilon = node.attribute("epsilon", 1e-12)
    y = total.op("LayerNormalization", weight(_GAMMA), weight(_BETA), axis=-1, epsilon=epsilon)
    real = mask.equals(1).cast(ir.DataType.INT32) if mask else ids.zeros_like()
    return [y, real.sum(1, keepdims=False).reshape(ids.size(0)), total]
