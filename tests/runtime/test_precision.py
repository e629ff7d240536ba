"""Mixed precision on the CPU, which keeps activations in half. `on_webgpu` has real kernels."""

import json

import graphs
import numpy as np
import onnx_ir as ir
import pytest
import torch
from graphs import node, relative_error
from language import (
    genai_logits,
    make_rows,
    open_model,
    randomise,
    read_log,
    require_foreseen_sizes,
    stored_bytes,
    worst_error,
)
from trainers import logged, trainer_for

import onnxtrain
from onnxtrain import GradientError, LoRA, Module
from onnxtrain.runtime import loss_scale
from onnxtrain.runtime.compute import Compute
from onnxtrain.torch import ORTModule
from tests.torch.test_ortmodule import Net

pytestmark = pytest.mark.filterwarnings("ignore:cpu has no")
RANDOM = np.random.default_rng(0)
ROUNDING = {"fp16": 2**-11, "bf16": 2**-8}


def saved_bytes(model):
    tape = model.tape(make_rows([90, 85]))
    return sum({id(a): a.nbytes for stage in tape.stages for a in stage.values()}.values())


@pytest.mark.parametrize("precision", ROUNDING)
def test_activations_are_saved_in_half_and_gradients_only_round(precision, built):
    exact, mixed = (
        randomise(open_model(built(), lora=LoRA(rank=4), compute=Compute.named("cpu", each)))
        for each in ("fp32", precision)
    )
    assert mixed.accumulate(make_rows()) == exact.accumulate(make_rows())
    assert 0 < worst_error(mixed.gradients, exact.gradients) < 8 * ROUNDING[precision]
    assert saved_bytes(mixed) < 0.7 * saved_bytes(exact)
    require_foreseen_sizes(mixed)
    assert f"cpu has no {precision} kernels, so it computes in fp32" in mixed.program.notices[0]


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize(
    "tail",
    [
        [node("Add", "a,mask", "b"), node("Max", "b,mask", "c"), node("Softmax", "c")],
        [node("Add", "a,far", "b"), node("LogSoftmax", "b")],
        [node("Tanh", "a", "b"), node("Mul", "b,b", "c"), node("ReduceMax", "c")],
        [node("Add", "a,huge", "b"), node("LayerNormalization", "b,far")],
        [node("MatMul", "a,steep", "b"), node("Cos", "b")],
    ],
    ids=["a mask", "large logits", "a maximum", "a large residual", "many periods"],
)
def test_what_half_precision_would_spoil_stays_in_float(tail, precision):
    weights = {
        "w": RANDOM.normal(size=(4, 4)),
        "mask": np.triu(np.full((4, 4), np.finfo("f").min), 1),
        "far": np.full(4, 300),
        "steep": 200 * np.eye(4),
        "huge": 1e5 * RANDOM.normal(size=(4, 4)),
    }
    weights = {name: np.float32(array) for name, array in weights.items()}
    x = {"x": 0.3 * RANDOM.normal(size=(4, 4)).astype("f")}
    model, found = graphs.model([node("MatMul", "x,w", "a"), *tail], x, weights=weights), []
    for each in ("fp32", precision):
        module = Module(model, trainable="w", precision=each)
        outputs, saved = module.forward(x)
        module.backward(
            saved, {"y": np.cos(np.arange(outputs["y"].size)).reshape(outputs["y"].shape)}
        )
        found.append(module.gradients["w"])
    assert relative_error(*found) < 2 * ROUNDING[precision]


def test_an_overflow_skips_the_step_and_halves_the_scale(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    module = Module(graphs.mlp()[0], loss=onnxtrain.MSE(), precision="fp16")
    optimizer = onnxtrain.AdamW(module)
    batch = {"x": np.ones((2, 5), "f"), "target": np.full((2, 3), 50, "f")}
    before = {name: array.copy() for name, array in module.parameters.items()}
    module.loss_scale = 2.0**127
    with pytest.warns(UserWarning, match="overflowed in 1 steps"):
        onnxtrain.fit(module, [batch], optimizer)
    np.testing.assert_equal(module.parameters, before)
    assert module.loss_scale == 2.0**126 and optimizer.state_dict()["steps"] == 0
    module.loss_scale = 8
    onnxtrain.fit(module, [batch], optimizer, epochs=3)
    assert module.loss_scale == 16 and optimizer.state_dict()["steps"] == 3
    batch["x"][0, 0] = np.nan
    with pytest.raises(GradientError, match="at any loss scale"):
        onnxtrain.fit(module, [batch], optimizer, epochs=20)


def test_the_command_logs_a_skipped_step_and_resumes_with_its_scale(
    finetune, tmp_path, monkeypatch
):
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**130)
    options = "--precision", "fp16", "--schedule", "constant"
    said = finetune(*options, "--steps", 9, output="whole").err
    assert "Step 1 overflowed fp16" in said and "cpu has no fp16 kernels" in said
    finetune(*options, "--steps", 2)
    finetune(*options, "--steps", 9, "--resume")
    _, first, second, *_, last, _ = log = read_log(tmp_path / "run")
    assert log == read_log(tmp_path / "whole")
    assert first["skipped"] and first["grad_norm"] is None and "skipped" not in last
    assert second["loss_scale"] == first["loss_scale"] / 2
    refusal = finetune("--resume", *options, "--precision", "fp32", fails=True)
    assert "precision was fp16" in refusal.err


def test_an_int4_build_with_fp16_activations_trains_and_deploys(finetune, built, tmp_path):
    source = built("llama", "int4", provider="webgpu")
    logits = ir.load(source / "model.onnx").graph.outputs[0]
    assert logits.dtype == ir.DataType.FLOAT16
    summary = json.loads(finetune("--steps", 12, "--precision", "fp16", "--json", model=source).out)
    assert summary["valid_loss"] < 0.9 * summary["valid_loss_before"]
    assert stored_bytes(source).items() <= stored_bytes(tmp_path / "run/model").items()
    # This machine has no such GPU, so the deployed folder runs on its CPU.
    config = json.loads((path := tmp_path / "run/model/genai_config.json").read_text())
    config["model"]["decoder"]["session_options"]["provider_options"] = []
    path.write_text(json.dumps(config))
    tuned, row = open_model(tmp_path / "run/model"), make_rows([6])[0]
    scores = genai_logits(tmp_path / "run/model", row.ids[:-1]).astype(np.float64)
    row.supervised[:] = np.arange(6) == 5
    deployed = np.log(np.exp(scores).sum()) - scores[row.ids[-1]]
    assert deployed == pytest.approx(tuned.total_loss([row]), rel=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_is_followed_without_another_export(dtype):
    module, x = ORTModule(Net(lambda net, x: net.b(net.a(x) * net.b(x)))), torch.randn(9, 4)
    exact = torch.autograd.grad(module(x).square().sum(), module.a.weight)[0]
    with torch.autocast("cpu", dtype), pytest.warns(UserWarning, match="saved activations in"):
        loss = module(x).square().sum()
    assert 0 < relative_error(torch.autograd.grad(loss, module.a.weight)[0], exact) < 2e-2
    assert vars(module)["_engine"].exports == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [("gpt2 causal", "fp16"), ("gpt2 causal", "bf16"), ("t5 translation", "fp16")],
)
def test_the_trainer_stays_near_float32(name, precision, tmp_path):
    stock = trainer_for(name, tmp_path, ours=False)
    stock.train()
    ours = trainer_for(name, tmp_path, ours=True, use_module_with_loss=True, **{precision: True})
    with pytest.warns(UserWarning, match=f"saved activations in {precision}"):
        ours.train()
    assert logged(ours) == pytest.approx(logged(stock), rel=2e-3)
    assert {parameter.dtype for parameter in ours.model.parameters()} == {torch.float32}


@pytest.mark.slow
def test_the_trainer_skips_a_forced_overflow(tmp_path):
    trainer = trainer_for("bert sequence", tmp_path, ours=True, fp16=True, max_steps=1)
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    trainer.model.classifier.bias.register_hook(lambda gradient: gradient * torch.inf)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)
    assert trainer.accelerator.scaler.get_scale() == 2**15
