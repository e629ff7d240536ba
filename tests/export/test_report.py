"""What a run shows: the page, TensorBoard's events, and the terminal."""

import html
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from language import read_log
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from onnxtrain.data import corpus
from onnxtrain.errors import plain
from onnxtrain.export.report import charts, findings
from tests.tasks.test_classify import export

HOSTILE = '<script src="x">red</script><img src=x> \x1b[2J [bold]'


class Page(HTMLParser):
    def __init__(self, run, name="report.html"):
        super().__init__()
        self.tags, self.source = [], (run / name).read_text("utf-8")
        self.feed(self.source)
        self.text = html.unescape(re.sub(r"<[^>]*>", " ", self.source))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def assert_inert(self):
        assert not [
            tag for tag, given in self.tags if tag == "script" or {"src", "href"} & {*given}
        ]
        assert "\x1b" not in self.source and HOSTILE[:28] in self.text


def test_a_language_model_shows_its_curves_settings_and_answers(finetune, cli, tmp_path):
    row = {"prompt": HOSTILE, "completion": "red green"}
    (data := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 9)
    shown = finetune("--data", data, "--dry-run")
    assert "\x1b" not in shown.out + shown.err and "[bold]" in shown.out
    done = finetune("--data", data, "--steps", 7)
    assert "report.html" in done.out and "\x1b" not in done.out + done.err
    page, log = Page(run := tmp_path / "run"), read_log(run)
    page.assert_inert()
    lines = [given["points"].split()[1:] for tag, given in page.tags if tag == "polyline"]
    assert list(map(len, lines)) == [7, 8, 7, 7, 7]
    heights = [-float(point.split(",")[1]) for point in lines[0]]
    losses = [record["loss"] for record in log if "loss" in record]
    assert heights.index(max(heights)) == losses.index(max(losses))
    assert f"{log[0]['valid_loss']:.3f} → {log[-1]['valid_loss']:.3f}" in page.text
    asked = cli("generate", run, "--prompt", HOSTILE, "--max-tokens", 64, "--json")
    (answer,) = json.loads(asked.out)["answers"]
    for text in (answer["base"], answer["tuned"], "red green<|im_end|>"):
        assert plain(text) in page.text
    assert re.search(r"lr\s+0.003", page.text)


@pytest.mark.slow
def test_several_runs_share_a_page(finetune, cli, tmp_path):
    options = "--steps", 4, "--eval-every", 1, "--keep", "best", "--report-to", "none"
    finetune(*options, output="a/run")
    finetune(*options, "--lr", 0, output=f"b/{(name := '<img src=x>')}")
    runs = tmp_path / "a/run", tmp_path / "b" / name
    assert json.loads(cli("report", *runs, "--json").out)["report"].endswith("comparison.html")
    page = Page(runs[0], "comparison.html")
    assert "img" not in dict(page.tags) and f"b/{name}" in page.text
    differing = page.text.partition("Settings that differ")[2].partition("By update")[0]
    assert differing.split()[3:] == ["lr", "0.003", "0.0"]
    assert re.search(r"step that shipped\s+4\s+0", page.text) and "not compare" not in page.text
    curve = next(given["points"].split() for tag, given in page.tags if tag == "polyline")
    rings = [f"{g['cx']},{g['cy']}" for _, g in page.tags if g.get("r") == "10"]
    assert rings == [curve[-1], curve[0]]
    finetune("--steps", 1, "--seed", 1, "--report-to", "none")
    cli("report", runs[0], tmp_path / "run", "--output", tmp_path / "other.html")
    assert "scores do not compare" in Page(tmp_path, "other.html").text


def test_a_slow_file_shows_how_far_it_has_been_read(finetune, tmp_path, monkeypatch):
    (data := tmp_path / "rows.txt").write_text("red green\n" * 3)
    assert "so far" not in finetune("--data", data, "--dry-run").err
    monkeypatch.setattr(corpus, "_SECONDS_BETWEEN_LINES", 0)
    assert "rows.txt: 3 rows so far" in finetune("--data", data, "--dry-run").err


@pytest.mark.slow
def test_a_pipe_that_takes_only_ascii(built, tmp_path):
    (data := tmp_path / "rows.txt").write_text("café", "utf-8")
    command = [sys.executable, "-m", "onnxtrain", "finetune", built(), "--data", data, "--dry-run"]
    variables = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.check_output([*command, "--output", tmp_path / "run"], env=variables)
    assert b"af\\xe9" in shown


def test_answers_that_would_not_fit_are_left_out_and_can_be_added(
    finetune, cli, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(findings, "_WORKING_BYTES", 10**15)
        assert "The report has no answers, because that takes" in finetune("--steps", 1).err
    assert "left out" in Page(tmp_path / "run").text
    cli("report", tmp_path / "run")
    assert "Answers before and after" in Page(tmp_path / "run").text
    finetune("--steps", 1, "--overwrite", "--report-to", "none")
    assert not (tmp_path / "run/report.html").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_classifier_shows_its_confusions(cli, tmp_path):
    export(tmp_path)
    # The texts are all alike, so the commoner label is the best guess.
    rows = [{"text": "red", "label": HOSTILE if n < 3 else "usual"} for n in range(12)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    options = ["--data", data, "--valid", data, "--output", tmp_path / "run", "--steps", 20]
    cli("finetune", tmp_path / "model.onnx", *options)
    page = Page(tmp_path / "run")
    page.assert_inert()
    assert "wrong on 3 of 12 validation rows" in page.text
    assert re.search(r"\[bold]\s+usual\s+3", page.text)
    cli("report", tmp_path / "run")
    assert Page(tmp_path / "run").source == page.source


def test_tensorboard_has_each_step_once_after_a_resume(finetune, tmp_path):
    options = "--report-to", "tensorboard", "--schedule", "constant", "--resume"
    finetune(*options, "--steps", 2)
    finetune(*options, "--steps", 4)
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), {"tensors": 0}).Reload()
    for key in ("loss", "valid_loss"):
        found = {each.step: each.tensor_proto.float_val[0] for each in events.Tensors(key)}
        logged = {each["step"]: each[key] for each in read_log(tmp_path / "run") if key in each}
        assert len(events.Tensors(key)) == len(logged) and found == pytest.approx(logged)


@pytest.mark.parametrize(
    "points", [[], [(1, 0)], [(1, 2e-4), (2, 2e-4)], [(n, 1e6 / n) for n in range(1, 5000)]]
)
@pytest.mark.parametrize("from_zero", [True, False])
def test_a_chart_stays_in_its_frame(points, from_zero):
    drawn = charts.chart("", [charts.Curve("", points, marked=1)], from_zero=from_zero)
    placed = [point for each in drawn.curves for point in [*each.line, each.mark]]
    assert bool(points) <= len(placed) <= 401 and len(drawn.y_ticks) >= 2
    for x, y in placed:
        assert charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM
