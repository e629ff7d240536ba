"""The memory plan. Runs under a limit are processes of their own, as the limit is the process's."""

import json
import re
import subprocess
import sys

import graphs
import numpy as np
import psutil
import pytest
import tiny_models
from language import open_model, read_log, require_foreseen_sizes

from onnxtrain import LoRA, OnnxTrainError, machine
from onnxtrain.graph import mapping, storage
from onnxtrain.partition import stages
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime import plan
from onnxtrain.runtime.footprint import Footprint
from onnxtrain.runtime.program import Program
from onnxtrain.units import parse_bytes

MB = 10**6


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A float model of 100 MB, and rows whose activations take 300 MB."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 256, "intermediate_size": 2560, "num_hidden_layers": 12}
    original = tiny_models.save_original("mistral", folder / "original", **sizes)
    model = tiny_models.build(original, folder / "model", "fp32")
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("qwxz79"), random.integers(90, 127))) for _ in range(16)]
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))

    def run(name, *options):
        command = [sys.executable, "-m", "onnxtrain", "finetune", model, "--steps", 2, "--json"]
        command += ["--data", folder / "data.jsonl", "--valid", "none", "--output", folder / name]
        done = subprocess.run([*map(str, [*command, *options])], capture_output=True, text=True)
        return json.loads(done.stdout or "null"), done.stderr, folder / name

    return run


@pytest.mark.slow
def test_a_job_names_the_least_that_would_do_and_then_stays_under_it(job):
    result, refusal, run = job("refused", "--max-memory", "100MB")
    assert result is None
    assert not run.exists()
    least = int(re.search(r"Pass --max-memory (\d+)MB", refusal)[1]) * MB
    free, _, expected = job("free")
    assert free["peak_memory"] > least + 200 * MB
    for limit in (least, least + 150 * MB):
        result, _, run = job(str(limit), "--max-memory", f"{limit // MB}MB")
        assert result["peak_memory"] <= limit
        for ours, theirs in zip(read_log(run), read_log(expected), strict=True):
            assert ours == pytest.approx(theirs, rel=2e-5)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi2", "phi3-long"])
def test_sizes_are_foreseen(family, built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    require_foreseen_sizes(open_model(built(family), (), LoRA(rank=4)))


@pytest.fixture
def holding(monkeypatch):
    """A process that holds 100 MB, on a machine with 1 GB more."""
    for reading, size in {"resident_bytes": 100, "peak_bytes": 100, "free_bytes": 1000}.items():
        monkeypatch.setattr(machine, reading, lambda size=size: size * MB)


@pytest.fixture
def demand(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    return open_model(built("gemma3"), (), LoRA(rank=4)).demand(64, 100)


def test_less_memory_buys_smaller_slices_and_recomputation(demand, holding, monkeypatch):
    monkeypatch.setattr(plan.gc, "collect", lambda: None)  # Slow, and called for each plan.
    roomy = plan.make_plan(demand, 0, None)
    assert (roomy.slice_tokens, roomy.recomputed, roomy.streams) == (1024, 0, False)
    plans = []
    for limit in range(roomy.expected, 0, -MB // 4):
        try:
            plans.append(plan.make_plan(demand, 0, limit))
        except OnnxTrainError:
            break
        assert plans[-1].expected <= limit
    assert plans[-1].slice_tokens < plans[len(plans) // 2].slice_tokens < roomy.slice_tokens
    assert any(each.recomputed for each in plans)


def test_a_job_that_outgrows_what_is_free_is_refused(demand, holding):
    with pytest.raises(OnnxTrainError, match=r"at least 2\.1\dGB of memory, and 1\.1GB is free"):
        plan.make_plan(demand, 2000 * MB, None)


def test_a_resumed_run_keeps_its_slices_while_they_fit(finetune, tmp_path, holding, monkeypatch):
    options = ("--schedule", "constant", "--resume")
    with monkeypatch.context() as patch:
        patch.setattr(plan, "_MICRO_BATCH_TOKENS", (32,))
        finetune("--steps", 4, *options, output="whole")
        finetune("--steps", 2, *options)
    assert "round" not in finetune("--steps", 4, *options, "--max-memory", "8GB").err
    updates = [[r for r in read_log(tmp_path / n) if "loss" in r] for n in ("whole", "run")]
    assert updates[0] == updates[1]
    monkeypatch.setattr(plan, "_MICRO_BATCH_TOKENS", (16,))
    assert "Micro-batches of 32 tokens no longer fit" in finetune("--steps", 5, *options).err


def test_a_dry_run_prints_the_plan(finetune):
    shown = finetune("--dry-run", "--max-memory", "64 GiB").out
    assert re.search(
        r"limit +68\.72GB\n +expected peak +[\d.]+[MG]B\n +tokens in a micro-batch", shown
    )


@pytest.mark.parametrize("text", ["", "2", "lots", "-1GB", "0MB", "2GBs", "1e3MB"])
def test_a_limit_needs_a_number_and_a_unit(text, finetune):
    assert "like 500MB" in finetune("--max-memory", text, fails=True).err


@pytest.mark.parametrize(
    ("text", "size"), [("500MB", 500 * MB), ("2.5gb", 2500 * MB), ("1 GiB", 2**30), ("2G", 2e9)]
)
def test_units(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/jobs/ours",
            {
                "jobs/ours/memory.max": "max",
                "jobs/memory.max": 900 * MB,
                "jobs/memory.current": 700 * MB,
                "jobs/memory.stat": f"anon 1\ninactive_file {60 * MB}\nactive_file {40 * MB}",
                "jobs/cpu.max": "50000 100000",
            },
        ),
        (
            "0::/ours",
            {
                "ours/memory.max": 2000 * MB,
                "ours/memory.high": 900 * MB,
                "ours/memory.current": 600 * MB,
                "ours/memory.stat": "anon 1",
                "ours/cpu.max": "100000 100000",
            },
        ),
        (
            "5:cpu,cpuacct:/docker/unseen\n4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": 900 * MB,
                "memory/memory.usage_in_bytes": 700 * MB,
                "memory/memory.stat": f"total_inactive_file {100 * MB}",
                "cpu,cpuacct/cpu.cfs_quota_us": 100000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_container_limits_count(membership, files, tmp_path, monkeypatch):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert machine.free_bytes() == 300 * MB
    assert machine.cores.__wrapped__() == 1


@pytest.mark.skipif(not mapping.CAN_RELEASE, reason="The system cannot release mapped pages.")
def test_released_weights_leave_memory_and_come_back(tmp_path):
    weight = np.arange(10 * MB, dtype=np.float32)
    model = graphs.model([graphs.node("Add", "x,w")], {"x": weight[:1]}, weights={"w": weight})
    storage.save(storage.load(model), tmp_path / "model.onnx", external=True)
    tensor = storage.load(tmp_path / "model.onnx").graph.initializers["w"].const_value
    assert mapping.mapped_bytes(tensor) == weight.nbytes
    assert tensor.numpy().max() == weight[-1]
    held = psutil.Process().memory_info().rss
    mapping.release()
    assert held - psutil.Process().memory_info().rss > 0.9 * weight.nbytes
    np.testing.assert_array_equal(tensor.numpy(), weight)


def test_a_stage_that_draws_random_numbers_is_never_recomputed():
    x, w = np.ones((2, 3, 4), np.float32), np.ones((4, 4), np.float32)
    for operator, optional in (("Neg", 1), ("RandomNormalLike", 0)):
        nodes = [graphs.node(operator, "x", "noise"), graphs.node("MatMul", "noise,w")]
        model = prepare(
            storage.load(graphs.model(nodes, {"x": x}, weights={"w": w}, opset=21)), {"w"}
        )
        inputs = list(model.graph.inputs)
        program = Program(model, inputs[:1], model.graph.outputs, inputs[1:])
        footprint = Footprint(program, lambda rows: {"x": np.ones((len(rows), max(rows), 4))})
        assert len(footprint.optional) == optional
