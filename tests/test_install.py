"""The wheel holds the whole product."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from onnxtrain.ops import library


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_outside_the_checkout(built, chat_file, tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parent.parent)).build(directory=str(tmp_path))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    script = "import onnxtrain; print(onnxtrain.__file__); import onnxtrain.__main__"
    command = [sys.executable, "-c", script, "finetune", built(), "--data", chat_file]
    command += ["--output", tmp_path / "run", "--steps", "1", "--json"]
    result = subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "-py3-none-" in wheel and not wheel.endswith("-any.whl")
    assert json.loads(result.stdout.partition("\n")[2])["kernels"] == library.runnable()[0]
    assert (tmp_path / "run/model/genai_config.json").exists()
