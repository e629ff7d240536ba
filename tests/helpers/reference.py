"""The oracle for whole models: Transformers and PEFT, holding a genai folder's own weights.

It unpacks the weights by itself, from the format's definition, and shares no code with the product.
"""

import re

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper


def dequantize(node, stored):
    """A `MatMulNBits` weight as `[N, K]`."""
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    rows, columns, bits = attributes["N"], attributes["K"], attributes["bits"]

    def unpack(packed):
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)).reshape(rows, -1)

    scales = stored[node.input[2]].reshape(rows, -1, 1).astype(np.float32)
    levels = unpack(stored[node.input[1]]).reshape(rows, scales.shape[1], -1).astype(np.float32)
    has_zeros = len(node.input) > 3 and node.input[3]
    zeros = (
        unpack(stored[node.input[3]])[:, : scales.shape[1], None] if has_zeros else 2 ** (bits - 1)
    )
    return ((levels - zeros) * scales).reshape(rows, -1)[:, :columns]


def linear_weights(folder):
    """Each linear layer's `[N, K]` weight, by the builder's name for it."""
    graph = onnx.load(folder / "model.onnx").graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            levels, scales = (stored[name].astype(np.float32) for name in node.input)
            stored[node.output[0]] = levels * np.repeat(scales, len(levels) // len(scales), 0)
    for node in graph.node:
        if node.op_type in ("MatMul", "MatMulNBits") and ".MatMul.weight" in node.input[1]:
            packed = node.op_type == "MatMulNBits"
            matrix = dequantize(node, stored) if packed else stored[node.input[1]].T
            weights[node.input[1].partition(".MatMul")[0]] = matrix.astype(np.float32)
    return weights


def builder_names(name):
    """The builder's layers that make up one of Transformers', which may be packed into a third."""
    name = name.replace("self_attn", "attn").replace("attn.dense", "attn.o_proj")
    scope = name.rpartition(".")[0]
    return [f"{scope}.gate_proj", f"{scope}.up_proj"] if name.endswith("gate_up_proj") else [name]


def packed_name(name):
    return re.sub(r"\b(gate|up)_proj", "gate_up_proj", re.sub(r"\b[qkv]_proj", "qkv_proj", name))


def transformers_model(original, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        original, dtype=torch.float32, attn_implementation="eager"
    )
    weights = linear_weights(folder)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    for name, layer in layers.items():
        for source in builder_names(name):
            # A packed weight gives up its rows to its layers in turn.
            packed = packed_name(source)
            if source not in weights:
                weights[source], weights[packed] = np.split(weights[packed], [layer.out_features])
        matrix = np.concatenate([weights[source] for source in builder_names(name)])
        layer.weight.data.copy_(torch.tensor(matrix))
    return model.eval()


def mean_loss(model, rows, smoothing=0.0):
    """The loss of a right-padded batch, over its supervised tokens."""
    ids = torch.zeros(len(rows), max(len(row.ids) for row in rows), dtype=torch.int64)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)] = torch.tensor(row.ids)
        mask[index, : len(row.ids)] = 1
        labels[index, : len(row.ids)] = torch.tensor(np.where(row.supervised, row.ids, -100))
    logits = model(input_ids=ids, attention_mask=mask).logits
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=smoothing
    )


def add_lora(model, parameters, scale):
    """Add each named pair to its layer's output, and return them as tensors."""
    tensors = {name: torch.tensor(a, requires_grad=True) for name, a in parameters.items()}
    packed = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    for name, layer in model.named_modules():
        scope, dot, last = name.replace("self_attn.dense", "self_attn.o_proj").rpartition(".")
        parts = [scope + dot + part for part in packed.get(last, [last])]
        if f"{parts[0]}.lora_A.weight" in tensors:
            pairs = [[tensors[f"{part}.lora_{side}.weight"] for side in "AB"] for part in parts]
            layer.register_forward_hook(
                lambda _, x, y, pairs=pairs: (
                    y + scale * torch.cat([x[0] @ a.T @ b.T for a, b in pairs], -1)
                )
            )
    return tensors
