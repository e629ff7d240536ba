"""The ranges of versions, and `doctor`."""

import json
import tomllib
from pathlib import Path

import graphs
import onnxruntime
import pytest
from packaging.requirements import Requirement

from onnxtrain import Module, OnnxTrainError, versions


@pytest.fixture
def installed(monkeypatch):
    pretended, real = {}, versions._version
    monkeypatch.setattr(versions, "_version", lambda name: pretended.get(name, real(name)))
    return pretended


def test_the_checked_ranges_are_the_declared_ones():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
    declared = [Requirement(each) for group in [project["dependencies"], *extras] for each in group]
    for package in versions.RANGES:
        ranges = {each.specifier for each in declared if each.name == package}
        assert list(ranges) == [versions.found(package).wanted]


def test_a_wrong_version_is_named_with_the_range(installed):
    for version, message in [("2.4.1+cpu", "torch 2.4.1.* needs >=2.13,<3"), (None, r"\[torch]")]:
        installed["torch"] = version
        with pytest.raises(OnnxTrainError, match=message):
            versions.require("torch")
    installed["torch"] = "3.0.0.dev1"
    with pytest.warns(UserWarning, match="torch 3.0.0"):
        versions.require("torch")


def test_the_doctor_tries_the_cpu_and_finds_a_clash(cli, installed):
    result = json.loads(cli("doctor", "--json").out)
    assert result["devices"]["cpu"] == "works, in fp32, int8" and not result["problems"]
    installed["onnxruntime-training"] = "1.19.2"
    out = cli("doctor", fails=True).out
    assert "onnxruntime 1.19.2 is installed" in out and "overwrite each other" in out


def test_a_gpu_build_that_was_replaced_is_told_how_to_mend(cli, installed, monkeypatch):
    installed["onnxruntime-gpu"] = "1.26.0"
    mending = "pip install --force-reinstall --no-deps onnxruntime-gpu==1.26.0"
    with pytest.warns(UserWarning, match=mending):
        versions.warn_about("onnxruntime")
    assert mending in json.loads(cli("doctor", "--json", fails=True).out)["problems"][0]
    monkeypatch.setattr(onnxruntime, "package_name", "onnxruntime-gpu")
    assert not json.loads(cli("doctor", "--json").out)["problems"]


def test_a_model_that_is_too_new_is_named_with_both_versions():
    model = graphs.mlp()[0]
    model.opset_import[0].version = 60
    with pytest.raises(OnnxTrainError, match=rf"opset 60.* up to \d\d.* {onnxruntime.__version__}"):
        Module(model)
