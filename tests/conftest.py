import functools
import gc
import json
import logging
import sys
from types import SimpleNamespace

import absent  # noqa: F401
import pytest
import tiny_models
from rule_cases.case import reseed

import onnxtrain.runtime.mode  # noqa: F401 (It registers the last rules.)
from onnxtrain.autodiff.registry import RULES
from onnxtrain.cli.main import main
from onnxtrain.graph.libraries import RULED
from onnxtrain.tasks import decoder_task

logging.disable(logging.INFO)  # The builder logs every node that it quantizes.


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage would walk through all of PyTorch.


def pytest_runtest_logreport(report):
    if report.duration > 1:  # The same goes for what a long test has imported or cached.
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def same_draws(request):
    reseed(request.node.name)


@pytest.fixture(autouse=True)
def only_our_rules():
    """Undoes what a test registers."""
    rules = dict(RULES)
    yield
    RULES.clear()
    RULES.update(rules)
    RULED.clear()


@pytest.fixture(autouse=True)
def no_fall_back(monkeypatch):
    monkeypatch.setenv("ORTMODULE_FALLBACK_POLICY", "FALLBACK_DISABLE")


@pytest.fixture(autouse=True)
def no_second_tokenizer(monkeypatch):
    """Comparing with genai's takes a process for each run."""
    monkeypatch.setattr(decoder_task, "genai_tokens", SimpleNamespace(difference=lambda *_: None))


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setenv("ONNXTRAIN_KERNELS", "off")


@pytest.fixture(params=["kernels", "expansions"])
def with_and_without_kernels(request):
    if request.param == "expansions":
        request.getfixturevalue("without_kernels")


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The Transformers folder of a family."""

    @functools.cache
    def folder(family):
        return tiny_models.save_original(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def built(tmp_path_factory, original):
    """The genai folder of a family, at a precision and with the builder's options."""

    @functools.cache
    def folder(family="llama", precision="int4", *options, provider="cpu"):
        target = tmp_path_factory.mktemp(f"{family}-{precision}")
        return tiny_models.build(original(family), target, precision, options, provider)

    return folder


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """Twenty conversations of uneven lengths."""
    path = tmp_path_factory.mktemp("data") / "chat.jsonl"
    colours = ["red", "green", "blue"]
    with path.open("w") as file:
        for number in range(20):
            question = {"role": "user", "content": f"what is the colour of {number}"}
            answer = {"role": "assistant", "content": " ".join(colours[: number % 3 + 1])}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return path


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process. An unexpected exception fails the test."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["onnxtrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        code = stopped.value.code
        assert bool(code) == fails, (code, err)
        return SimpleNamespace(out=out, err=err + (code if isinstance(code, str) else ""))

    return run


@pytest.fixture
def finetune(cli, built, chat_file, tmp_path):
    """A short run on a tiny model. Later options override earlier ones."""

    def run(*options, model=None, output="run", fails=False):
        arguments = [model or built(), "--data", chat_file, "--output", tmp_path / output]
        return cli("finetune", *arguments, "--rank", 4, "--lr", 3e-3, *options, fails=fails)

    return run
