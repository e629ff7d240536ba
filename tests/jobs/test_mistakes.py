"""What a run does to the user's files, and how it tells of ordinary mistakes."""

import io
import json
import os
import shutil
import signal
import sys
import time

import graphs
import numpy as np
import pytest
from language import read_log, stored_bytes

import onnxtrain
from onnxtrain.training import stopping
from onnxtrain.training.step import Strategy
from tests.jobs.test_faults import built, quick  # noqa: F401

CONSTANT = "--steps", 4, "--schedule", "constant", "--resume"


def during_step(number, act, monkeypatch):
    run = Strategy._run

    def watched(strategy, rows, work):
        if work.weight and work.seed == number - 1:
            act()
        return run(strategy, rows, work)

    monkeypatch.setattr(Strategy, "_run", watched)


@pytest.mark.parametrize("loss", ["removed", "damaged"])
def test_resume_never_replaces_a_finished_model_from_scratch(loss, finetune, tmp_path):
    finetune("--steps", 1)
    before, checkpoint = stored_bytes(tmp_path / "run/model"), tmp_path / "run/checkpoints"
    shutil.rmtree(checkpoint) if loss == "removed" else next(checkpoint.rglob("*.json")).unlink()
    assert "--overwrite" in finetune("--steps", 1, "--resume", fails=True).err
    assert stored_bytes(tmp_path / "run/model") == before


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize("text", ["[]", "not JSON", '{"format_version": 1, "steps": 3}'])
def test_another_programs_folder_is_left_alone(flag, text, finetune, tmp_path):
    (theirs := tmp_path / "run/checkpoints/best.pt").parent.mkdir(parents=True)
    theirs.touch()
    (tmp_path / "run/run.json").write_text(text)
    assert "another program's" in finetune(flag, fails=True).err
    assert theirs.exists() and (tmp_path / "run/run.json").read_text() == text


def test_a_run_outlives_its_terminal(built, chat_file, tmp_path, monkeypatch):  # noqa: F811
    class Gone(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Gone())
    assert onnxtrain.finetune(built(), chat_file, tmp_path / "run", steps=2).finished


@pytest.mark.parametrize("valid", [(), ("--valid", "none")])
def test_weights_that_give_nan_are_not_shipped(valid, finetune, tmp_path):
    said = finetune("--steps", 1, "--lr", 3e38, "--train", "*norm", *valid, fails=True).err
    assert "no model was written" in said and not (tmp_path / "run/model").exists()
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_every_file_follows_the_umask(finetune, cli, tmp_path):
    before = os.umask(0o027)
    try:
        finetune("--steps", 1)
        cli("export", tmp_path / "run", "--format", "peft")
    finally:
        os.umask(before)
    files = filter(os.path.isfile, (tmp_path / "run").rglob("[!.]*"))
    assert {file.stat().st_mode & 0o777 for file in files} == {0o640}


@pytest.mark.slow
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_a_base_model_that_changes_stops_the_run(change, finetune, built, tmp_path, monkeypatch):  # noqa: F811
    base = shutil.copytree(built(), tmp_path / "base")
    weights, original = base / "model.onnx.data", (base / "model.onnx.data").read_bytes()
    with monkeypatch.context() as patch:
        during_step(3, lambda: weights.write_bytes(bytes(len(original) * (change != "cut"))), patch)
        assert "has changed while in use" in finetune(*CONSTANT, model=base, fails=True).err
    weights.write_bytes(original)
    assert "Resuming after step 2." in finetune(*CONSTANT, model=base).err
    finetune(*CONSTANT, output="whole")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "saved"), [(0, 3), (600, 2)], ids=["short", "long"])
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGINT"])
def test_a_signal_saves_the_last_whole_step(name, seconds, saved, finetune, tmp_path, monkeypatch):
    def interrupt():
        signal.raise_signal(getattr(signal, name))
        for _ in range(100 * seconds):
            time.sleep(0.01)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "GRACE", 0.05 if seconds else 600)
        during_step(3, interrupt, patch)
        assert f"Stopped after step {saved}, which is saved" in finetune(*CONSTANT, fails=True).err
    signal.signal(signal.SIGHUP, before)
    assert f"Resuming after step {saved}." in finetune(*CONSTANT).err
    finetune(*CONSTANT, output="whole")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


def test_nohup_is_respected(finetune, monkeypatch):
    during_step(2, lambda: signal.raise_signal(signal.SIGHUP), monkeypatch)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Stopped" not in finetune(*CONSTANT).err
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("rows", ["differ", "fail"])
def test_an_older_run_whose_rows_now_read_otherwise(rows, finetune, cli, chat_file, tmp_path):
    data = shutil.copy(chat_file, tmp_path / "rows.jsonl")
    finetune(*CONSTANT, "--data", data)
    description = json.loads((path := tmp_path / "run/run.json").read_text())
    path.write_text(json.dumps(description | {"format_version": 1}))
    data.write_text(data.read_text().replace("red", "") if rows == "fail" else data.read_text() * 2)
    said = finetune(*CONSTANT, "--data", data, fails=True).err
    assert "the reading of rows has been corrected" in said
    cli("report", tmp_path / "run")
    cli("export", tmp_path / "run", "--format", "merged")


WRONG = [None, 2.5, "many", [1, "a"], {"a": 1}, object, np.ones((2, 2))]


def calls(folder):
    """Each public call with sound arguments."""
    model, x = graphs.mlp()[0], {"x": np.ones((4, 5), np.float32)}
    module, batch = onnxtrain.Module(model, loss=onnxtrain.CrossEntropy()), x | {"labels": [0] * 4}

    def with_options(kind, name):
        return lambda **options: onnxtrain.Module(model, **{name: kind(**options)})

    def backward(output_gradients):
        return module.backward(module.forward(batch)[1], output_gradients)

    def scheduled(**options):
        optimizer = onnxtrain.AdamW(module, onnxtrain.Schedule(**options))
        return onnxtrain.fit(module, [batch] * 2, optimizer)

    unset = dict.fromkeys
    yield (
        onnxtrain.Module,
        {"model": model} | unset(["trainable", "lora", "loss", "input_gradients"]),
    )
    yield onnxtrain.Module, {"model": model, "seed": 0, "device": "cpu", "precision": "fp32"}
    yield with_options(onnxtrain.LoRA, "lora"), {"rank": 2, "alpha": 1, "targets": None}
    options = {"axis": 1, "ignore_index": 7, "label_smoothing": 0} | unset(["weight", "output"])
    yield with_options(onnxtrain.CrossEntropy, "loss"), options
    yield with_options(onnxtrain.BCEWithLogits, "loss"), {"pos_weight": 2}
    options = {"module": module, "lr": 1, "weight_decay": 0, "lr_scales": None}
    yield onnxtrain.AdamW, options | {"betas": (0.5, 0.5), "eps": 1}
    yield onnxtrain.SGD, options | {"momentum": 0}
    yield scheduled, {"kind": "linear", "lr": 1e-3, "steps": 2, "warmup": 1}
    options = {"module": module, "batches": [batch], "optimizer": onnxtrain.SGD(module)}
    yield onnxtrain.fit, options | {"epochs": 1, "max_grad_norm": 1}
    yield onnxtrain.clip_grad_norm, {"module": module, "max_norm": 1}
    yield module.forward, {"inputs": batch}
    yield lambda x: module.forward(batch | {"x": x}), x
    yield backward, {"output_gradients": None}
    yield lambda loss: backward({"loss": loss}), {"loss": 1}
    yield onnxtrain.AdamW(module).load_state_dict, {"state": onnxtrain.AdamW(module).state_dict()}
    yield module.export, {"path": folder / "tuned.onnx"}
    yield onnxtrain.vjp, {"model": model, "inputs": x, "wrt": "x"}
    yield lambda dys: onnxtrain.vjp(model, x, "x")[1](dys), {"dys": {}}
    yield onnxtrain.differentiate, {"model": model, "wrt": "x"}
    yield onnxtrain.split, {"model": model, "stages": 2, "at": None, "tied": "send"}
    yield onnxtrain.join, {"stages": onnxtrain.split(model, 2)}
    yield onnxtrain.register_gradient, {"operator": "acme.Twist", "library": None}


@pytest.mark.filterwarnings("ignore")
def test_no_wrong_argument_gives_a_raw_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = []
    for call, sound in calls(tmp_path):
        call(**sound)
        for name in sound:
            for value in WRONG:
                try:
                    call(**sound | {name: value})
                except onnxtrain.OnnxTrainError:
                    pass
                except Exception as error:
                    raw.append(f"{call.__name__}({name}={value!r}): {error!r}")
    assert not raw, "\n".join(raw)


def test_the_wrong_argument_is_named_and_a_users_own_error_is_kept():
    module = onnxtrain.Module(graphs.mlp()[0], loss=onnxtrain.MSE())
    with pytest.raises(onnxtrain.OnnxTrainError, match=r"`rank` of LoRA is 2\.5\. It takes int"):
        onnxtrain.Module(graphs.mlp()[0], lora=onnxtrain.LoRA(rank=2.5))
    with pytest.raises(KeyError, match="theirs"):
        onnxtrain.fit(module, ({}[key] for key in ["theirs"]), onnxtrain.SGD(module))


@pytest.mark.parametrize(
    "rule", [lambda node, dy: 1.0, lambda dy: dy, lambda node, dy: [np.ones(3)]]
)
def test_a_broken_rule_is_named(rule):
    onnxtrain.register_gradient("Sin")(rule)
    x = {"x": np.ones(3, np.float32)}
    with pytest.raises(onnxtrain.GradientError, match="The rule for Sin"):
        onnxtrain.vjp(graphs.model([graphs.node("Sin", "x")], x), x, "x")
