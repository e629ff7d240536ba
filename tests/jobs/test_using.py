"""`chat`, sampling, the scores of `evaluate`, and `predict`."""

import csv
import io
import json
import sys

import numpy as np
import pytest
import reference
import torch
from language import EXACT
from rows import TODAY, row_of

import onnxtrain
from onnxtrain import OnnxTrainError, jobs
from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.generation import Generator, Sampling
from onnxtrain.runtime import loss_stage
from tests.tasks.test_classify import TEXTS, export

ROWS = [{"prompt": f"what is {n}", "completion": c} for n, c in enumerate(["red", "green blue"])]


@pytest.fixture(scope="module")
def tuned(built, tmp_path_factory):
    output = tmp_path_factory.mktemp("tuned") / "run"
    return onnxtrain.finetune(built(), ROWS, output, steps=60, lr=1e-2, report_to="none")


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    export(folder := tmp_path_factory.mktemp("bert"))
    rows, output = [{"text": t, "label": label} for t, label in TEXTS], folder.with_name("classes")
    return onnxtrain.finetune(folder, rows, output, valid=rows, steps=40, eval_every=40, lr=3e-3)


def test_a_seed_decides_the_sample(built):
    def samples(**options):
        result = jobs.generate(built(), ["red"] * 2, max_tokens=8, **options)
        return [each["model"] for each in result["answers"]]

    first = samples(temperature=1, seed=1)
    assert first == samples(temperature=1, seed=1) == samples(top_p=1, seed=1)
    assert len({*first, *samples(temperature=1, seed=2)}) == 4
    assert samples() == samples(temperature=9, top_p=1e-9) == samples(temperature=1e-300)


def test_samples_follow_the_tempered_nucleus():
    logits, random = np.log([0.05, 0.5, 0.15, 0.3]) * 2, np.random.default_rng(0)
    picks = [Sampling(2, 0.9).pick(logits, random) for _ in range(4000)]
    expected = np.array([0, 0.5, 0.15, 0.3]) / 0.95
    assert np.bincount(picks) / 4000 == pytest.approx(expected, abs=0.02) and 0 not in picks


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_p": 0}, {"top_p": float("nan")}])
def test_impossible_sampling_is_refused(options, built):
    with pytest.raises(OnnxTrainError, match="must be"):
        jobs.generate(built(), "red", **options)


def test_chat_answers_a_pipe_with_its_history(tuned, cli, monkeypatch):
    def piped(*options):
        text = b"\xef\xbb\xbfwhat is 1\r\n\nwhat is 0"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        return cli("chat", tuned.path, "--max-tokens", 9, *options).out

    messages = json.loads(piped("--json"))["messages"]
    assert [each["content"] for each in messages[:3]] == ["what is 1", "green blue", "what is 0"]
    assert piped() == f"green blue\n{messages[3]['content']}\n"
    assert json.loads(piped("--json", "--system", "red"))["messages"][0]["role"] == "system"


def test_chat_forgets_the_oldest_turns_and_keeps_the_system_prompt(built, monkeypatch, capsys):
    prompts, tokens, pieces = [], Generator.tokens, []

    def watched(self, prompt, most):
        prompts.append((len(prompt), self.tokenizer.decode(prompt)))
        return tokens(self, prompt, most)

    monkeypatch.setattr(Generator, "tokens", watched)
    asked = [f"what is {n}" for n in range(8)]
    options = {"system": "equals", "max_tokens": 6, "on_answer": pieces.extend}
    messages = jobs.chat(built(), asked, **options)["messages"]
    assert "".join(pieces) == "".join(each["content"] + "\n" for each in messages[2::2])
    assert len(pieces) > 16 and max(length for length, _ in prompts) <= 128 - 6
    assert asked[0] in prompts[1][1] and messages[2]["content"] in prompts[1][1]
    last = prompts[-1][1]
    assert "equals" in last and asked[-2] in last and asked[0] not in last
    assert "turns are forgotten" in capsys.readouterr().err
    with pytest.raises(OnnxTrainError, match=r"message cannot be used: it has \d+ tokens"):
        jobs.chat(built(), ["red " * 200])


@pytest.mark.parametrize(
    "family",
    ["llama", "gemma2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("lfm2", "qwen3.5"))],
)
def test_a_reused_cache_changes_no_token(family, built):
    decoder = Decoder(ModelFolder.at(built(family, "int4", EXACT)))
    generator, first = Generator(decoder), [5, 6, 7, 8, 9, 10, 11]
    longer = [*first, *generator.tokens(first, 4), 12, 13, 14]
    for prompt in (longer, first):
        assert list(generator.tokens(prompt, 6)) == list(Generator(decoder).tokens(prompt, 6))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_perplexity_and_accuracy_are_those_of_transformers(family, built, original, monkeypatch):
    monkeypatch.setattr(loss_stage, "LOGIT_BYTES", 4 * 320 * 3)
    folder = built(family)
    oracle, tokenizer = (
        reference.transformers_model(original(family), folder),
        Tokenizer(folder, TODAY),
    )
    # Half of each answer is the model's own, so some of its tokens are right.
    prompts = ["red", "what is blue", "plus"]
    answers = jobs.generate(folder, prompts, max_tokens=4)["answers"]
    given = [{"prompt": a["prompt"], "completion": a["model"] + " red red red"} for a in answers]
    rows, right = [row_of(tokenizer, **row) for row in given], []
    for row in rows:
        guesses = oracle(torch.tensor(row.ids[None])).logits[0, :-1].argmax(-1).numpy()
        right += list((guesses == row.ids[1:])[row.supervised[1:]])
    loss = reference.mean_loss(oracle, rows).item()
    expected = {
        "rows": 3,
        "loss": loss,
        "perplexity": np.exp(loss),
        "token_accuracy": np.mean(right),
    }
    assert 0 < np.mean(right) < 1
    assert jobs.evaluate(folder, given) == pytest.approx(expected, rel=1e-4)


def test_exact_match_counts_whole_answers(tuned):
    near = [ROWS[1] | {"completion": each} for each in ("green", "green blue red", "red")]
    scores = tuned.evaluate([*ROWS, *near], exact_match=True)
    assert (scores["base_exact_match"], scores["tuned_exact_match"]) == (0, 2 / 5)
    with pytest.raises(OnnxTrainError, match="no answers to match"):
        tuned.evaluate([{"text": "red green"}], exact_match=True)


@pytest.mark.filterwarnings("ignore")
def test_scores_by_class(classifier, cli):
    rows = [{"text": text, "label": label} for text, label in TEXTS[:6]]
    rows[0]["label"] = "red"  # The model says blue.
    scores = classifier.evaluate(rows)
    assert scores["classes"] == {
        "blue": {"precision": 1 / 2, "recall": 1, "f1": 2 / 3, "support": 1},
        "green": {"precision": 1, "recall": 1, "f1": 1, "support": 2},
        "red": {"precision": 1, "recall": 2 / 3, "f1": 4 / 5, "support": 3},
    }
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 1 + 4 / 5) / 3)
    assert "1.000       8  green" in cli("evaluate", classifier.path).out


@pytest.mark.filterwarnings("ignore")
def test_predict_keeps_every_column_and_text_stays_text(classifier, cli, tmp_path):
    odd = ['=HYPERLINK("x")', "-5", "@red", 'caf\u00e9, "red"\nblue', "+red", "\tred"]
    rows = [{"Text": text, "=id": [n], "label": "mine"} for n, text in enumerate(odd)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = classifier.predict(rows)
    for name in ("out.jsonl", "out.csv"):
        cli("predict", classifier.path, "--data", data, "--output", tmp_path / name)
    lines = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert list(map(json.loads, lines)) == [
        {"Text": text, "=id": [n], "input_label": "mine"} | expected[n]
        for n, text in enumerate(odd)
    ]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *cells = csv.reader(file)
    assert header == ["Text", "'=id", "input_label", "label", "score"]
    assert [each[0] for each in cells] == ["'" * (n not in (1, 3)) + t for n, t in enumerate(odd)]


def test_predict_checks_all_rows_first_and_spares_the_users_files(tuned, cli, tmp_path):
    (data := tmp_path / "rows.csv").write_text("id,Asked\n7,what is 1\n8," + "red " * 200)
    command = "predict", tuned.path, "--data", data, "--prompt-column", "asked", "--output"
    assert "rows.csv, line 3: it has" in cli(*command, out := tmp_path / "a.jsonl", fails=True).err
    assert not out.exists()
    assert "1 bad rows are left out" in cli(*command, out, "--skip-bad-rows").err
    assert json.loads(out.read_text()) == {
        "id": "7",
        "asked": "what is 1",
        "completion": "green blue",
    }
    assert "holds your rows" in cli(*command, data, fails=True).err
    assert "none of .jsonl" in cli(*command, tmp_path / "a.xlsx", fails=True).err
