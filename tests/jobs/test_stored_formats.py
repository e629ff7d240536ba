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


def assert_resumes(cli, run, losses, *options):
    """From step 2 to step 4. Returns the log."""
    said = cli("finetune", *options, "--output", run, "--steps", 4, "--resume").err
    assert "Resuming after step 2." in said
    log = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    assert [r["loss"] for r in log if "loss" in r] == pytest.approx(losses, rel=1e-4)
    return log


def test_a_run_resumes_reports_and_exports(stored, cli):
    options = json.loads(Path("options.json").read_text())
    log = assert_resumes(cli, "run", stored["losses"], "base", "--data", "rows.jsonl", *options)
    scores = json.loads(cli("evaluate", "run", "--json").out)
    assert scores["tuned_loss"] == pytest.approx(log[-1]["valid_loss"], rel=1e-4)
    cli("export", "run", "--format", "merged")
    assert "Answers before and after" in Path("run/report.html").read_text("utf-8")


def test_a_classifiers_run_resumes(stored, cli, monkeypatch):
    monkeypatch.chdir("classifier")
    options = "base", "--data", "rows.csv", "--schedule", "constant", "--batch-size", 8
    log = assert_resumes(cli, "run", json.loads(Path("losses.json").read_text()), *options)
    scores = json.loads(cli("evaluate", "run", "--json").out)
    assert scores["loss"] == pytest.approx(log[-1]["valid_loss"], rel=1e-4)


def test_a_run_on_preferences_resumes_with_its_references(stored, cli):
    shutil.copytree(STORED.with_name("formats-2") / "preferences", "preferences")
    losses = json.loads(Path("preferences/losses.json").read_text())
    assert_resumes(cli, "preferences/run", losses, "--config", "preferences/run/config.toml")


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
