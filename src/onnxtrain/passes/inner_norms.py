"""Builds for GPUs have the q and k norms inside `GroupQueryAttention`, which a CPU refuses."""

import onnx_ir as ir

from onnxtrain.autodiff.rules.norms import norm_by_head
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.walk import MICROSOFT, operator_of

_GROUPED = f"{MICROSOFT}.GroupQueryAttention"
_Q_NORM, _K_NORM = 14, 15
NORMS = slice(_Q_NORM, _K_NORM + 1)


def take_out_norms(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if operator_of(node) == _GROUPED and any(node.inputs[NORMS]):
            editing.rewrite(node, _with_outer_norms, editing.opset_of(model))


def _with_outer_norms(node: Node) -> list[Tensor]:
    inputs, attributes = list(map(node.optional, range(len(node.source.inputs)))), node.attributes
    if not node.optional(1):
        heads = [attributes[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
        inputs[:3] = node.input(0).split([n * node.input(_Q_NORM).size(0) for n in heads], -1)
    usual = attributes.pop("qk_norm_epsilon", 1e-6)
    for index, (name, weight) in enumerate((("q", _Q_NORM), ("k", _K_NORM))):
        x, epsilon = inputs[index], attributes.pop(f"{name}_norm_epsilon", usual)
        inputs[index] = x and norm_by_head(x, node.input(weight), epsilon, rank=3)
        inputs[weight] = None
    return node.builder.emit(_GROUPED, inputs, len(node.outputs), **attributes)
