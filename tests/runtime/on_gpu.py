"""What needs a GPU. It shows results, never speed.

`test_devices` runs it on a software driver. `make test-gpu` runs it on a real one.
"""

import warnings

import chains
import graphs
import numpy as np
import pytest
import torch
from language import make_rows, open_model, randomise, read_log, worst_error

import onnxtrain
from onnxtrain import LoRA, Module
from onnxtrain.partition import stages
from onnxtrain.runtime import device_support, devices, weights
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.session import Session
from onnxtrain.training import checkpoints
from onnxtrain.training.step import Pass
from tests.partition.test_split import decoder_inputs

GPU = "cuda" if "cuda" in devices.available() else "webgpu"


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)


def adapted(folder, device, precision="fp32"):
    compute = Compute.named(device, precision)
    return randomise(open_model(folder, lora=LoRA(rank=4), compute=compute))


def kinds(program):
    return [stage.device.kind for stage in program.stages]


@pytest.mark.parametrize("device", [GPU, f"{GPU},cpu", f"cpu,{GPU}"])
def test_an_int4_decoder_has_the_gradients_of_the_cpu(device, built):
    model, expected = adapted(built(), device), adapted(built(), "cpu")
    assert list(dict.fromkeys(kinds(model.program))) == device.split(",")
    assert model.accumulate(make_rows()) == pytest.approx(expected.accumulate(make_rows()), 1e-5)
    assert worst_error(model.gradients, expected.gradients) < 1e-4


def test_experts_and_a_hybrid_have_the_gradients_of_the_cpu(built):
    model, expected = (adapted(built("qwen3.5-moe"), device) for device in (GPU, "cpu"))
    assert model.accumulate(make_rows()) == pytest.approx(expected.accumulate(make_rows()), 1e-5)
    assert worst_error(model.gradients, expected.gradients) < 1e-4


def test_values_stay_on_the_device_and_weights_go_there_once(built, monkeypatch):
    uploads = []
    monkeypatch.setattr(weights, "upload", lambda *a: uploads.append(a) or devices.upload(*a))
    model = adapted(built(), GPU)
    model.accumulate(make_rows())
    count = len(uploads)
    tape = model.tape(make_rows())
    model.accumulate(make_rows())
    assert len(uploads) == count > 10
    saved = [value for stage in tape.stages[1:] for value in stage.values()]
    there = [value for value in saved if isinstance(value, devices.Resident)]
    assert {value.value.device_name() for value in there} == {GPU}
    assert sum(value.nbytes for value in there) > 0.9 * sum(value.nbytes for value in saved)


@pytest.mark.filterwarnings("ignore")
def test_a_module_trains_all_weights_across_devices(built):
    path = built("llama", "fp32") / "model.onnx"
    inputs = decoder_inputs(path)
    modules = [Module(path, device=device) for device in ([GPU, "cpu"], "cpu")]
    dy = np.random.default_rng(0).normal(size=(3, 7, 1)) * inputs["attention_mask"][..., None]
    for module in modules:
        outputs, saved = module.forward(inputs)
        assert all(type(array) is np.ndarray for array in outputs.values())
        module.backward(saved, {"logits": dy * np.cos(np.arange(outputs["logits"].shape[-1]))})
    assert max(chains.errors(*(module.gradients for module in modules)).values()) < 1e-4


@pytest.mark.skipif(GPU != "webgpu", reason="is for plug-ins")
def test_a_plug_in_that_computes_wrongly_is_refused(cli, monkeypatch):
    def slightly_off(session, *arguments, run=Session.run, **keywords):
        factor = 1 if session.device == devices.CPU else 1.01
        return {name: factor * y for name, y in run(session, *arguments, **keywords).items()}

    device_support.require_right_results.cache_clear()
    monkeypatch.setattr(Session, "run", slightly_off)
    with pytest.raises(onnxtrain.OnnxTrainError, match=f"{GPU} gives wrong results"):
        Module(graphs.mlp()[0], device=GPU)
    assert "gives wrong results" in cli("doctor", fails=True).out


def test_nodes_that_are_left_to_the_cpu_are_named():
    weight = {"w": np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)}
    nodes = [graphs.node("MatMul", "x,w", "a"), graphs.node("Det", "a")]
    model = graphs.model(nodes, {"x": weight["w"]}, "y", weight)
    with pytest.warns(UserWarning, match=rf"{GPU} leaves these nodes to the CPU: .*\d Det"):
        Module(model, device=GPU)
    with warnings.catch_warnings(action="error"):
        Module(graphs.model(nodes[:1], {"x": weight["w"]}, "a", weight), device=GPU)
    with pytest.raises(onnxtrain.OnnxTrainError, match=f"The last is {GPU}:"):
        Module(model, device=f"{GPU}:77")


@pytest.mark.parametrize("train", ["lora", "all"])
def test_ten_steps_follow_the_cpu_and_resume_on_it(train, finetune, built, tmp_path):
    options = "--schedule", "constant", "--valid", "none", "--batch-size", 2, "--report-to", "none"
    options += "--train", train, "--lr", 3e-4, "--save-every", 10, "--weight-decay", 0.1
    model = built("llama", "int4" if train == "lora" else "fp32")
    finetune(*options, "--steps", 12, "--precision", "fp32", model=model, output="cpu")
    finetune(*options, "--steps", 10, "--device", GPU, model=model)
    finetune(*options, "--steps", 12, "--resume", model=model)
    for step in (10, 12):
        ours, theirs = (
            checkpoints.first_whole(tmp_path / run / "checkpoints", [step], print).parameters
            for run in ("run", "cpu")
        )
        assert max(np.abs(ours[name] - theirs[name]).max() for name in theirs) < 1e-4
    for ours, theirs in zip(read_log(tmp_path / "run"), read_log(tmp_path / "cpu"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_gpt2_trains_on_real_fp16_kernels():
    # Imported here, so that the other tests run whichever PyTorch the GPU's machine has.
    import trainers

    from onnxtrain.torch import ORTModule

    def losses(device, dtype):
        model, batch = trainers.model_of("gpt2 causal"), torch.arange(24).reshape(3, 8) * 7 % 50
        module = ORTModule(model, device=device) if device else model
        optimizer, scaler = torch.optim.AdamW(model.parameters(), 3e-3), torch.GradScaler("cpu")
        for _ in range(12):
            with torch.autocast("cpu", dtype, enabled=bool(device)):
                loss = module(input_ids=batch, labels=batch).loss
            optimizer.zero_grad()
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() == scale:
                yield loss.item()

    with warnings.catch_warnings(record=True, action="always") as seen:
        ours = list(losses(GPU, torch.float16))
    assert not any("no fp16 kernels" in str(each.message) for each in seen)
    exact = list(losses(None, torch.bfloat16))[: len(ours)]
    assert len(ours) >= 8
    assert ours[-1] < 0.9 * ours[0]
    assert ours == pytest.approx(exact, rel=5e-3)
    assert ours[0] != pytest.approx(exact[0], rel=3e-7)  # The products really were rounded.


def test_real_fp16_needs_its_loss_scale(built):
    """An int4 build with fp16 activations, as for a GPU."""
    folder = built("llama", "int4", provider="webgpu")
    exact, model = adapted(folder, "cpu"), adapted(folder, GPU, "fp16")
    weight = 1e-7  # As in a batch of ten million tokens.

    def gradients(each):
        each.sums.clear()
        each.strategy._run(make_rows(), Pass(True, lambda *_: None, weight=weight))
        return each.gradients

    assert 1e-4 < worst_error(gradients(model), gradients(exact)) < 2e-2
    model.compute.scale.value = 1.0
    assert worst_error(gradients(model), exact.gradients) > 0.2
