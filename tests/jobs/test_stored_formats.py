"""What earlier releases stored still opens. It needs no PyTorch, so it runs on every Python."""

import json
import shutil
from pathlib import Path

import graphs
import numpy as np
import pytest
from tools import ROOT

import onnxtrain
from tests.compat.test_compat import DATA, RECORD, opened, steps

STORED = ROOT / "tests/fixtures/formats-1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_a_run_resumes_reports_and_exports(stored, cli):
    options = [*json.loads(Path("options.json").read_text()), "--steps", 4, "--resume"]
    said = cli("finetune", "base", "--data", "rows.jsonl", "--output", "run", *options).err
    assert "Resuming after step 2." in said
    log = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    assert [r["loss"] for r in log if "loss" in r] == pytest.approx(stored["losses"], rel=1e-4)
    scores = json.loads(cli("evaluate", "run", "--json").out)
    assert scores["tuned_loss"] == pytest.approx(log[-1]["valid_loss"], rel=1e-4)
    cli("export", "run", "--format", "merged")
    assert "Answers before and after" in Path("run/report.html").read_text("utf-8")


def test_a_classifiers_run_resumes(stored, cli, monkeypatch):
    monkeypatch.chdir("classifier")
    options = ["--schedule", "constant", "--batch-size", 8, "--steps", 4, "--resume"]
    said = cli("finetune", "base", "--data", "rows.csv", "--output", "run", *options).err
    assert "Resuming after step 2." in said
    log = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    expected = json.loads(Path("losses.json").read_text())
    assert [r["loss"] for r in log if "loss" in r] == pytest.approx(expected, rel=1e-4)
    scores = json.loads(cli("evaluate", "run", "--json").out)
    assert scores["loss"] == pytest.approx(log[-1]["valid_loss"], rel=1e-4)


def test_a_run_on_preferences_resumes_with_its_references(stored, cli):
    shutil.copytree(STORED.with_name("formats-2") / "preferences", "preferences")
    said = cli(
        "finetune",
        "--config",
        "preferences/run/config.toml",
        "--output",
        "preferences/run",
        "--steps",
        4,
        "--resume",
    ).err
    assert "Resuming after step 2." in said
    log = map(json.loads, Path("preferences/run/metrics.jsonl").read_text().splitlines())
    expected = json.loads(Path("preferences/losses.json").read_text())
    assert [r["loss"] for r in log if "loss" in r] == pytest.approx(expected, rel=1e-4)


def test_stages_train_and_join(stored, cli):
    cli("join", "stages", "--output", "joined.onnx")
    x = {"x": np.ones((1, 5), np.float32)}
    np.testing.assert_allclose(graphs.run("joined.onnx", x)["y"], stored["y"], rtol=1e-5)
    first, second = (onnxtrain.Module(f"stages/stage-{index}/model.onnx") for index in range(2))
    outputs, saved = second.forward(sent := first.forward(x)[0])
    assert second.backward(saved, outputs).keys() == sent.keys()


def test_artifacts_train(stored):
    _, module, optimizer = opened(Path("artifacts"))
    optimizer.set_learning_rate(RECORD["lr"])
    losses = list(steps(module, optimizer, range(len(DATA["x"]))))
    assert losses == pytest.approx(RECORD["losses"], rel=1e-5)
