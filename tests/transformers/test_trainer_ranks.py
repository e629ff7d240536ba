"""`ORTTrainer` on two ranks, under each engine, against the stock `Trainer` under the same."""

import json

import pytest
import torch
from ranks import run_script
from safetensors.torch import load_file
from tools import ROOT

pytestmark = pytest.mark.slow
WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp2": "FSDPBertForSequenceClassification",
    **dict.fromkeys(["zero1", "zero2", "zero3"], "DeepSpeedEngine"),
}


@pytest.mark.parametrize("engine", WRAPPERS)
def test_it_follows_the_stock_trainer(engine, tmp_path):
    run_script(ROOT / "tests/helpers/trainer_ranks.py", engine, tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    for name in ("ours", "ours with loss"):
        assert len(result[name]) == 13 and result[f"{name} engine"] == "onnxruntime"
        assert result[f"{name} wrapper"] == result["stock wrapper"] == WRAPPERS[engine]
        assert result[f"{name} exports"] == 2  # One to train, and one to evaluate.
        assert result[name] == pytest.approx(result["stock"], rel=1e-4)
        if engine != "fsdp2":
            saved = [load_file(tmp_path / each / "model.safetensors") for each in (name, "stock")]
            torch.testing.assert_close(*(each["classifier.weight"] for each in saved))
    share = result["gathered"] / result["parameters"]
    print(f"{engine} gathers at most {share:.3f} of the parameters at once")
    # FSDP2 keeps what lies outside the layers gathered throughout.
    assert 0 < share <= {"zero3": 0.35, "fsdp2": 0.7}.get(engine, 1)
