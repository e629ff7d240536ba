"""What differs on Windows and macOS, as far as Linux can show it. `platforms/` runs the wheels."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tools

import hatch_build
from onnxtrain import OnnxTrainError, files, machine


@pytest.fixture
def windows_rules(monkeypatch):
    """Nothing that is open or mapped can be moved or deleted, nor a folder around it."""

    def guarded(action):
        def attempt(*paths, **options):
            process = psutil.Process()
            held = [Path(each.path) for each in (*process.open_files(), *process.memory_maps())]
            if "dir_fd" in options:
                paths = [Path(f"/proc/self/fd/{options.pop('dir_fd')}").readlink() / paths[0]]
            if any(each.is_relative_to(path) for each in held for path in paths):
                error = PermissionError(13, "In use", str(paths[0]))
                error.winerror = 32
                raise error
            return action(*paths, **options)

        return attempt

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(files, "_WAITS", [0])


@pytest.mark.slow
def test_a_run_lets_go_of_what_it_replaces(windows_rules, finetune, cli, tmp_path):
    options = "--save-every", 1, "--schedule", "constant", "--keep", "best", "--eval-every", 2
    finetune("--steps", 2, *options)
    finetune("--steps", 7, *options, "--resume")
    assert len(list((tmp_path / "run/checkpoints").iterdir())) <= 4
    cli("export", tmp_path / "run", "--format", "merged")
    finetune("--steps", 1, "--overwrite")


def test_what_another_program_holds_is_named_and_kept(windows_rules, tmp_path):
    (held := tmp_path / "model" / "weights").parent.mkdir()
    held.write_text("old")
    with held.open(), pytest.raises(OnnxTrainError, match="model is in use"):  # noqa: SIM117
        with files.new_folder(held.parent) as new:
            (new / "weights").write_text("new")
    assert held.read_text() == "old"


@pytest.mark.parametrize("enabled", [0, 1])
def test_a_long_path_is_refused_at_once_where_windows_would_fail(enabled, monkeypatch, tmp_path):
    ntdll = SimpleNamespace(RtlAreLongPathsEnabled=lambda: enabled)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "ctypes", SimpleNamespace(windll=SimpleNamespace(ntdll=ntdll)))
    files.require_empty(tmp_path)
    try:
        files.require_empty(tmp_path / ("long" * 50))
    except OnnxTrainError as error:
        assert "LongPathsEnabled" in str(error) and not enabled
    else:
        assert enabled


def test_a_mac_runs_on_its_fast_cores(monkeypatch):
    def sysctl(name, count, *_):
        count._obj.value = {b"hw.perflevel0.physicalcpu": 1}[name]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(machine.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctl))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    assert machine.cores.__wrapped__() == 1


@pytest.mark.parametrize(
    ("target", "suffix", "tag"),
    [
        ("aarch64-linux", ".so", "manylinux_2_28_aarch64"),
        ("x86_64-windows", ".dll", "win_amd64"),
        ("aarch64-macos", ".dylib", "macosx_11_0_arm64"),
    ],
)
def test_each_wheel_has_its_systems_tag(target, suffix, tag):
    assert hatch_build.describe(target)[1:] == (suffix, tag)


@pytest.mark.slow
def test_the_oldest_runtime_gives_the_same_losses(tmp_path):
    oldest = tools.installed("../*-core/bin/python")[1]
    for python in (sys.executable, oldest):
        subprocess.run([python, Path(__file__).parent / "platforms/trial.py", tmp_path], check=True)
