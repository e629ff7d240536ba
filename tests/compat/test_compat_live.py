"""One program, on a live onnxruntime-training 1.19.2 and with its import changed."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tools
from tools import ROOT

from tests.tasks.test_classify import export

pytestmark = pytest.mark.slow
PROGRAM = (ROOT / "tests/helpers/old_program.py").read_text()
CASES = [
    *("mse", "l1", "bce", "cross entropy", "sgd", "scheduler", "clipping", "adamw options"),
    "scheduler, swapped",
    *("a custom block", "a training block", "frozen", "convolutions", "encoder"),
]
# The old package imports PyTorch for a part that this program does not use.
_WITHOUT_TORCH = "import sys; sys.modules['onnxruntime.training.optim'] = type(sys)('optim')\n"


def launch(which, action, folder):
    if which == "old":
        python, source = tools.installed("old-runtime/bin/python")[1], _WITHOUT_TORCH + PROGRAM
    else:
        python = sys.executable
        source = PROGRAM.replace("from onnxruntime.training import", "from onnxtrain.compat import")
    done = subprocess.run([python, "-c", source, action, folder, *CASES], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """`ENCODER` may name a real model, such as MiniLM, to use instead of the tiny one."""
    root, found = tmp_path_factory.mktemp("live"), {}
    export(root, opset=14)  # The old runtime fails on the LayerNormalization of later ones.
    for which in ("old", "ours"):
        (root / which).mkdir()
        shutil.copy(os.environ.get("ENCODER") or root / "model.onnx", root / which / "encoder.onnx")
        found[which] = launch(which, "run", root / which)
    found["old resumes"] = launch("old", "resume", root / "old")
    found["we resume the old folder"] = launch("ours", "resume", root / "old")
    for case in CASES:
        shutil.copy(root / "ours" / case / "trained", root / "old" / case)
    found["old resumes our checkpoint"] = launch("old", "resume", root / "old")
    return found


@pytest.mark.parametrize("case", CASES)
def test_the_same_losses_and_weights(case, results):
    ours, old = results["ours"][case], results["old"][case]
    assert ours["numbers"] == pytest.approx(old["numbers"], rel=1e-5)
    np.testing.assert_allclose(ours["flat"], old["flat"], atol=1e-5)


@pytest.mark.parametrize("way", ["we resume the old folder", "old resumes our checkpoint"])
@pytest.mark.parametrize("case", CASES)
def test_checkpoints_cross_both_ways(case, way, results):
    found, expected = results[way][case], results["old resumes"][case]
    assert found["numbers"] == pytest.approx(expected["numbers"], rel=1e-5)
    assert found["properties"] == expected["properties"] and len(found["properties"]) == 3


def test_the_old_runtime_reads_a_checkpoint_in_two_files(tmp_path, monkeypatch):
    from onnxtrain.compat import odtc

    monkeypatch.setattr(odtc, "INLINE_BYTES", 0)
    weights = {"a": np.arange(3, dtype="f"), "b": np.arange(40, dtype="f")}
    odtc.write(tmp_path / "checkpoint", odtc.Contents(weights, {"c": np.int64([7])}))
    source = (
        "from onnxruntime.training import api"
        "\ns = api.CheckpointState.load_checkpoint('checkpoint')"
        "\nprint([int(p.data.sum()) for _, p in s.parameters])"
        "\napi.CheckpointState.save_checkpoint(s, 'again')"
    )
    command = [tools.installed("old-runtime/bin/python")[1], "-c", _WITHOUT_TORCH + source]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path)) == [3, 780, 7]
    assert (tmp_path / "again.data").exists()
    np.testing.assert_equal(odtc.read(tmp_path / "again").trainable, weights)
