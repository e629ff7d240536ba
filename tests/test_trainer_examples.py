"""The two example scripts for the trainers, on tiny models."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import transformers
from tiny_models import VOCABULARY, make_tokenizer
from trainers import model_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:cpu has no")]
EXAMPLES = Path(__file__).parents[1] / "examples"
TABLE = "text,label\n" + "".join(
    f"what is {word},{word}\n" for word in ["red", "green", "blue"] * 6
)


@pytest.mark.parametrize(
    ("script", "name", "options"),
    [
        ("causal_lm", "gpt2 causal", ["--block_size", 16]),
        ("text_classification", "bert sequence", []),
    ],
)
def test_an_example_learns_in_fp16(script, name, options, tmp_path, monkeypatch):
    model = model_of(name)
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    model.save_pretrained(tmp_path / "model")
    make_tokenizer(None).save_pretrained(tmp_path / "model")
    (data := tmp_path / "rows.csv").write_text(TABLE)
    options = [*options, "--model", tmp_path / "model", "--train_file", data, "--valid_file", data]
    options += ["--output_dir", tmp_path / "run", "--use_module_with_loss", "--fp16", "--use_cpu"]
    options += ["--max_steps", 60, "--learning_rate", 1e-2]
    monkeypatch.setattr(sys, "argv", [script, *map(str, options)])
    runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
    scores = json.loads((tmp_path / "run/eval_results.json").read_text())
    assert scores["eval_loss"] < {"causal_lm": 3, "text_classification": 0.8}[script]
    assert transformers.AutoModel.from_pretrained(tmp_path / "run")
