"""`ORTTrainer` on two ranks, under each engine, against the stock `Trainer` under the same."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.slow
LAUNCH = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
]
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}


def on_two_ranks(script, *arguments):
    command = [*LAUNCH, script, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | VARIABLES, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero1", "zero2", "zero3"])
def test_it_follows_the_stock_trainer(engine, tmp_path):
    on_two_ranks(Path(__file__).with_name("trainer_ranks.py"), engine, tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    stock = safetensors.torch.load_file(tmp_path / "stock/model.safetensors")
    for name in ("ours", "ours with loss"):
        assert len(result[name]) == 13 and result[f"{name} engine"] == "onnxruntime"
        assert result[name] == pytest.approx(result["stock"], rel=1e-4)
        saved = safetensors.torch.load_file(tmp_path / name / "model.safetensors")
        torch.testing.assert_close(saved["classifier.weight"], stock["classifier.weight"])
    share = result["gathered"] / result["parameters"]
    print(f"{engine} gathers at most {share:.3f} of the parameters at once")
    if engine == "zero3":
        assert 0 < share < 0.35
