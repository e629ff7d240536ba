"""Whichever write a run dies at, `--resume` gives the uninterrupted run."""

import builtins
import contextlib
import dataclasses
import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy
from language import read_log, stored_bytes
from tools import ROOT

from onnxtrain.export.report import findings
from onnxtrain.training import checkpoints, loop
from onnxtrain.training.step import Strategy

OPTIONS = (
    "--steps",
    3,
    "--batch-size",
    4,
    "--save-every",
    1,
    "--lora-targets",
    "q_proj",
    "--resume",
)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(findings, "ANSWER_TOKENS", 1)
    monkeypatch.setattr(checkpoints, "KEPT", 2)


@pytest.fixture
def built():
    """The smallest model at hand, since these tests make hundreds of runs."""
    return lambda: ROOT / "tests/fixtures/formats-1/base"


@contextlib.contextmanager
def at_each_write(run, act):
    """Calls `act` before each change to the folder, and once a file is open but still empty."""
    busy = False

    def watched(function, is_write=lambda *_, **__: True, again=False):
        def call(*arguments, **keywords):
            nonlocal busy
            inside = any(str(run) in str(each) for each in arguments if not isinstance(each, dict))
            if busy or not (inside or "dir_fd" in keywords) or not is_write(*arguments, **keywords):
                return function(*arguments, **keywords)
            busy = True
            try:
                act()
                result = function(*arguments, **keywords)
                if again:
                    act()
                return result
            finally:
                busy = False

        return call

    def opens_to_write(file, mode="r", *_, **__):
        return mode[0] in "wa"

    with pytest.MonkeyPatch.context() as patch:
        for owner in (io, builtins):
            patch.setattr(owner, "open", watched(owner.open, opens_to_write, again=True))
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "truncate"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(safetensors.numpy, "save_file", watched(safetensors.numpy.save_file))
        yield


def _size(path):
    """The log's timings vary in length, and so do the files that depend on them."""
    return (
        path.read_bytes().count(b"\n")
        if path.suffix.startswith(".json")
        else path.stat().st_size > 0
    )


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return frozenset((str(path.relative_to(folder)), _size(path)) for path in files)


def assert_resumes(finetune, run, whole):
    saved = [int(path.name[5:]) for path in run.glob("checkpoints/step-*")]
    said = finetune(*OPTIONS, output=run).err
    assert not saved or f"Resuming after step {max(saved)}." in said
    assert read_log(run) == read_log(whole)
    assert stored_bytes(run / "model") == stored_bytes(whole / "model")
    assert (run / "report.html").exists()


@pytest.mark.slow
def test_a_kill_at_each_write(finetune, tmp_path):
    """A kill leaves the folder as it is at that moment, so each state is copied and resumed."""
    whole, states = tmp_path / "whole", {}

    def keep():
        if whole.exists() and (state := contents(whole)) not in states:
            states[state] = shutil.copytree(whole, tmp_path / f"killed-{len(states)}")

    with at_each_write(whole, keep):
        finetune(*OPTIONS, output=whole)
    assert len(states) > 30
    for run in states.values():
        assert_resumes(finetune, run, whole)


@pytest.mark.slow
def test_a_full_disk_at_each_write(finetune, tmp_path):
    whole, writes = tmp_path / "whole", itertools.count()
    with at_each_write(whole, writes.__next__):
        finetune(*OPTIONS, output=whole)
    count = next(writes)
    assert count > 50
    states = set()
    for failing in range(count):
        run, numbers = tmp_path / f"full-{failing}", itertools.count()

        def fail(numbers=numbers, failing=failing):
            if next(numbers) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with at_each_write(run, fail):
            assert "No space left" in finetune(*OPTIONS, output=run, fails=True).err
        if (state := contents(run)) not in states:
            states.add(state)
            assert_resumes(finetune, run, whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_real_signal(name, finetune, built, chat_file, tmp_path):
    options = [*map(str, OPTIONS), "--steps", "40", "--save-every", "5"]
    command = [sys.executable, "-m", "onnxtrain", "finetune", built(), "--data", chat_file]
    command += ["--output", tmp_path / "run", "--rank", "4", "--lr", "3e-3", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "run/checkpoints").exists():
            time.sleep(0.002)
        process.send_signal(getattr(signal, name))
        assert ("Add --resume" in process.communicate()[1]) == (name == "SIGINT")
    assert process.returncode and (tmp_path / "run/report.html").exists() == (name == "SIGINT")
    finetune(*options)
    finetune(*options, output="whole")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


def test_damaged_checkpoints_are_passed_over_and_kept(finetune, tmp_path):
    finetune(*OPTIONS, output="whole")
    run = shutil.copytree(tmp_path / "whole", tmp_path / "run")
    with (run / "checkpoints/step-00000003/parameters.safetensors").open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    (run / "checkpoints/step-00000002/state.json").write_text('{"format_version": 1}')
    shutil.rmtree(run / "model")
    said = finetune(*OPTIONS).err
    assert "is not as it was written" in said and "so the run starts again" in said
    assert len(list((run / "checkpoints-damaged-1").iterdir())) == 2
    assert read_log(run) == read_log(tmp_path / "whole")


def test_the_clock_takes_checkpoints_and_old_ones_go(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", -1)
    finetune("--steps", 4)
    assert sorted(path.name[-1] for path in (tmp_path / "run/checkpoints").iterdir()) == ["3", "4"]


def test_a_gradient_that_is_not_finite_changes_nothing(finetune, built, tmp_path, monkeypatch):
    before, run = stored_bytes(built()), Strategy._run

    def spoiled(strategy, rows, work):
        is_spoiled = work.weight and work.seed == 2
        return run(strategy, rows, dataclasses.replace(work, weight=np.nan) if is_spoiled else work)

    finetune(*OPTIONS, output="whole")
    with monkeypatch.context() as patch:
        patch.setattr(Strategy, "_run", spoiled)
        assert "is not finite, so nothing was updated" in finetune(*OPTIONS, fails=True).err
    assert_resumes(finetune, tmp_path / "run", tmp_path / "whole")
    assert stored_bytes(built()) == before
