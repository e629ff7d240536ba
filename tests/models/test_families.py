"""Whole models from the real builder, against Transformers holding the same weights."""

import graphs
import numpy as np
import pytest
import reference
import torch
from language import (
    EXACT,
    LORA,
    TOLERANCE,
    check_lora,
    genai_logits,
    make_rows,
    open_model,
    randomise,
    worst_error,
)
from tiny_models import FAMILIES

from onnxtrain import LoRA
from onnxtrain.graph import storage
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.partition import stages


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)


def oracle_gradient(oracle, name):
    """The gradient of one of the builder's weights, from those of the layers packed into it."""
    found = []
    for own, parameter in oracle.named_parameters(remove_duplicate=False):
        layer, _, kind = own.replace("final_layernorm", "norm").rpartition(".")
        parts = reference.builder_names(layer)
        for part, gradient in zip(parts, parameter.grad.chunk(len(parts)), strict=True):
            packed = reference.packed_name(part)
            if name.replace("self_attn", "attn") in (f"{part}.{kind}", f"{packed}.{kind}"):
                found.append(gradient)
    joined = torch.cat(found).numpy()
    return joined if "embed_tokens" in name else joined.T


def check_weights(original, folder, pattern):
    model, rows = open_model(folder, [pattern]), make_rows()
    loss = model.accumulate(rows)
    oracle = reference.transformers_model(original, folder)
    expected = reference.mean_loss(oracle, rows)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE)
    gradients = {key: oracle_gradient(oracle, name) for key, name in model.tuning.weights.items()}
    assert worst_error(model.gradients, gradients) < TOLERANCE
    return model


@pytest.mark.parametrize("precision", ["int4", "fp32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_matches_transformers(family, precision, original, built):
    model = check_lora(original(family), built(family, precision), make_rows())
    assert model.padded_because is None
    per_layer = 6 if family == "phi2" else 7
    assert len(model.tuning.adapters) == per_layer * (6 if family == "gemma3" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int4", "fp32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_last_layer_matches_transformers_and_deploys(family, precision, original, built, tmp_path):
    folder = built(family, precision, EXACT)
    model = check_weights(original(family), folder, "last:1")
    last = "5" if family == "gemma3" else "1"
    assert {name.split(".")[2] for name in model.tuning.weights.values()} - {"bias"} == {
        last,
        "weight",
    }

    row = make_rows([9])[0]
    row.supervised[:] = np.arange(9) == 8
    before = model.total_loss([row])
    for name, parameter in model.parameters.items():
        parameter -= 0.5 * model.gradients[name]
    deployed = model.tuning.deployed(model.parameters)
    Decoder(ModelFolder.at(folder)).write(deployed, tmp_path, model.task.vocabulary)
    logits = torch.tensor(genai_logits(tmp_path, row.ids[:-1]))
    loss = -logits.log_softmax(0)[row.ids[-1]].item()
    assert loss == pytest.approx(model.total_loss([row]), rel=TOLERANCE)
    assert loss != pytest.approx(before, rel=10 * TOLERANCE)


@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "int4"), ("llama", "fp32"), ("qwen3", "int4")]
)
def test_training_everything_matches_transformers(family, precision, original, built):
    model = check_weights(original(family), built(family, precision), "all")
    names = set(model.tuning.weights.values())
    assert "model.embed_tokens.weight" in names or "lm_head.weight" in names
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= names or family == "llama"


def test_a_tied_embedding_stays_one_weight(original, built):
    model = check_weights(original("llama"), built("llama"), "embed_tokens")
    (name,) = model.parameters
    deployed = model.tuning.deployed(model.parameters).graph
    assert {node.op_type for node in deployed.initializers[name].consumers()} == {
        "MatMul",
        "Transpose",
    }
    assert not any("lm_head" in other for other in deployed.initializers if other != name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "options"),
    [
        ("mistral", "int8", ()),
        ("llama", "int4", ("algo_config=k_quant", "block_size=16")),
        ("llama", "int4", ("prune_lm_head=true",)),
        ("llama", "int4", ("fuse_qkv=false", "fuse_mlp_gate_up=true")),
        ("mistral", "int4", ("is_symmetric=false",)),
        ("mistral", "int4", ("block_size=64",)),
        ("mistral", "int4", ("use_qdq=true",)),
    ],
)
def test_other_builder_options(family, precision, options, original, built):
    folder = built(family, precision, *options)
    check_lora(original(family), folder, make_rows())
    check_weights(original(family), folder, "last:1")


def test_label_smoothing_and_chosen_targets(original, built):
    lora = LoRA(rank=2, alpha=3, targets=["q_proj", "v_proj", "lm_head"])
    model = check_lora(original("gemma2"), built("gemma2"), make_rows(), lora, smoothing=0.1)
    assert len(model.tuning.adapters) == 5


def test_long_rows_use_the_long_rotary_tables(original, built):
    folder = built("phi3-long")
    check_lora(original("phi3-long"), folder, make_rows([17, 30, 22]))
    # In deployment each row's own length picks its tables, whatever else is in the batch.
    model, rows = open_model(folder), make_rows([16, 17, 8, 30])
    alone = sum(model.total_loss([row]) for row in rows)
    assert model.total_loss(rows) == pytest.approx(alone, rel=1e-6)


def test_a_half_precision_build_trains_in_float32(original, built, tmp_path):
    """It has MultiHeadAttention and RotaryEmbedding, and runs padded."""
    folder, rows = built("llama", "fp16"), make_rows()
    model = randomise(open_model(folder, (), LORA))
    assert "may look across tokens" in model.padded_because
    loss = model.accumulate(rows)
    oracle = reference.transformers_model(original("llama"), folder)
    tensors = reference.add_lora(oracle, model.parameters, 2)
    expected = reference.mean_loss(oracle, rows)
    expected.backward()
    # The file's norms and rotary tables are rounded to half precision, and the oracle's are not.
    assert loss == pytest.approx(expected.item(), rel=1e-3)
    assert worst_error(model.gradients, {n: t.grad for n, t in tensors.items()}) < 5e-3
    storage.save(model.tuning.deployed(model.parameters), tmp_path / "model.onnx")
    assert graphs.session(tmp_path / "model.onnx").get_outputs()[0].type == "tensor(float16)"
