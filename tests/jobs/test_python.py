"""`onnxtrain.finetune` and `Run`, against the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import types

import numpy as np
import pytest
from language import read_log, stored_bytes

import onnxtrain
from onnxtrain import OnnxTrainError, Run, jobs
from tests.tasks.test_classify import TEXTS, export, stock_accuracy

OPTIONS = {"rank": 4, "lr": 3e-3, "steps": 4}


@pytest.fixture
def rows(chat_file):
    return list(map(json.loads, chat_file.read_text().splitlines()))


@pytest.fixture
def train(built, rows, tmp_path):
    def run(data=rows, output="python", **options):
        return onnxtrain.finetune(built(), data, tmp_path / output, **OPTIONS | options)

    return run


def test_rows_give_the_commands_log_and_weights_exactly(train, rows, finetune, tmp_path):
    summary = json.loads(finetune("--steps", 4, "--no-shuffle", "--batch-size", 3, "--json").out)
    seen = []
    run = train(iter(rows), shuffle=False, batch_size=np.int64(3), on_log=seen.append)
    assert read_log(run.path) == read_log(tmp_path / "run")
    assert stored_bytes(run.model) == stored_bytes(tmp_path / "run/model")
    assert seen == run.metrics == Run(run.path).metrics and len(seen) == 6
    assert run.finished and run.summary.keys() == summary.keys()


def test_a_run_answers_as_the_commands_do(train, rows, cli, chat_file):
    run = train()
    assert run.evaluate() == json.loads(cli("evaluate", run.path, "--json").out)
    assert run.evaluate(rows) == run.evaluate(chat_file) != run.evaluate()
    asked = cli("generate", run.path, "--prompt", "what is the colour of 0", "--json")
    (answer,) = json.loads(asked.out)["answers"]
    assert run.generate(answer["prompt"]) == answer["tuned"] != answer["base"]
    expected = {"completion": answer["tuned"]}
    assert run.predict([rows[0], {"prompt": answer["prompt"]}]) == [expected] * 2
    assert (run.export("peft") / "adapter_config.json").exists()
    with pytest.raises(OnnxTrainError, match=r'`rows`, row 2: "prompt" is missing'):
        run.predict([rows[0], {"other": "red"}])
    with pytest.raises(OnnxTrainError, match="adapter, peft, merged"):
        run.export("gguf")


@pytest.mark.filterwarnings("ignore")
def test_a_classifier_predicts_in_the_order_of_its_rows(tmp_path):
    export(tmp_path / "bert")
    rows = [{"text": text, "label": label} for text, label in TEXTS]
    run = onnxtrain.finetune(
        tmp_path / "bert", rows, tmp_path / "run", valid=rows, steps=40, lr=3e-3
    )
    answers = run.predict({"Text": text} for text, _ in TEXTS)
    assert stock_accuracy(run.model) == 1
    assert [each["label"] for each in answers] == [label for _, label in TEXTS]
    loss = -np.mean(np.log([each["score"] for each in answers]))
    assert loss == pytest.approx(run.evaluate()["loss"], rel=1e-4)
    assert run.predict([]) == []


def test_given_rows_stay_with_the_run_wherever_it_goes(train, rows, finetune, tmp_path):
    scores = train(valid=rows[:3], schedule="constant").evaluate()
    moved = shutil.move(tmp_path / "python", tmp_path / "run")
    assert Run(moved).evaluate() == scores and scores["rows"] == 3
    assert jobs.report(moved)["report"]
    kept = "--data", moved / "rows/data.jsonl", "--valid", moved / "rows/valid.jsonl"
    resumed = finetune(*kept, "--schedule", "constant", "--steps", 5, "--resume")
    assert "Resuming after step 4" in resumed.err


def test_other_rows_do_not_replace_those_of_a_run(train, rows):
    kept = train().path / "rows/data.jsonl"
    before = kept.read_bytes()
    with pytest.raises(OnnxTrainError, match="the training data is different"):
        train(rows[1:], resume=True)
    assert kept.read_bytes() == before


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("stop", [lambda: os.kill(os.getpid(), signal.SIGINT), interrupt])
def test_ctrl_c_saves_and_returns(stop, train, capsys):
    handler = signal.getsignal(signal.SIGINT)
    run = train(on_log=lambda record: record["step"] == 2 and stop())
    assert not run.finished and run.metrics[-1]["step"] == 2
    assert "Stopped after step 2, which is saved" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler
    assert train(resume=True).finished
    assert read_log(run.path) == read_log(train(output="whole").path)


def test_a_dry_run_returns_the_plan_and_writes_nothing(train, tmp_path):
    plan = train(dry_run=True, max_memory="64GB", lora_targets=["q_proj"], valid="none")
    assert (plan["train_rows"], plan["memory"]["limit"]) == (20, 64 * 10**9)
    assert len(plan["trainable"]) == 4 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 2}, "no option `batchsize`. Did you mean batch_size"),
        ({"steps": 0}, ">= 1 - at `steps`"),
        ({"lr": "fast"}, "at `lr`"),
        ({"task": "chat"}, 'no task "chat"'),
        ({"report_to": "wandb"}, "html, tensorboard, none"),
        ({"data": []}, "`data` has no rows"),
        ({"data": {"text": ["red"]}}, "`data`, row 1: it is a str"),
        ({"data": [{"text": "red green"}, {"text": {"red"}}]}, "`data`, row 2: it holds a set"),
        ({"valid": [{"text": "red green"}, {"text": 7}]}, '`valid`, row 2: "text" is not a string'),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(options, message, train, tmp_path):
    with pytest.raises(OnnxTrainError, match=message):
        train(**options)
    assert not list(tmp_path.iterdir())


def test_a_notebook_gets_a_bar_that_needs_no_terminal(train, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    train()
    shown = capsys.readouterr().err
    assert "\rTraining" in shown and "\x1b" not in shown and "Validation after" in shown


@pytest.mark.parametrize("arguments", [["--help"], ["finetune", "--help"], ["finetune", "--lr"]])
def test_help_and_usage_errors_load_nothing_heavy(arguments):
    heavy = ["numpy", "onnx", "onnx_ir", "onnxruntime", "tokenizers"]
    script = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import onnxtrain.__main__"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert "Usage:" in done.stdout or "requires an argument" in done.stderr
