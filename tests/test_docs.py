"""The manual's examples run, and its list of public names is the package's."""

import importlib
import re
import runpy
import shlex
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
import typer

import onnxtrain
from onnxtrain import versions
from onnxtrain.cli.main import app

DOCS = Path(__file__).resolve().parent.parent / "docs"
API = (DOCS / "api.md").read_text("utf-8")
MODULES = re.findall(r"^\| \[?`(onnxtrain\.[\w.]+)`.*\| (.*) \|", API, re.MULTILINE)
PAGES = {path: path.read_text("utf-8") for path in [DOCS.parent / "README.md", *DOCS.glob("*.md")]}
COMMANDS = typer.main.get_command(app).commands


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_public_names_are_the_documented_ones():
    table = API.partition("| Name | Purpose |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(onnxtrain.__all__)
    assert len(MODULES) == 9
    for module, names in MODULES:
        assert sorted(re.findall(r"\w+", names)) == sorted(importlib.import_module(module).__all__)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_has_an_example(command, cli):
    assert f"Example: onnxtrain {command}" in cli(*command.split(), "--help").out


def test_the_commands_in_the_manual_have_those_options():
    shown = "".join(block for text in PAGES.values() for block in blocks(text, "sh"))
    lines = re.findall(r"(?:^|-m )onnxtrain (.*)", shown.replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 15
    for command, *words in (shlex.split(line, comments=True) for line in lines):
        known = {name for option in COMMANDS[command].params for name in option.opts}
        assert {word for word in words if word.startswith("--")} <= known


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), file
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
            assert not anchor or anchor in anchors, (path.name, anchor)


def test_the_versions_are_the_checked_ones():
    for package in versions.RANGES:
        assert f"| {package} | `{versions.found(package).wanted}` |" in PAGES[DOCS / "pytorch.md"]


@pytest.mark.parametrize("page", ["../README.md", "migrating.md", "pytorch.md"])
def test_a_pages_examples_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp()[0], "model.onnx")
    x = {"x": np.ones((4, 5), np.float32)}
    names = {"batches": [x | {"labels": np.zeros(4, int)}]}
    exec("\n".join(blocks(PAGES[(DOCS / page).resolve()], "python")), names)
    if page == "pytorch.md":
        assert names["optimizer"].state
    else:
        assert (graphs.run("tuned.onnx", x)["y"] != graphs.run("model.onnx", x)["y"]).all()


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp()[0], "model.onnx")
    exec("\n".join(blocks(API, "python")), {})
    feeds = {"x": np.ones((4, 5), np.float32)}
    before, after = (
        abs(graphs.run(path, feeds)["y"]).max() for path in ("model.onnx", "tuned.onnx")
    )
    assert after < before / 10
    assert (tmp_path / "passes/backward.onnx").exists()


def test_the_example_of_splitting_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.mlp()[0], "model.onnx")
    (example,) = blocks(PAGES[DOCS / "splitting.md"], "python")
    exec(example, names := {})
    after = graphs.run(names["whole"], {"x": np.ones((4, 5), np.float32)})["y"]
    assert np.linalg.norm(after) < np.linalg.norm(names["outputs"]["y"])


def test_the_table_of_operators_is_current():
    generator = runpy.run_path(str(DOCS / "operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/operators.py"
