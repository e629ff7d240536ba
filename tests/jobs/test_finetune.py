"""The finetune command, from its arguments to the folder that it leaves."""

import datetime
import json
import os
import shutil
import signal
import subprocess
import sys

import onnx
import pytest
import reference
import safetensors.numpy
import torch
from language import genai_generator, open_model, read_log, stored_bytes
from rows import row_of

from onnxtrain import LoRA
from onnxtrain.data.examples import Mapped, question_of
from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.training.run_folder import RunFolder


def test_a_run_follows_pytorch_step_by_step(finetune, original, built, chat_file, tmp_path):
    options = "--no-shuffle", "--schedule", "constant", "--valid", chat_file
    finetune("--steps", 5, "--precision", "fp32", "--weight-decay", 5, *options)
    tokenizer = Tokenizer(built(), datetime.date.today())
    lines = chat_file.read_text().splitlines()
    rows = [row_of(tokenizer, **json.loads(line)) for line in lines]
    oracle = reference.transformers_model(original("llama"), built())
    tensors = reference.add_lora(oracle, open_model(built(), (), LoRA(rank=4)).parameters, 32 / 4)
    optimizer = torch.optim.AdamW(tensors.values(), lr=3e-3, weight_decay=5)
    expected = [{"step": 0, "valid_loss": reference.mean_loss(oracle, rows).item()}]
    for step, start in enumerate([0, 8, 16, 0, 8], 1):
        batch = rows[start : start + 8]
        loss = reference.mean_loss(oracle, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(row.ids) for row in batch)
        expected.append(
            {"step": step, "loss": loss.item(), "grad_norm": norm, "lr": 3e-3, "tokens": tokens}
        )
        if step in (3, 5):  # The end of an epoch, and of the run.
            expected.append({"step": step, "valid_loss": reference.mean_loss(oracle, rows).item()})
    assert read_log(tmp_path / "run") == [pytest.approx(record, rel=1e-4) for record in expected]


@pytest.mark.parametrize("train", ["lora", "last:1"])
def test_untrained_weights_keep_their_bytes(train, finetune, built, tmp_path):
    result = finetune("--steps", 2, "--train", train)
    assert ("5 quantized weights into float" in result.err) == (train == "last:1")
    assert "tokens/s" in result.err and "GB" in result.err and "left" in result.err
    before, after = stored_bytes(built()), stored_bytes(tmp_path / "run/model")
    changed = {name for name in before if after.get(name) != before[name]}
    trained = {name for name in before if "layers.1." in name or "final_norm" in name}
    assert changed == (set() if train == "lora" else trained)
    for file in (tmp_path / "run/model").iterdir():
        assert file.name == "README.md" or b"onnxtrain" not in file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3"])
def test_generate_answers_as_genai_does(family, finetune, cli, built, tmp_path):
    finetune("--steps", 3, model=built(family))
    result = cli("generate", tmp_path / "run", "--prompt", "red", "--max-tokens", 12, "--json")
    (answer,) = json.loads(result.out)["answers"]
    tokenizer = Tokenizer(built(family), datetime.date.today())
    prompt = tokenizer.prompt(question_of({"prompt": "red"}, tokenizer, Mapped()))
    for name, folder in (("base", built(family)), ("tuned", tmp_path / "run/model")):
        generator = genai_generator(folder, prompt)
        for _ in range(12):
            if not generator.is_done():
                generator.generate_next_token()
        ids = [token for token in generator.get_sequence(0)[len(prompt) :] if token != 2]
        assert answer[name] == tokenizer.decode(ids)
    assert answer["base"] != answer["tuned"]


def test_evaluate_compares_base_and_tuned(finetune, cli, built, chat_file, tmp_path):
    summary = json.loads(finetune("--steps", 6, "--json").out)
    scores = json.loads(cli("evaluate", tmp_path / "run", "--json").out)
    assert scores["base_loss"] == pytest.approx(summary["valid_loss_before"], rel=1e-6)
    assert scores["tuned_loss"] == pytest.approx(summary["valid_loss"], rel=1e-5)
    assert scores["tuned_loss"] < scores["base_loss"]
    assert json.loads(cli("evaluate", built(), "--data", chat_file, "--json").out)["rows"] == 20


def test_a_dry_run_shows_the_plan_and_writes_nothing(finetune, tmp_path):
    out = finetune("--dry-run", "--lora-targets", "q_proj,v_proj").out
    assert "model.layers.{0,1}.self_attn.v_proj.lora_B.weight  [32, 4]" in out
    assert "k_proj" not in out
    assert "<|im_start|>assistant\n[[red<|im_end|>]]" in out
    assert "0.003" in out
    assert not (tmp_path / "run").exists()


def test_a_bare_graph_with_its_tokenizer_one_folder_up(finetune, original, built, tmp_path):
    shutil.copytree(original("llama"), tmp_path / "repository")
    (tmp_path / "repository/onnx").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        shutil.copy(built() / name, tmp_path / "repository/onnx")
    finetune("--steps", 1, model=tmp_path / "repository/onnx/model.onnx")
    assert genai_generator(tmp_path / "run/model", [1, 5]).get_logits().size == 320


OPTIONS = (
    "--steps",
    9,
    "--batch-size",
    4,
    "--save-every",
    2,
    "--schedule",
    "cosine",
    "--warmup",
    2,
)


def assert_same_run(tmp_path):
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")
    assert stored_bytes(tmp_path / "run/model") == stored_bytes(tmp_path / "whole/model")


@pytest.mark.parametrize("fault", ["signal", "full disk", "torn checkpoint"])
def test_resuming_is_exact(fault, finetune, tmp_path, monkeypatch):
    finetune(*OPTIONS, output="whole")
    log, save = RunFolder.log, safetensors.numpy.save_file

    def log_then_signal(self, record):
        log(self, record)
        if record["step"] == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    def save_until_full(tensors, path):
        if "step-00000008" in str(path) and "optimizer" in path.name:
            raise OSError(28, "No space left on device", str(path))
        save(tensors, path)

    with monkeypatch.context() as patch:
        if fault == "signal":
            patch.setattr(RunFolder, "log", log_then_signal)
            assert "Stopped after step 3" in finetune(*OPTIONS, "--resume", fails=True).err
        elif fault == "full disk":
            patch.setattr(safetensors.numpy, "save_file", save_until_full)
            assert "No space left" in finetune(*OPTIONS, fails=True).err
        else:
            finetune(*OPTIONS)
            os.truncate(tmp_path / "run/checkpoints/step-00000009/optimizer.safetensors", 100)
    resumed_after = {"signal": 3, "full disk": 6, "torn checkpoint": 8}[fault]
    assert f"Resuming after step {resumed_after}." in finetune(*OPTIONS, "--resume").err
    assert_same_run(tmp_path)


def test_a_finished_run_can_be_extended(finetune, tmp_path):
    options = ("--schedule", "constant", "--train", "last:1,lora")
    finetune("--steps", 5, *options, output="whole")
    finetune("--steps", 2, *options)
    finetune("--steps", 5, *options, "--resume")
    assert_same_run(tmp_path)


def test_a_run_is_never_overwritten_unasked(finetune, built, chat_file, tmp_path):
    finetune("--steps", 2)
    log, other = read_log(tmp_path / "run"), tmp_path / "other.jsonl"
    other.write_text(chat_file.read_text().replace("red", "blue"))
    for options, model, message in [
        ((), None, "already holds a run. Pass --resume"),
        (("--resume", "--lr", 0.5), None, "lr was 0.003, and is now 0.5"),
        (("--resume", "--data", other), None, "the training data is different"),
        (("--resume",), built("qwen2"), "the model is different"),
        (("--overwrite",), tmp_path / "run/model", "The model lies inside"),
        (("--overwrite", "--lora-targets", "nothing"), None, "matches no linear layer"),
    ]:
        assert message in finetune("--steps", 2, *options, model=model, fails=True).err
        assert read_log(tmp_path / "run") == log
    with RunFolder(tmp_path / "run").locked():
        assert "Another run is using" in finetune("--overwrite", fails=True).err
    assert "neither empty nor a run" in finetune("--overwrite", output=".", fails=True).err
    finetune("--steps", 1, "--overwrite")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000001"]


def test_a_later_format_is_refused(finetune, tmp_path):
    finetune("--steps", 1)
    state = tmp_path / "run/checkpoints/step-00000001/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    assert "Upgrade onnxtrain" in finetune("--steps", 2, "--resume", fails=True).err


def rename_operator(path, op_type):
    model = onnx.load(path, load_external_data=False)
    target = next(node for node in model.graph.node if node.op_type == op_type)
    target.op_type, target.domain = "Mystery", "com.microsoft"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.onnx", os.remove, "No such file"),
        ("model.onnx", lambda path: os.truncate(path, 3000), "is truncated"),
        ("model.onnx", lambda path: os.truncate(path, 0), "is truncated"),
        ("model.onnx.data", os.remove, "holds the model's weights"),
        (
            "model.onnx.data",
            lambda path: os.truncate(path, 3000),
            "is truncated: it has 3,000 bytes",
        ),
        ("tokenizer.json", lambda path: os.truncate(path, 50), "cannot be read"),
        ("genai_config.json", lambda path: os.truncate(path, 50), "not valid JSON"),
        (
            "model.onnx",
            lambda path: rename_operator(path, "Sigmoid"),
            "layers.0/mlp/act_fn/Sigmoid",
        ),
        ("model.onnx", lambda path: rename_operator(path, "ReduceSum"), "com.microsoft.Mystery"),
        ("model.onnx", lambda path: rename_operator(path, "GroupQueryAttention"), "Mystery"),
    ],
)
def test_a_damaged_model_is_named(file, damage, message, finetune, built, tmp_path):
    folder = shutil.copytree(built(), tmp_path / "model")
    damage(folder / file)
    error = finetune(model=folder, fails=True).err
    assert str(folder / file) in error and message in error
    assert len(error.splitlines()) <= 3
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ("--lora-targets", "q_proj,qproj"),
            '"qproj" matches no linear layer of the model. Did you',
        ),
        (("--train", "mlpp"), '"mlpp" matches no weight'),
        (("--train", "last:3"), "Use last:1 to last:2"),
        (("--steps", 1, "--epochs", 1), "Pass one"),
        (("--max-length", 500), "at most 128 tokens"),
        (("--valid", "missing.jsonl"), "missing.jsonl: No such file"),
        (("--subfolder", "int4"), "Check --subfolder"),
    ],
)
def test_bad_options_say_what_to_do(options, message, finetune):
    assert message in finetune(*options, fails=True).err


@pytest.mark.slow
def test_the_command_needs_no_pytorch_and_prints_no_traceback(built, chat_file, tmp_path):
    hidden = "import sys; sys.modules.update(torch=None, transformers=None, onnxruntime_genai=None)"
    command = [sys.executable, "-c", f"{hidden}; import onnxtrain.__main__", "finetune", built()]
    command += ["--data", chat_file, "--output", tmp_path / "run", "--steps", "1"]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert second.returncode == 1
    assert len(second.stderr.splitlines()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "profiled"), [(1, 1), (6, 3)])
def test_a_profile_accounts_for_the_step_and_changes_nothing(steps, profiled, finetune, tmp_path):
    done = finetune("--steps", steps, "--profile", "--json")
    profile = json.loads(done.out)["profile"]
    assert profile["steps"] == profiled
    inside = sum(sum(passes.values()) for passes in profile["stages"].values())
    assert inside + profile["outside_stages"] == pytest.approx(profile["seconds"])
    assert 0 < sum(profile["operators"].values()) <= inside
    assert {"CausalAttention", "Linear", "LinearCrossEntropy"} <= profile["operators"].keys()
    assert "logits" in done.err
    finetune("--steps", steps, output="plain")
    assert read_log(tmp_path / "run") == read_log(tmp_path / "plain")
