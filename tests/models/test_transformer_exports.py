"""Transformers of each kind, from both of PyTorch's exporters, against PyTorch's gradients."""

import numpy as np
import pytest
import torch
import transformers
from graphs import relative_error
from torch_exports import EXPORTERS, Positional, export, perturbed

import onnxtrain
from onnxtrain.graph import storage
from onnxtrain.weights.selection import expose_weights, weights_of

TOLERANCE = 1e-4
VOCABULARY = 50
_ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
}


def text(rows, length, prefix=""):
    """Ids with a mask under which each row is one token shorter than the last."""
    mask = torch.arange(length) < length - torch.arange(rows)[:, None]
    ids = torch.randint(1, VOCABULARY, (rows, length))
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask.long()}


def vit():
    config = transformers.ViTConfig(**_ENCODER, image_size=12, patch_size=4, num_labels=5)
    model = transformers.ViTForImageClassification(config)
    return model, lambda rows, _: {"pixel_values": torch.randn(rows, 3, 12, 12)}


def bert():
    config = transformers.BertConfig(**_ENCODER, vocab_size=VOCABULARY, max_position_embeddings=16)
    return (
        transformers.BertForMaskedLM(config),
        lambda rows, length: (
            text(rows, length) | {"token_type_ids": torch.randint(2, (rows, length))}
        ),
    )


def gpt2():
    config = transformers.GPT2Config(
        n_embd=24, n_layer=1, n_head=3, n_positions=16, vocab_size=VOCABULARY, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config), text


def t5():
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 3}
    config = transformers.T5Config(
        **sizes, vocab_size=VOCABULARY, use_cache=False, attn_implementation="eager"
    )
    return transformers.T5ForConditionalGeneration(
        config
    ), lambda rows, length: text(rows, length) | text(rows, length - 1, "decoder_")


def whisper():
    sizes = {"d_model": 24, "encoder_layers": 1, "encoder_ffn_dim": 40, "num_mel_bins": 7}
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=3, max_source_positions=6)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return model, lambda rows, _: {"input_features": torch.randn(rows, 7, 12)}


MODELS = {build.__name__: build for build in (vit, bert, gpt2, t5, whisper)}


def exported(kind, exporter, folder):
    torch.manual_seed(0)
    model, draw = MODELS[kind]()
    sample = draw(2, 6)
    axes = {
        name: {0: "rows", 1: f"{name}_length"} if tensor.ndim == 2 else {0: "rows"}
        for name, tensor in sample.items()
    }

    def call(model, *inputs):
        return model(**dict(zip(sample, inputs, strict=True)))[0]

    wrapped = Positional(perturbed(model), call)
    return model, draw, export(wrapped, sample, axes, ["y"], folder / "model.onnx", exporter)


def as_pytorch_has_them(module, path, model):
    """The module's gradients by PyTorch's parameter, whose tied copies in the file add up."""
    expose_weights(loaded := storage.load(path))
    names = {weight.value.name: weight.name for weight in weights_of(loaded.graph)}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    gradients = {}
    for key, stored in module.parameters.items():
        parameter, gradient = parameters[names[key]], module.gradients[key]
        if not np.array_equal(stored, parameter.detach()):
            np.testing.assert_array_equal(stored.T, parameter.detach())
            gradient = gradient.T
        gradients[parameter] = gradients.get(parameter, 0) + gradient
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_match_pytorch(kind, exporter, tmp_path):
    model, draw, path = exported(kind, exporter, tmp_path)
    module = onnxtrain.Module(path).eval()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for rows, length in [(3, 9), (1, 4)]:
        inputs = draw(rows, length)
        y = model(**inputs)[0]
        dy = torch.randn_like(y)
        model.zero_grad()
        y.backward(dy)
        module.zero_grad()
        outputs, saved = module.forward({name: each.numpy() for name, each in inputs.items()})
        module.backward(saved, {"y": dy.numpy()})
        assert relative_error(outputs["y"], y.detach()) < TOLERANCE

        gradients = as_pytorch_has_them(module, path, model)
        assert set(gradients) == set(trained.values())
        largest = max(each.grad.norm() for each in trained.values())
        for name, parameter in trained.items():
            if name.endswith(("key.bias", "k_proj.bias")):
                # Softmax ignores a shift, so this gradient is zero but for rounding.
                assert np.linalg.norm(gradients[parameter]) < 1e-6 * largest, name
            else:
                assert relative_error(gradients[parameter], parameter.grad) < TOLERANCE, name
