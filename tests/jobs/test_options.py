"""Options from a file, other columns and templates, patterns of files, and the dry run's needs."""

import csv
import itertools
import json
import shutil
import tomllib
from types import SimpleNamespace

import pytest
import transformers
from language import genai_prompt, read_log, stored_bytes
from tiny_models import CHATML

import onnxtrain
from onnxtrain import OnnxTrainError, jobs
from onnxtrain.jobs import dry_run, planning
from onnxtrain.training.step import Strategy

PAIRS = [(f"what is {n}", "red green"[: 3 + 6 * (n % 2)]) for n in range(10)]


@pytest.fixture
def planned(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dry_run, "_MOST_TRIALS", 2)
    return lambda *options: json.loads(cli("finetune", *options, "--dry-run", "--json").out)


@pytest.fixture
def table(tmp_path):
    def write(*columns, name="rows.csv"):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([columns, *PAIRS])
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_file(encoding, planned, built, chat_file, tmp_path):
    lines = [f"model = '{built()}'", f"data = '{chat_file}'", "output = 'run'", "steps = 7"]
    lines += ["batch-size = 3", "lora_targets = ['q_proj']", "rank = 2", "no-shuffle = true"]
    (tmp_path / "a.toml").write_text("\n".join(lines), encoding, newline="\r\n")
    settings = planned("--config", "a.toml", "--rank", 16, "--epochs", 2)["settings"]
    expected = {
        "steps": 14,
        "batch_size": 3,
        "lora_targets": "q_proj",
        "rank": 16,
        "shuffle": False,
    }
    assert settings.items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 2", 'a.toml: there is no option "batchsize". Did you mean batch-size'),
        ("[lora]\nrank = 2", "Options stand in no section"),
        ("rank = 0", 'a.toml: "rank" has a wrong value'),
        ("max-memory = 'lots'", 'a.toml: "max-memory" has a wrong value'),
        ("max-length = 8\nmax_length = 9", "set twice"),
        ('data = "C:\\Users"', "not valid TOML.*line 1"),
        ("rank = 2", "Give a MODEL and --data and --output"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(OnnxTrainError, match=message):
        onnxtrain.finetune(config=tmp_path / "a.toml")


@pytest.mark.slow
def test_a_run_repeats_and_resumes_from_its_own_file(finetune, cli, table, tmp_path):
    mapped = "--prompt-column", "Asked", "--completion-column", "my reply"
    finetune("--data", table("Asked", "My Reply"), *mapped, "--lora-dropout", 0.1, "--no-shuffle")
    first, config = tmp_path / "run", tmp_path / "run/config.toml"
    assert tomllib.loads(config.read_text()).items() >= {"epochs": 3, "batch-size": 8}.items()
    cli("finetune", "--config", config, "--output", again := tmp_path / "again")
    assert read_log(again) == read_log(first)
    assert stored_bytes(again / "model") == stored_bytes(first / "model")
    assert "after step 6" in cli("finetune", "--config", config, "--output", first, "--resume").err
    card = (first / "model/README.md").read_text()
    assert "`0.003`" in card and not any(
        w in card for w in ("Asked", "what is", "rows.csv", "/tmp")
    )


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (("mr", "ref"), ["--prompt-column", "mr", "--completion-column", "ref"]),
        (("question", "label"), ["--completion-column", "label"]),
        (("output", "input"), ["--prompt-column", "output", "--completion-column", "input"]),
    ],
)
def test_mapped_columns_read_as_the_usual_ones(columns, options, planned, built, table):
    common = built(), "--output", "run", "--steps", 1, "--data"
    usual = planned(*common, table("prompt", "completion"))["first_row"]
    assert planned(*common, table(*columns), *options)["first_row"] == usual


@pytest.mark.parametrize("columns", [("mr", "ref"), ("question", "ref")])
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_unknown_columns_are_listed_with_their_flags(columns, form, finetune, table, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(dict(zip(columns, PAIRS[0], strict=True))))
    said = finetune("--data", table(*columns).with_suffix(f".{form}"), fails=True).err
    assert ", ".join(columns) in said and "--completion-column" in said


def test_a_pattern_reads_every_file_from_anywhere(finetune, cli, table, tmp_path, monkeypatch):
    (home := tmp_path / "odd [name]").mkdir()
    for name in ("a-1.csv", "a-2.csv", "b.csv"):
        table("prompt", "completion", name=f"{home.name}/{name}")
    monkeypatch.chdir(home)
    assert "No file matches" in finetune("--data", "c*.csv", fails=True).err
    finetune("--data", "a-*.csv", "--valid", "*.csv", "--steps", 1, "--batch-size", 99)
    monkeypatch.chdir(tmp_path)
    assert jobs.evaluate("run")["rows"] == 30


def test_a_given_template_trains_and_ships(finetune, cli, built, tmp_path):
    (template := tmp_path / "own.jinja").write_text("blue " + CHATML, "utf-8-sig")
    finetune("--chat-template", template, "--steps", 1)
    template.write_text("green " + CHATML)
    said = finetune("--chat-template", template, "--steps", 2, "--resume", fails=True).err
    assert "the chat template is different" in said
    template.unlink()
    run = onnxtrain.Run(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert run.evaluate()["base_loss"] == pytest.approx(run.metrics[0]["valid_loss"], rel=1e-5)
    turns = [{"role": "user", "content": "red"}]
    for folder in (run.model, run.export("source")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(turns, tokenize=False).startswith("blue <|im_start|>")
        assert genai_prompt(folder, turns).startswith("blue <|im_start|>")
    template.write_text("red")
    assert "is not a chat template" in finetune("--chat-template", template, fails=True).err


def test_a_dry_run_scales_its_trial_and_foresees_the_disk(
    planned, finetune, built, chat_file, tmp_path, monkeypatch
):
    """On a clock that only a step moves, by a second for each token."""
    clock, ticks, step = [0.0], itertools.count(0, 1e-6), Strategy.step

    def timed(self, optimizer, rows, *others):
        clock[0] += sum(len(row.ids) for row in rows)
        return step(self, optimizer, rows, *others)

    monkeypatch.setattr(Strategy, "step", timed)
    times = {"perf_counter": lambda: clock[0] + next(ticks), "monotonic": lambda: 0}
    for module in (dry_run, planning):
        monkeypatch.setattr(module, "time", SimpleNamespace(**times))
    options = "--rank", 4, "--epochs", 2, "--save-every", 1, "--report-to", "none"
    plan = planned(built(), "--data", chat_file, "--output", "run", *options)
    assert not list(tmp_path.iterdir())
    finetune(*options)
    tokens = sum(record.get("tokens", 0) for record in read_log(tmp_path / "run"))
    assert plan["estimated_seconds"] == pytest.approx(tokens, abs=0.2)
    written = sum(file.stat().st_size for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert written < plan["disk_bytes"] < 1.3 * written
