"""Several ranks, each mode judged against one process."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import ranks
import tools
import torch
from encoders import write_rows
from graphs import relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from language import read_log

from onnxtrain import machine
from onnxtrain.distributed import launch
from onnxtrain.distributed.ranks import divide
from tests.tasks import test_embed, test_preference
from tests.tasks.test_classify import TEXTS, export

MODES = ["data", "zero3", "pipeline"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # The exporter's warnings.


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Eleven very uneven rows: in batches of five, the third leaves a rank with none."""
    path = tmp_path_factory.mktemp("data") / "uneven.jsonl"
    words = ["red", "green", "blue", "plus", "equals"]
    with path.open("w") as file:
        for row, length in enumerate([1, 40, 2, 3, 17, 30, 1, 1, 9, 2, 5]):
            answer = " ".join(words[(row + place * place) % 5] for place in range(length))
            print(json.dumps({"prompt": f"what is {row}", "completion": answer}), file=file)
    return path


@pytest.fixture(scope="module")
def jobs(built, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    export(folder)
    table = folder / "colours.csv"
    table.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in TEXTS[:11]))
    related = write_rows(folder / "related.jsonl", test_embed.ROWS)
    preferences = write_rows(folder / "preferences.jsonl", test_preference.ROWS)
    choices = {
        "int4 LoRA": [built(), "--data", chats, "--valid", chats, "--rank", 3],
        "all of a tied model": [
            *(built("llama", "fp32"), "--data", chats, "--valid", chats, "--train", "all"),
            *("--label-smoothing", 0.1),
        ],
        "the last layer": [built(), "--data", chats, "--valid", chats, "--train", "last:1"],
        "a classifier": [folder, "--data", table, "--valid", table],
        "an embedder": [folder, "--data", related, "--valid", related],
        "DPO": [built(), "--data", preferences, "--valid", preferences, "--rank", 3],
    }
    common = ["--batch-size", 5, "--lr", 1e-3, "--schedule", "constant", "--steps", 4]
    common += ["--precision", "fp32"]
    return {name: ["finetune", *arguments, *common] for name, arguments in choices.items()}


def weights_of(run):
    stored = onnx.load(run / "model/model.onnx").graph.initializer
    return np.concatenate([onnx.numpy_helper.to_array(each).ravel() for each in stored])


def assert_like_one_process(run, alone):
    ours, theirs = ([r for r in read_log(each) if "loss" in r] for each in (run, alone))
    assert ours == [pytest.approx(record, rel=1e-4) for record in theirs]
    assert read_log(run)[-1] == pytest.approx(read_log(alone)[-1], rel=1e-4)
    assert relative_error(weights_of(run), weights_of(alone)) < 1e-4


@pytest.mark.parametrize(
    ("mode", "job"),
    [
        *((mode, job) for mode in MODES for job in ("int4 LoRA", "all of a tied model")),
        *((mode, "a classifier") for mode in MODES),
        ("pipeline", "the last layer"),
        *((mode, job) for mode in MODES[1:] for job in ("an embedder", "DPO")),
    ],
)
def test_two_ranks_give_the_results_of_one_process(mode, job, jobs, cli, tmp_path):
    alone = json.loads(cli(*jobs[job], "--output", tmp_path / "alone", "--json").out)
    result = ranks.run(2, *jobs[job], "--output", tmp_path / "run", "--parallel", mode)
    assert_like_one_process(tmp_path / "run", tmp_path / "alone")
    assert result["valid_loss_before"] == pytest.approx(alone["valid_loss_before"], rel=1e-5)
    shares = np.array(result["state_by_rank"]) / alone["state_by_rank"]
    if mode == "pipeline":  # Both ends hold a tied table, which is a quarter of this model.
        assert shares.min() < 0.7 and shares.sum() < 1.3
    else:
        assert shares == pytest.approx([{"data": 1, "zero3": 0.5}[mode]] * 2, abs=0.01)


def test_a_checkpoint_resumes_on_any_ranks(jobs, cli, tmp_path):
    job = [*jobs["all of a tied model"], "--resume", "--output"]
    cli(*job, tmp_path / "alone", "--steps", 6)
    cli(*job, tmp_path / "run", "--steps", 1)
    for steps, count, mode in [(2, 3, "zero3"), (4, 3, "pipeline"), (5, 2, "data")]:
        ranks.run(count, *job, tmp_path / "run", "--steps", steps, "--parallel", mode)
    assert len(list((tmp_path / "run/checkpoints/step-00000005").iterdir())) > 4
    assert "Resuming after step 5" in cli(*job, tmp_path / "run", "--steps", 6).err
    assert_like_one_process(tmp_path / "run", tmp_path / "alone")


def test_sharded_ranks_stop_early_and_ship_the_best_step(jobs, chat_file, cli, tmp_path):
    job = [*jobs["int4 LoRA"], "--valid", chat_file, "--lr", 0.01, "--steps", 40, "--eval-every", 1]
    job += ["--keep", "best", "--patience", 2, "--output"]
    alone = json.loads(cli(*job, tmp_path / "alone", "--json").out)
    result = ranks.run(2, *job, tmp_path / "run", "--parallel", "zero3")
    assert 0 < result["shipped_step"] == alone["shipped_step"] == result["steps"] - 2
    assert_like_one_process(tmp_path / "run", tmp_path / "alone")


def test_torchrun_starts_the_command(jobs, cli, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launcher += [
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        ranks.free_port(),
        "-m",
        "onnxtrain",
    ]
    job = [*jobs["int4 LoRA"], "--output"]
    command = [*map(str, [*launcher, *job, tmp_path / "run", "--parallel", "pipeline"])]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("peak memory by rank") == 1
    cli(*job, tmp_path / "alone")
    assert_like_one_process(tmp_path / "run", tmp_path / "alone")


@pytest.fixture
def namespaces():
    """Two hosts with nothing but a cable between them."""
    names = [f"onnxtrain-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                tools.lacking("Making network namespaces needs iproute2, and root.")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"{names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for index, name in enumerate(names):
            commands += [f"{name} address add 10.77.0.{index + 1}/24 dev cable"]
            commands += [f"{name} link set {link} up" for link in ("cable", "lo")]
        for command in commands:
            subprocess.run(["ip", "-n", *command.split()], check=True)
        variables = {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": "cable"}
        yield [(["ip", "netns", "exec", name], variables) for name in names]


def test_ranks_on_two_hosts_need_no_shared_folder(namespaces, jobs, cli, tmp_path):
    job = [*jobs["all of a tied model"], "--resume", "--output"]
    cli(*job, tmp_path / "alone")
    cli(*job, tmp_path / "run", "--steps", 1)
    commands = [[*job, tmp_path / name, "--parallel", "zero3"] for name in ("run", "elsewhere")]
    with ranks.started(commands, hosts=namespaces) as processes:
        outputs = [process.communicate(timeout=180) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert not (tmp_path / "elsewhere").exists()
    assert_like_one_process(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(
    ("mode", "victim", "fate"),
    [
        ("zero3", 1, signal.SIGKILL),
        ("pipeline", 0, signal.SIGKILL),
        ("data", 1, signal.SIGSTOP),  # As when a machine vanishes, no connection is closed.
    ],
)
def test_a_lost_rank_stops_the_others_and_the_run_resumes(mode, victim, fate, jobs, cli, tmp_path):
    job, run = [*jobs["int4 LoRA"], "--save-every", 2, "--resume", "--output"], tmp_path / "run"
    patches = ranks.SMALL | {"distributed.watchdog.SILENCE": 6}
    with ranks.started([[*job, run, "--steps", 9999, "--parallel", mode]] * 2, patches) as both:
        while not list(run.glob("checkpoints/step-*")):
            assert both[0].poll() is None, both[0].communicate()
            time.sleep(0.02)
        both[victim].send_signal(fate)
        _, said = both[1 - victim].communicate(timeout=60)
    assert both[1 - victim].returncode == 1
    assert "was killed, failed or cannot be reached" in said and "--resume" in said
    assert "Traceback (most recent" not in said
    saved = int(max(run.glob("checkpoints/step-*")).name.removeprefix("step-"))
    assert f"Resuming after step {saved}" in cli(*job, run, "--steps", saved + 2).err
    cli(*job, tmp_path / "alone", "--steps", saved + 2)
    assert_like_one_process(run, tmp_path / "alone")


def test_a_signal_to_one_rank_saves_and_stops_all(jobs, tmp_path):
    run = tmp_path / "run"
    job = [*jobs["int4 LoRA"], "--output", run, "--steps", 9999, "--save-every", 9999]
    with ranks.started([[*job, "--parallel", "zero3"]] * 2) as both:
        while not (run / "metrics.jsonl").exists() or len(read_log(run)) < 3:
            assert both[0].poll() is None, both[0].communicate()
            time.sleep(0.02)
        both[1].terminate()
        said = [process.communicate(timeout=60)[1] for process in both]
    step = read_log(run)[-1]["step"]
    assert all(f"Stopped after step {step}, which is saved" in each for each in said)
    assert (run / f"checkpoints/step-{step:08d}").exists()


def test_ranks_meet_again_in_a_store_that_an_earlier_start_has_used():
    store = torch.distributed.HashStore()
    for start in range(3):
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(launch._fresh_part_of, store, start % 2, 2)
            time.sleep(0.2)
            assert not first.done()
            second = pool.submit(launch._fresh_part_of, store, 1 - start % 2, 2)
            assert [each.result().add("count", 1) for each in (first, second)] == [1, 2]


def test_ranks_save_after_each_long_step(jobs, tmp_path):
    job = [*jobs["int4 LoRA"], "--output", tmp_path, "--steps", 3, "--save-every", 9999]
    ranks.run(2, *job, "--parallel", "data", patches=ranks.SMALL | {"training.loop._LONG_STEP": 0})
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 3


def test_ranks_with_different_jobs_are_refused(jobs, tmp_path):
    job = [*jobs["int4 LoRA"], "--output", tmp_path / "run", "--parallel", "data"]
    with ranks.started([job, [*job, "--seed", 1]]) as both:
        said = [process.communicate(timeout=60)[1] for process in both]
    assert "Rank 1 has another job than rank 0: seed is 0 there, and 1 here" in said[1]
    assert [process.returncode for process in both] == [1, 1]
    assert not (tmp_path / "run").exists()


def test_the_launcher_and_the_option_come_together(finetune, monkeypatch):
    assert "torchrun --nproc-per-node" in finetune("--parallel", "data", fails=True).err
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "one of 4 ranks" in finetune(fails=True).err


@pytest.mark.parametrize(("asked", "expected"), [("1", 4), ("", 4), ("3", 3)])
def test_ranks_divide_a_machine(asked, expected, monkeypatch):
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(machine, "_control_groups", lambda controller: ())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert machine.cores.__wrapped__() == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(lengths=st.lists(st.integers(1, 500), min_size=1, max_size=40), count=st.integers(1, 9))
def test_dividing_rows_loses_none_and_is_even(lengths, count):
    rows = [SimpleNamespace(ids=range(length), number=n) for n, length in enumerate(lengths)]
    groups = divide(rows, count)
    assert sorted(row.number for group in groups for row in group) == list(range(len(rows)))
    heaviest = max(sum(len(row.ids) for row in group) for group in groups)
    assert len(groups) == count and heaviest <= sum(lengths) / count + max(lengths)
