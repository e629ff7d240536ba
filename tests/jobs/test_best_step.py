"""Validation during a run, the step that ships, and stopping early."""

import json
import shutil

import pytest
from language import EXACT, read_log, stock_loss, stored_bytes
from rows import TODAY, row_of

import onnxtrain
from onnxtrain import OnnxTrainError, Run, jobs
from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.training import checkpoints
from tests.tasks.test_classify import TEXTS, export

TRAIN = [{"prompt": f"what is {n}", "completion": "red green blue"} for n in range(4)]
VALID = [{"prompt": f"what is {n}", "completion": "red blue green"} for n in range(2)]
OVERFITS = {"rank": 4, "lr": 1e-2, "steps": 60, "schedule": "constant", "report_to": "none"}
BEST = {"eval_every": 2, "keep": "best", "patience": 3, "save_every": 1}


@pytest.fixture(scope="module")
def train(built):
    def run(output, **options):
        options = {"valid": VALID} | OVERFITS | options
        return onnxtrain.finetune(built("llama", "int4", EXACT), TRAIN, output, **options)

    return run


@pytest.fixture(scope="module")
def best(train, tmp_path_factory):
    return train(tmp_path_factory.mktemp("best") / "run", **BEST)


def curve(run):
    return {each["step"]: each["valid_loss"] for each in run.metrics if "valid_loss" in each}


def on_stock_runtime(folder):
    rows = [row_of(Tokenizer(folder, TODAY), **row) for row in VALID]
    return pytest.approx(stock_loss(folder / "model.onnx", rows), rel=1e-4)


def test_the_lowest_point_ships(best):
    losses, summary = curve(best), best.summary
    step = min(losses, key=losses.get)
    assert 0 < step == summary["shipped_step"] == summary["steps"] - 6 < 50
    assert list(losses) == list(range(0, step + 7, 2))
    assert best.finished and summary["stopped_early"]
    assert summary["valid_loss"] == losses[step] == on_stock_runtime(best.model)
    assert best.evaluate()["tuned_loss"] == pytest.approx(losses[step], rel=1e-4)
    assert checkpoints.steps_in(best.path / "checkpoints") == [step + 6, step + 5, step + 4, step]
    assert stored_bytes(best.export("genai")) == stored_bytes(best.model)
    assert f"{losses[step]:.4f}" in (best.model / "README.md").read_text()
    jobs.report(best.path)
    assert f"step {step}, which shipped" in (best.path / "report.html").read_text("utf-8")


def test_any_kept_step_exports_exactly(best, train, tmp_path):
    last = best.summary["steps"]
    assert curve(best)[last] == on_stock_runtime(best.export(step=last))
    shorter = train(tmp_path / "shorter", steps=last - 1)
    assert stored_bytes(best.export("genai", step=last - 1)) == stored_bytes(shorter.model)
    with pytest.raises(OnnxTrainError, match=rf"not kept step 999. It has: .*{last}"):
        best.export(step=999)


@pytest.mark.slow
@pytest.mark.parametrize(("after_best", "line"), [(0, "loss"), (0, "valid_loss"), (5, "loss")])
def test_a_kill_on_the_way_changes_nothing(after_best, line, best, train, tmp_path):
    """A kill leaves the folder as it is at that moment."""

    def copy(record):
        if record["step"] == best.summary["shipped_step"] + after_best and line in record:
            shutil.copytree(tmp_path / "first", tmp_path / "killed")
            raise KeyboardInterrupt

    assert not train(tmp_path / "first", **BEST, on_log=copy).finished
    for name in ("killed", "first"):
        run = train(tmp_path / name, **BEST, resume=True)
        assert read_log(run.path) == read_log(best.path)
        assert stored_bytes(run.model) == stored_bytes(best.model)


def test_a_run_that_stopped_early_goes_on_only_with_more_patience(best, train, tmp_path):
    run = shutil.copytree(best.path, tmp_path / "run")
    train(run, keep="best", resume=True)
    assert read_log(run) == read_log(best.path)
    longer = train(run, keep="best", patience=4, resume=True).summary
    assert longer["steps"] == best.summary["steps"] + 2
    with pytest.raises(OnnxTrainError, match="keep was best, and is now last"):
        train(run, resume=True)


def test_a_lost_best_step_is_reported(best, train, tmp_path, capsys):
    run, step = shutil.copytree(best.path, tmp_path / "run"), best.summary["shipped_step"]
    shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    Run(run).export("peft")
    assert f"Step {step} is lost" in capsys.readouterr().err
    summary = train(run, **BEST, resume=True).summary
    assert f"Step {step} was better" in capsys.readouterr().err
    assert summary["valid_loss"] == on_stock_runtime(run / "model")


def test_the_start_ships_if_training_only_harms(train, tmp_path, capsys):
    run = train(tmp_path / "run", **BEST, valid=[{"text": "plus equals 7 plus 9 8 equals 5 6"}])
    assert (run.summary["shipped_step"], run.summary["steps"]) == (0, 6)
    assert "No step improved" in capsys.readouterr().err
    scores = run.evaluate()
    assert scores["tuned_loss"] == pytest.approx(scores["base_loss"], rel=1e-6)


def test_validating_changes_no_update(train, tmp_path, capsys):
    options = {"steps": 12, "lora_dropout": 0.2, "batch_size": 3}
    runs = train(tmp_path / "a", **options), train(tmp_path / "b", **options, valid="none")
    watched, alone = ([r for r in read_log(run.path) if "loss" in r] for run in runs)
    assert watched == alone and list(curve(runs[0])) == [0, 2, 4, 6, 8, 10, 12]
    said = capsys.readouterr().err
    assert "--keep best ships the lowest" in said and "  valid " in said and "(best " in said


@pytest.mark.parametrize("options", [{"keep": "best"}, {"patience": 1}, {"eval_every": 1}])
def test_these_options_need_validation_rows(options, train, tmp_path):
    with pytest.raises(OnnxTrainError, match="needs rows to validate on"):
        train(tmp_path / "run", valid="none", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore")
def test_a_classifier_exports_a_step_and_spares_its_norms_from_decay(tmp_path):
    export(tmp_path / "bert")
    rows = [{"text": text, "label": label} for text, label in TEXTS]

    def weights(name, steps=1, **options):
        options |= {"steps": steps, "schedule": "constant", "save_every": 1, "lr": 1e-2}
        run = onnxtrain.finetune(tmp_path / "bert", rows, tmp_path / name, **options)
        return stored_bytes(run.export(step=1) if steps > 1 else run.model)

    plain, decayed = weights("plain"), weights("decayed", weight_decay=1)
    assert weights("longer", steps=2) == plain
    changed = {name for name in plain if plain[name] != decayed[name]}
    assert len(changed) == 10 and not any("bias" in n or "LayerNorm" in n for n in changed)


def test_the_exports_of_a_replaced_run_are_pointed_out(best, train, tmp_path, capsys):
    run = shutil.copytree(best.path, tmp_path / "run")
    exported = json.loads((Run(run).export("peft") / "adapter_config.json").read_text())
    train(run, steps=1, overwrite=True)
    assert exported["r"] == 4 and "exports of the run before: " in capsys.readouterr().err
