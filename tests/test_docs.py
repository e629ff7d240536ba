"""The manual's examples run, and its list of public names is the package's."""

import importlib
import inspect
import io
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
import typer

import onnxtrain
from onnxtrain import jobs, machine, versions
from onnxtrain.cli.main import app
from onnxtrain.jobs.settings import Settings
from tests.tasks.test_classify import export

DOCS = Path(__file__).resolve().parent.parent / "docs"
API = (DOCS / "api.md").read_text("utf-8")
MODULES = re.findall(r"^\| \[?`(onnxtrain\.[\w.]+)`.*\| (.*) \|", API, re.MULTILINE)
PAGES = {path: path.read_text("utf-8") for path in [*DOCS.parent.glob("*.md"), *DOCS.glob("*.md")]}
X = {"x": np.ones((4, 5), np.float32)}
COMMANDS = typer.main.get_command(app).commands


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_public_names_are_the_documented_ones():
    table = API.partition("| Name | Purpose |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == sorted(onnxtrain.__all__)
    assert len(MODULES) == 10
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


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    export(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture
def follow(built, encoder, cli, tmp_path, monkeypatch):
    """Runs a page's examples in order. A local path wins over a Hub name, so tiny models serve."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "resident_bytes", lambda: 10**8)
    monkeypatch.setattr(machine, "peak_bytes", lambda: 10**8)
    onnx.save(graphs.mlp()[0], "model.onnx")
    links = {"HuggingFaceTB/SmolLM2-135M-Instruct": built(), "Xenova/all-MiniLM-L6-v2": encoder}
    for name, target in (links | {"examples": DOCS.parent / "examples"}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(target)

    def run(page):
        names = {"batches": [X | {"labels": np.zeros(4, int)}]}
        for language, code in re.findall(r"```(sh|python|toml)\n(.*?)```", PAGES[page], re.DOTALL):
            if language == "toml":
                Path(code.splitlines()[0].strip("# ")).write_text(code)
                continue
            if language == "python":
                exec(code, names)
                continue
            for line in code.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "echo":
                    monkeypatch.setattr(sys, "stdin", io.StringIO(words[0]))
                    _, _, program, *words = words
                if program == "onnxtrain":
                    cli(*words)
                    names.setdefault("commands", []).append(words[0])
                elif words[0] == "examples/spirals.py":
                    subprocess.run([sys.executable, *words], check=True)
        return names

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # The exporter's.
@pytest.mark.parametrize(
    "page",
    [
        "architecture",
        "classify",
        "data",
        "devices",
        "embed",
        "finetune",
        "kernels",
        "memory",
        "models",
        "operators",
        "own-models",
        "preference",
        "runs",
        "tag",
        "using",
    ],
)
def test_a_pages_commands_run(page, follow):
    assert follow(DOCS / f"{page}.md")["commands"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["../README.md", "migrating.md", "pytorch.md"])
def test_a_pages_examples_train(page, follow):
    names = follow((DOCS / page).resolve())
    if page == "pytorch.md":
        assert names["optimizer"].state
    else:
        assert (graphs.run("tuned.onnx", X)["y"] != graphs.run("model.onnx", X)["y"]).all()


@pytest.mark.slow
def test_the_tutorial_ends_in_an_app(follow, capsys):
    names = follow(DOCS / "tutorial.md")
    assert names["answer"] == onnxtrain.Run("guide").generate(names["question"], max_tokens=60)


@pytest.mark.filterwarnings("ignore")
def test_the_examples_of_the_interface_run(follow):
    assert follow(DOCS / "api.md")["run"].finished
    before, after = (abs(graphs.run(path, X)["y"]).max() for path in ("model.onnx", "tuned.onnx"))
    assert after < before / 10
    assert Path("passes/backward.onnx").exists()


@pytest.mark.filterwarnings("ignore")
def test_the_example_of_splitting_runs(follow):
    names = follow(DOCS / "splitting.md")
    assert np.linalg.norm(graphs.run(names["whole"], X)["y"]) < np.linalg.norm(
        names["outputs"]["y"]
    )


def test_the_interface_page_gives_the_real_keywords():
    owners = [onnxtrain, onnxtrain.Module, onnxtrain.Run, onnxtrain.AdamW]
    calls = re.findall(r"`(\w+)(\([^`]*\))`", API)
    calls = [call for call in calls if any(callable(getattr(o, call[0], None)) for o in owners)]
    assert len(calls) > 20
    for name, given in calls:
        written = re.findall(r"(?:^\(|, )([a-z_]+)(?=[=,)])", given)
        functions = filter(callable, (getattr(owner, name, None) for owner in owners))
        real = [inspect.signature(function).parameters for function in functions]
        assert written in [[n for n in each if n in written] for each in real], (name, given)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_of_a_command_is_a_keyword_of_its_function(command):
    keywords = {*inspect.signature(getattr(jobs, command)).parameters}
    keywords |= Settings.__annotations__.keys() if command == "finetune" else set()
    flags = [each.opts[0] for each in COMMANDS[command].params if each.opts[0] != "--json"]
    assert {flag.strip("-").removeprefix("no-").replace("-", "_") for flag in flags} <= keywords


def test_the_table_of_operators_is_current():
    generator = runpy.run_path(str(DOCS / "operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/operators.py"


@pytest.mark.slow
def test_the_table_of_families_is_current(built):
    generator = runpy.run_path(str(DOCS / "families.py"))
    assert generator["PAGE"].read_text() == generator["page"](built), "Run python docs/families.py"
