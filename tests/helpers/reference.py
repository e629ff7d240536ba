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


def expert_weights(folder):
    """Each quantized stack of experts as `[experts, N, K]`, by the builder's name for it."""
    graph = onnx.load(folder / "model.onnx").graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {}
    for node in (node for node in graph.node if node.op_type == "QMoE"):
        (bits,) = (each.i for each in node.attribute if each.name == "expert_weight_bits")
        for codes, scales in (node.input[2:4], node.input[5:7]):
            shifts, sizes = np.arange(0, 8, bits, dtype=np.uint8), stored[codes].shape[:2]
            levels = ((stored[codes][..., None] >> shifts) & (2**bits - 1)).astype(np.float32)
            factors = stored[scales].reshape(*sizes, -1, 1).astype(np.float32)
            blocks = levels.reshape(*factors.shape[:3], -1) - 2 ** (bits - 1)
            weights[codes.removesuffix(".qweight")] = (blocks * factors).reshape(*sizes, -1)
    return weights


_RENAMED = {
    r"language_model\.": "",
    r"self_attn\.(dense|out_proj)": "self_attn.o_proj",
    r"feed_forward\.w1": "mlp.gate_proj",
    r"feed_forward\.w3": "mlp.up_proj",
    r"feed_forward\.w2": "mlp.down_proj",
    r"in_proj_(\w+)": r"\1_proj",
    r"shared_expert\.": "",
    r"mlp\.shared_expert_gate": "shared_expert_gate",
    r"(mlp|feed_forward)\.(gate|router)$": "moe.router",
    r"(mlp|feed_forward)\.experts": "moe.experts",
}


def our_name(name):
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def builder_names(name):
    """The builder's layers that make up one of Transformers', which may be packed into a third."""
    name = our_name(name).replace("self_attn", "attn")
    scope = name.rpartition(".")[0]
    return [f"{scope}.gate_proj", f"{scope}.up_proj"] if name.endswith("gate_up_proj") else [name]


def packed_name(name):
    return re.sub(r"\b(gate|up)_proj", "gate_up_proj", re.sub(r"\b[qkv]_proj", "qkv_proj", name))


def transformers_model(original, folder):
    config = transformers.AutoConfig.from_pretrained(original)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(original, dtype=torch.float32, attn_implementation="eager")
    weights, experts = linear_weights(folder), expert_weights(folder)
    for name, parameter in model.named_parameters():
        if (stack := experts.get(our_name(name))) is not None:
            if config.model_type == "gpt_oss":
                stack = stack.swapaxes(1, 2)
            elif name.endswith("gate_up_proj"):  # The builder interleaves the two halves.
                stack = np.concatenate([stack[:, 0::2], stack[:, 1::2]], 1)
            parameter.data.copy_(torch.tensor(stack))
    for name, layer in model.named_modules():
        is_layer = isinstance(layer, torch.nn.Linear) or our_name(name).endswith("moe.router")
        if not is_layer or ".visual." in name:
            continue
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
        scope, dot, last = our_name(name).rpartition(".")
        is_whole = f"{our_name(name)}.lora_A.weight" in tensors
        parts = [scope + dot + part for part in ([last] if is_whole else packed.get(last, [last]))]
        if f"{parts[0]}.lora_A.weight" in tensors:
            pairs = [[tensors[f"{part}.lora_{side}.weight"] for side in "AB"] for part in parts]
            layer.register_forward_hook(
                lambda _, x, y, pairs=pairs: (
                    y + scale * torch.cat([x[0] @ a.T @ b.T for a, b in pairs], -1)
                )
            )
    return tensors
