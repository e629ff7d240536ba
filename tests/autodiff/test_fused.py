"""Exports that went through the runtime's transformer optimizer, against those that did not."""

import copy
import functools
import io
import tempfile
import warnings

import graphs
import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

import onnxtrain

SIZES = {"vocab_size": 20, "attn_implementation": "eager", "initializer_range": 0.2}
FAMILIES = {
    "bert": lambda: transformers.BertModel(
        transformers.BertConfig(
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=24,
            max_position_embeddings=12,
            **SIZES,
        )
    ),
    "gpt2": lambda: transformers.GPT2Model(
        transformers.GPT2Config(
            n_embd=16, n_layer=2, n_head=2, n_positions=12, use_cache=False, **SIZES
        )
    ),
}
FUSED = {
    "bert": {"EmbedLayerNormalization", "Attention", "BiasGelu", "SkipLayerNormalization"},
    "gpt2": {"FastGelu", "SkipLayerNormalization"},
}
PARTS = ("query", "key", "value")


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, kinds):
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=kinds)[0]


def batch(*lengths):
    random, shape = np.random.default_rng(0), (len(lengths), max(lengths))
    mask = (np.arange(shape[1]) < np.array(lengths)[:, None]).astype(np.int64)
    return {
        "ids": random.integers(1, 20, shape),
        "mask": mask,
        "kinds": random.integers(0, 2, shape),
    }


INPUTS = batch(5, 3)


@functools.cache
def exports(family):
    """The plain export, and the optimized one."""
    torch.manual_seed(0)
    model, file = Hidden(FAMILIES[family]()).eval(), io.BytesIO()
    for parameter in model.parameters():  # The exporter would merge equal biases and scales.
        parameter.data += torch.randn_like(parameter) / 10
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(map(torch.tensor, INPUTS.values())),
            file,
            input_names=list(INPUTS),
            output_names=["y"],
            dynamic_axes={name: {0: "rows", 1: "tokens"} for name in [*INPUTS, "y"]},
            opset_version=14,
            dynamo=False,
        )
    plain = onnx.load_from_string(file.getvalue())
    optimized = optimizer.optimize_model(copy.deepcopy(plain), family, 2, 16, opt_level=0)
    with tempfile.TemporaryDirectory() as folder:
        optimized.save_model_to_file(f"{folder}/fused.onnx")
        fused = onnx.load(f"{folder}/fused.onnx")
    assert FUSED[family] <= {node.op_type for node in fused.graph.node}
    return plain, fused


def gradients(module, inputs=INPUTS):
    outputs, saved = module.forward(inputs)
    dy = np.random.default_rng(1).normal(size=outputs["y"].shape) * inputs["mask"][..., None]
    module.zero_grad()
    module.backward(saved, {"y": dy})
    return module.gradients


def packed_like_attention(plain, layer):
    """The names of a layer's three projection weights in the plain export."""
    weights = {node.name: node.input[1] for node in plain.graph.node if node.op_type == "MatMul"}
    return [weights[f"/model/encoder/layer.{layer}/attention/self/{p}/MatMul"] for p in PARTS]


@pytest.mark.parametrize("family", FAMILIES)
def test_fusing_leaves_every_gradient_as_it_was(family):
    plain, fused = exports(family)
    modules = onnxtrain.Module(plain), onnxtrain.Module(fused)
    for inputs in (INPUTS, batch(2, 7, 6)):
        expected, actual = (dict(gradients(module, inputs)) for module in modules)
        for layer in range(2 if family == "bert" else 0):
            biases = [f"model.encoder.layer.{layer}.attention.self.{p}.bias" for p in PARTS]
            for kind, names in (("weight", packed_like_attention(plain, layer)), ("bias", biases)):
                parts = [expected.pop(name) for name in names]
                expected[f"Attention_{layer}_qkv_{kind}"] = np.concatenate(parts, -1)
        assert set(actual) == set(expected)
        for name, gradient in expected.items():
            assert graphs.relative_error(actual[name], gradient) < 1e-4, name


def test_lora_adapts_each_projection_of_a_fused_attention(tmp_path):
    lora = onnxtrain.LoRA(rank=2, targets=["query", "value"])
    plain, fused = (onnxtrain.Module(model, lora=lora) for model in exports("bert"))
    pairs = list(zip(plain.parameters, fused.parameters, strict=True))
    assert pairs[-1][1] == "Attention_1.value.lora_B.weight"
    random = np.random.default_rng(2)
    for ours, theirs in pairs:
        matrix = random.normal(0, 0.05, plain.parameters[ours].shape)
        plain.parameters[ours][...] = fused.parameters[theirs][...] = matrix
    expected, actual = gradients(plain), gradients(fused)
    for ours, theirs in pairs:
        assert graphs.relative_error(actual[theirs], expected[ours]) < 1e-4, theirs
    fused.export(tmp_path / "tuned.onnx")
    deployed = graphs.run(tmp_path / "tuned.onnx", INPUTS)["y"]
    assert graphs.relative_error(deployed, plain.forward(INPUTS)[0]["y"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_attention_passes_gradients_and_unpacks(per_channel, tmp_path):
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(exports("bert")[1], source)
    options = {"extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantization.quantize_dynamic(
        source, path, per_channel=per_channel, reduce_range=True, **options
    )
    assert "QAttention" in {node.op_type for node in onnx.load(path).graph.node}
    module = onnxtrain.Module(path)
    assert (
        graphs.relative_error(module.forward(INPUTS)[0]["y"], graphs.run(path, INPUTS)["y"]) < 1e-5
    )
    with pytest.warns(UserWarning, match="1 quantized weights"):
        unpacked = onnxtrain.Module(path, trainable="Attention_0_qkv_weight")
    expected, actual = gradients(onnxtrain.Module(source)), gradients(module) | gradients(unpacked)
    assert {"Attention_0_qkv_bias", "Attention_0_qkv_weight"} <= set(actual)
    for name, gradient in actual.items():  # Within what rounding to seven bits explains.
        assert graphs.relative_error(gradient, expected[name]) < 0.1, name
