"""The two example scripts for the trainers, on tiny models."""

import json
import runpy
import sys

import pytest
import transformers
from ranks import run_script
from tiny_models import VOCABULARY, make_tokenizer
from tools import ROOT
from trainers import model_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:cpu has no")]
EXAMPLES = ROOT / "examples"
TABLE = "text,label\n" + "".join(
    f"what is {word},{word}\n" for word in ["red", "green", "blue"] * 6
)
SCRIPTS = {
    "causal_lm": ("gpt2 causal", ["--block_size", 16], 3),
    "text_classification": ("bert sequence", [], 0.8),
}
STARTER = """
import runpy, sys, deepspeed, torch, transformers, onnxtrain.transformers
torch.set_num_threads(1)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
if sys.argv.pop(1) == "stock":
    onnxtrain.transformers.ORTTrainer = transformers.Trainer
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def options_for(script, folder):
    name, options, _ = SCRIPTS[script]
    model = model_of(name)
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    model.save_pretrained(folder / "model")
    make_tokenizer(None).save_pretrained(folder / "model")
    (data := folder / "rows.csv").write_text(TABLE)
    options = [*options, "--model", folder / "model", "--train_file", data, "--valid_file", data]
    options += ["--use_module_with_loss", "--use_cpu", "--learning_rate", 1e-2]
    return list(map(str, options))


def loss_of(run):
    assert transformers.AutoModel.from_pretrained(run)
    return json.loads((run / "eval_results.json").read_text())["eval_loss"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_example_learns_in_fp16(script, tmp_path, monkeypatch):
    options = ["--fp16", "--max_steps", "60", "--output_dir", str(tmp_path / "run")]
    monkeypatch.setattr(sys, "argv", [script, *options_for(script, tmp_path), *options])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    assert loss_of(tmp_path / "run") < SCRIPTS[script][2]


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_example_follows_the_stock_trainer_under_zero3(script, tmp_path):
    (starter := tmp_path / "start.py").write_text(STARTER)
    options = [*options_for(script, tmp_path), "--deepspeed", EXAMPLES / "zero3.json"]
    for name in ("stock", "ours"):
        own = ["--max_steps", 6, "--output_dir", tmp_path / name]
        run_script(starter, name, EXAMPLES / f"{script}.py", *options, *own)
    assert loss_of(tmp_path / "ours") == pytest.approx(loss_of(tmp_path / "stock"), rel=1e-4)
