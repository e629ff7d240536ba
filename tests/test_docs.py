"""The manual's examples run, and its list of public names is the package's."""

import re
import runpy
from pathlib import Path

import graphs
import numpy as np
import onnx

import onnxtrain

DOCS = Path(__file__).parent.parent / "docs"
API = (DOCS / "api.md").read_text()


def test_the_public_names_are_the_documented_ones():
    table = API.partition("| Name | Purpose |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(onnxtrain.__all__)


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp()[0], "model.onnx")
    exec("\n".join(re.findall(r"```python\n(.*?)```", API, re.DOTALL)), {})
    feeds = {"x": np.ones((4, 5), np.float32)}
    before, after = (
        abs(graphs.run(path, feeds)["y"]).max() for path in ("model.onnx", "tuned.onnx")
    )
    assert after < before / 10
    assert (tmp_path / "passes/backward.onnx").exists()


def test_the_example_of_splitting_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp()[0], "model.onnx")
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "splitting.md").read_text(), re.DOTALL)
    exec(example, names := {})
    after = graphs.run(names["whole"], {"x": np.ones((4, 5), np.float32)})["y"]
    assert np.linalg.norm(after) < np.linalg.norm(names["outputs"]["y"])


def test_the_table_of_operators_is_current():
    generator = runpy.run_path(str(DOCS / "operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/operators.py"
