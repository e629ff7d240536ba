"""What CUDA would be given and what would travel, with the CPU in its place."""

import json
import re

import chains
import encoders
import graphs
import numpy as np
import onnx
import onnx_ir as ir
import pretend_cuda
import pytest
import torch
from language import make_rows, open_model, randomise, read_log, worst_error

import onnxtrain
from onnxtrain import SGD, AdamW, LoRA, Module, OnnxTrainError, clip_grad_norm
from onnxtrain.graph.evaluate import evaluate
from onnxtrain.graph.expression import Builder, Node
from onnxtrain.lora.adapters import RunLoRA
from onnxtrain.ops import attention_blocks, expert_linear
from onnxtrain.ops.quantized import GATHER
from onnxtrain.partition import stages
from onnxtrain.runtime import device_loss
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.cuda_forms import formula_for_cuda
from onnxtrain.runtime.devices import Resident
from onnxtrain.training import checkpoints

QUIETLY = "--valid", "none", "--schedule", "constant", "--report-to", "none"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    return pretend_cuda.pretend(monkeypatch)


def adapted(folder, device, lora=None):
    model = open_model(folder, lora=lora or LoRA(rank=4), compute=Compute.named(device, "fp32"))
    model.stay_on_devices()
    return randomise(model)


def require_like_the_cpu(folder, lora=None):
    model, expected = (adapted(folder, device, lora) for device in ("cuda", "cpu"))
    for _ in range(2):  # The second adds to the first.
        loss = model.accumulate(make_rows())
        assert loss == pytest.approx(expected.accumulate(make_rows()), 1e-5)
    assert worst_error(model.gradients, expected.gradients) < 1e-4


def operators_in(gpu):
    text = "".join(onnx.printer.to_text(onnx.load_from_string(each)) for each in gpu.graphs)
    return set(re.findall(r"= ([\w.]+) ?[(<]", text))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3.5-moe", "gpt-oss"])
def test_the_forms_for_cuda_have_the_gradients_of_the_cpu(family, built, gpu):
    require_like_the_cpu(built(family))
    found = {name.removeprefix("com.microsoft.") for name in operators_in(gpu)}
    assert "Softmax" in found
    assert not found & {"GroupQueryAttention", "GatherBlockQuantized", "Unique", "Scan"}


def test_what_is_too_large_for_a_gpu_goes_in_blocks(built, monkeypatch):
    monkeypatch.setattr(attention_blocks, "GPU_BLOCK_SCORES", 200)
    monkeypatch.setattr(attention_blocks, "FEWEST_QUERIES", 4)
    monkeypatch.setattr(device_loss, "LOGIT_BYTES", 4 * 320 * 7)
    monkeypatch.setattr(expert_linear, "_GPU_WEIGHTS", 40_000)
    require_like_the_cpu(built("gpt-oss"))


def test_dropout_has_the_masks_of_the_cpu(built, gpu):
    require_like_the_cpu(built(), RunLoRA(rank=4, dropout=0.3))
    assert "BitShift" in operators_in(gpu)
    assert "com.microsoft.MurmurHash3" not in operators_in(gpu)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("columns", [96, 40])
def test_a_quantized_lookup_is_exact(bits, zeros, columns):
    random, builder, blocks = np.random.default_rng(0), Builder(21), -(-columns // 32)
    codes, points = (
        builder.constant(random.integers(0, 256, (5, -(-count * bits // 8)), np.uint8))
        for count in (columns, blocks)
    )
    scales = builder.constant(random.normal(size=(5, blocks)).astype(np.float32))
    operands = builder.constant([[4, 0], [-2, 4]]), scales, points if zeros else None
    stock = codes.op(GATHER, *operands, bits=bits, block_size=32)
    node = stock.value.producer()
    (ours,) = formula_for_cuda(node)(Node(builder, node))
    assert np.array_equal(evaluate(ours), evaluate(stock))


def test_a_table_that_cuda_would_misread_is_refused():
    builder = Builder(21)
    codes, scales = (
        builder.input("table", ir.DataType.INT4, 5, 40),
        builder.constant(np.ones((5, 2), "f")),
    )
    node = codes.op(GATHER, builder.constant([0]), scales, block_size=32).value.producer()
    with pytest.raises(OnnxTrainError, match="CUDA reads table wrongly"):
        formula_for_cuda(node)(Node(builder, node))


def modules():
    inputs = {"x": np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)}
    return [Module(graphs.mlp()[0], device=device) for device in ("cuda", "cpu")], inputs


def train(module, optimizer, inputs):
    module.zero_grad()
    outputs, saved = module.forward(inputs)
    module.backward(saved, outputs)
    clip_grad_norm(module, 0.01)
    optimizer.step()


@pytest.mark.parametrize(
    "make",
    [
        lambda module: AdamW(module, 0.01, weight_decay=0.1),
        lambda module: SGD(module, 1),
        lambda module: SGD(module, 1, momentum=0.9, weight_decay=0.01),
    ],
)
def test_an_optimizer_updates_on_the_device(make):
    both, inputs = modules()
    optimizers = list(map(make, both))
    for _ in range(3):
        for module, optimizer in zip(both, optimizers, strict=True):
            train(module, optimizer, inputs)
    assert all(isinstance(each, Resident) for each in both[0]._network.weights.values())
    for ours, theirs in [
        [module.parameters for module in both],
        [optimizer.state_dict() for optimizer in optimizers],
    ]:
        assert max(chains.errors(ours, theirs).values()) < 1e-5


def test_arrays_that_were_read_stay_in_step():
    both, inputs = modules()
    kept = []
    for module in both:
        train(module, optimizer := AdamW(module, 0.01), inputs)
        arrays = [*module.parameters.values(), *module.gradients.values()]
        arrays += [array for name, array in optimizer.state_dict().items() if "/" in name]
        for _ in range(2):
            for array in arrays:
                array *= 0.5
            outputs, saved = module.forward(inputs)
            module.backward(saved, outputs)
            optimizer.step()
        kept.append(dict(enumerate(arrays)))
    assert max(chains.errors(*kept).values()) < 1e-5


def test_a_step_moves_no_weights(tmp_path, gpu):
    encoders.export_bert(tmp_path / "bert", hidden_dropout_prob=0)
    rows = [{"text": f"the {thing}", "label": thing} for thing in encoders.THINGS * 4]
    moved = []
    run = onnxtrain.finetune(
        tmp_path / "bert",
        rows,
        tmp_path / "run",
        **{"steps": 4, "batch_size": 2, "valid": "none", "device": "cuda", "report_to": "none"},
        on_log=lambda _: moved.append(gpu.moved),
    )
    weights = checkpoints.latest(run.path / "checkpoints", print).parameters.values()
    assert moved[3] - moved[2] < 0.2 * sum(each.nbytes for each in weights)


def test_preferences_follow_the_cpu(finetune, tmp_path):
    rows = [{"prompt": f"what is {n}", "chosen": "red " * n, "rejected": "a"} for n in range(1, 5)]
    options = "--data", encoders.write_rows(tmp_path / "rows.jsonl", rows), "--steps", 3, *QUIETLY
    for device in ("cuda", "cpu"):
        finetune(*options, "--device", device, "--precision", "fp32", output=device)
    for ours, theirs in zip(read_log(tmp_path / "cuda"), read_log(tmp_path / "cpu"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_the_gpu_takes_what_fits(finetune, built, tmp_path):
    def plan(*options, **keywords):
        options = "--dry-run", "--json", *QUIETLY, *options
        return finetune(*options, model=built("gemma3"), **keywords)

    def on_gpu(*options):
        return json.loads(plan("--device", "cuda,cpu", *options).out)["memory"]["devices"]

    whole = on_gpu()["cuda"]
    least = re.search(r"at least (\d+MB) on cuda", plan(*alone("1KB"), fails=True).err)[1]
    assert json.loads(plan(*alone(least)).out)["memory"]["devices"]["cuda"]["stages"] > 3
    limit = whole["expected"] // 2000
    part = on_gpu("--max-memory", f"cuda={limit}KB,cpu=9GB")["cuda"]
    assert part["expected"] <= part["limit"] == limit * 1000
    assert 0 < part["stages"] - part["recomputed"] < whole["stages"]
    assert on_gpu("--max-memory", "cuda=1KB") == {}


def alone(limit):
    return "--device", "cuda", "--max-memory", f"cuda={limit}"


@pytest.mark.slow
def test_a_split_run_follows_the_cpu_and_keeps_its_limits(finetune, cli, tmp_path):
    options = "--steps", 3, "--rank", 128, "--lr", 1e-4, *QUIETLY[:4]
    finetune(*options, *QUIETLY[4:], "--precision", "fp32", output="cpu")
    said = finetune(*options, "--device", "cuda,cpu", "--max-memory", "cuda=6MB").err
    assert re.search(r"each device has: cuda [1-9], cpu [1-9]", said)
    assert "cuda=6MB" in (tmp_path / "run/report.html").read_text()
    cli("finetune", "--config", tmp_path / "run/config.toml", "--output", tmp_path / "again")
    for name in ("run", "again"):
        for ours, theirs in zip(read_log(tmp_path / name), read_log(tmp_path / "cpu"), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ("cuda=1GB", "not a GPU of --device"),
        ("1GB,cpu=2GB", "names a device twice"),
        ("gpu=1GB", 'no device "gpu"'),
        ("cuda=lots", "is not a size"),
    ],
)
def test_wrong_limits_are_errors(limits, message, finetune):
    assert message in finetune("--max-memory", limits, fails=True).err


@pytest.mark.slow
def test_a_full_gpu_leaves_the_last_step_saved(built, chat_file, tmp_path, gpu):
    def finetune(output, **options):
        options |= {"steps": 4, "valid": "none", "report_to": "none", "device": "cuda"}
        return onnxtrain.finetune(built(), chat_file, tmp_path / output, **options)

    logged = []
    gpu.is_full = lambda: len(logged) == 2
    with pytest.raises(OnnxTrainError, match=r"cuda has run out of memory.*--max-memory cuda="):
        finetune("run", on_log=logged.append)
    assert checkpoints.steps_in(tmp_path / "run/checkpoints") == [2]
    logged.clear()
    finetune("run", resume=True)
    finetune("whole")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


def test_ortmodule_lends_its_tensors(monkeypatch, gpu):
    from onnxtrain.torch import ORTModule, function

    monkeypatch.setattr(function, "_lies_on", lambda tensor, device: device.is_gpu)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(160, 160), torch.nn.Tanh(), torch.nn.Linear(160, 160)]
    model, x = torch.nn.Sequential(*layers), torch.randn(3, 160, requires_grad=True)
    module, found = ORTModule(model, device="cuda"), []
    for each in (module, module, model):
        before = gpu.moved
        found.append(torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()]))
        assert gpu.moved - before < 1000 or len(found) == 1
    torch.testing.assert_close(found[1], found[2])
