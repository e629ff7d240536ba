"""Choosing devices. What needs a second provider is in `on_gpu`."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import graphs
import pytest
import tools
from hypothesis import given
from hypothesis import strategies as st

from onnxtrain import Module, OnnxTrainError
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import CPU, Device

GPU = Device("gpu", "GpuExecutionProvider")


@pytest.mark.slow
def test_on_a_software_gpu():
    prefix, driver = tools.installed("share/vulkan/icd.d/lvp_icd*.json")
    variables = {
        "VK_ICD_FILENAMES": str(driver),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_gpu.py")]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda", 'no device "cuda". Run pip install .onnxruntime-gpu.*, or use one of: cpu'),
        (["cpu", "coreml"], "Install a build of onnxruntime that has it"),
        ("gpu", 'no device "gpu". Use one of: cpu'),
        ("cpu,", 'no device ""'),
        ("cpu:1", "The last is cpu:0"),
        ([], "Pass a name"),
    ],
)
def test_a_missing_device_is_an_error(device, message):
    with pytest.raises(OnnxTrainError, match=message):
        Module(graphs.mlp()[0], device=device)


def test_the_command_refuses_a_missing_device_before_it_writes(finetune, tmp_path):
    assert "onnxruntime-gpu" in finetune("--device", "cuda", fails=True).err
    assert not (tmp_path / "run").exists()


def test_a_plug_ins_second_gpu_gets_a_notice():
    first, second = (Device("webgpu", "WebGpuExecutionProvider", index) for index in range(2))
    assert not Compute((first,)).notices([])
    (notice,) = Compute((second,)).notices([])
    assert "webgpu:1 may be the same GPU" in notice


def test_a_device_that_is_named_twice_takes_twice_the_weights():
    assert Compute((GPU, GPU, CPU)).place([1] * 9) == [GPU] * 6 + [CPU] * 3
    assert Compute((GPU, CPU)).place([6, 1, 1, 1, 1, 1, 1]) == [GPU] + [CPU] * 6


@given(st.lists(st.integers(0, 100), min_size=3, max_size=12))
def test_every_device_gets_a_stage_in_order(sizes):
    placed = Compute((GPU, CPU, GPU)).place(sizes)
    assert len(placed) == len(sizes)
    assert placed[0] == placed[-1] == GPU
    assert sum(a != b for a, b in itertools.pairwise(placed)) == 2
