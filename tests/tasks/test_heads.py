"""Pairs, lists of labels, rerankers, numbers and tags, against Transformers' heads."""

import functools
import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from encoders import (
    COLOURS,
    THINGS,
    bert_tokenizer,
    export_bert,
    opened,
    require_like_pytorch,
    stock_outputs,
    write_rows,
)
from language import read_log, stored_bytes
from onnxruntime.quantization import quantize_dynamic
from sklearn.metrics import f1_score

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.tasks.encoder_task import EncoderTask
from onnxtrain.tasks.scores import spearman

SEQUENCE, TOKEN = (
    transformers.BertForSequenceClassification,
    transformers.BertForTokenClassification,
)
TAGS = ["B-colour", "B-thing", "I-thing", "O"]
FIRSTS = [" ".join([*["what is"] * (i % 4), COLOURS[i % 3]]) for i in range(18)]
SECONDS = [f"the {THINGS[i // 3 % 3]}" for i in range(18)]
PAIRS = [{"query": a, "passage": b} for a, b in zip(FIRSTS, SECONDS, strict=True)]
SETS = [[c for bit, c in enumerate(COLOURS) if i >> bit & 1] for i in range(16)]
WORDS = [[*["what"] * (i % 3), f"{COLOURS[i % 2]}ish", *THINGS[: i % 4]] for i in range(12)]
ROWS = {
    "pairs": [row | {"label": COLOURS[i // 3 % 3]} for i, row in enumerate(PAIRS)],
    "lists": [{"text": " ".join(["a", *each]), "labels": each} for each in SETS],
    "reranker": [row | {"label": int(i // 3 % 3 == 1)} for i, row in enumerate(PAIRS)],
    "regress": [row | {"score": 100.5 + 50 * (i // 3 % 3)} for i, row in enumerate(PAIRS)],
    "tag": [
        {"tokens": words, "tags": [*"O" * (i % 3), *TAGS[:3], TAGS[2]][: len(words)]}
        for i, words in enumerate(WORDS)
    ],
}
HEADS = {
    "pairs": (SEQUENCE, COLOURS),
    "lists": (SEQUENCE, COLOURS),
    "reranker": (SEQUENCE, ["LABEL_0"]),
    "regress": (SEQUENCE, ["LABEL_0"]),
    "tag": (TOKEN, TAGS),
    None: (transformers.BertModel, []),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """With the head for a kind of rows, or with none."""

    @functools.cache
    def made(kind, names, **options):
        folder = tmp_path_factory.mktemp("bert")
        labels = {"id2label": dict(enumerate(names))} if names else {}
        return folder, export_bert(folder, kind, **labels, **options)

    return lambda head, **options: made(HEADS[head][0], tuple(HEADS[head][1]), **options)


def texts_of(kind):
    if kind == "tag":
        return [WORDS], {"is_split_into_words": True}
    return [[row["text"] for row in ROWS[kind]]] if kind == "lists" else [FIRSTS, SECONDS], {}


def truth_of(kind):
    rows = ROWS[kind]
    if kind == "tag":
        batch = bert_tokenizer()(WORDS, is_split_into_words=True, padding=True)
        labels = np.full(np.shape(batch["input_ids"]), -100)
        for index, row in enumerate(rows):
            for word, tag in enumerate(row["tags"]):
                labels[index, batch.word_to_tokens(index, word).start] = TAGS.index(tag)
        return labels
    if kind == "pairs":
        return np.array([COLOURS.index(row["label"]) for row in rows])
    if kind == "lists":
        return np.array([np.isin(COLOURS, row["labels"]) for row in rows], np.float32)
    return np.array([[row.get("label", row.get("score"))] for row in rows], np.float32)


@pytest.mark.parametrize(
    ("kind", "most_tokens", "fixed"),
    [*((kind, most, None) for kind in ROWS for most in (2048, 16)), ("tag", 2048, (5, 16))],
)
def test_the_loss_and_its_gradient_match_transformers(kind, most_tokens, fixed, bert, tmp_path):
    folder, model = bert(kind, **{"fixed": fixed} if fixed else {})
    strategy, rows = opened(folder, write_rows(tmp_path / "rows.jsonl", ROWS[kind]), most_tokens)
    assert bool(strategy.learner.padded_because) == bool(fixed)
    texts, options = texts_of(kind)
    batch = bert_tokenizer()(*texts, **options, padding=True, return_tensors="pt")
    model.config.problem_type = "multi_label_classification" if kind == "reranker" else None
    loss = model(**batch, labels=torch.tensor(truth_of(kind))).loss
    require_like_pytorch(strategy, rows, loss, model)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float", "int8"])
@pytest.mark.parametrize("kind", ROWS)
def test_a_run_ships_what_it_has_learned(kind, form, bert, tmp_path):
    source = bert("reranker" if kind == "reranker" else None, folds=True)[0]
    folder = shutil.copytree(source, tmp_path / "base")
    if form == "int8":
        quantize_dynamic(source / "onnx/model.onnx", folder / "onnx/model.onnx")
    rows, truth, (texts, options) = ROWS[kind], truth_of(kind), texts_of(kind)
    rate = 1e-2 if form == "int8" else 2e-3
    run = onnxtrain.finetune(
        folder, rows, tmp_path / "run", valid=rows, steps=120, lr=rate, eval_every=120
    )
    logits, scores = stock_outputs(run.model, *texts, **options)["logits"], run.evaluate()
    unanswered = [dict(list(row.items())[:-1]) for row in rows]
    answers = [next(iter(each.values())) for each in run.predict(unanswered)]
    expected = [list(row.values())[-1] for row in rows]
    config = transformers.BertConfig.from_pretrained(run.model)
    assert config.num_labels == logits.shape[-1]
    if kind == "regress":
        assert logits == pytest.approx(truth, abs=10) and answers == pytest.approx(expected, abs=10)
        assert scores["mean_error"] == pytest.approx(np.abs(logits - truth).mean(), abs=0.2)
        assert scores["spearman"] > 0.9
    else:
        is_binary = kind in ("lists", "reranker")
        assert ((logits > 0 if is_binary else logits.argmax(-1)) == truth)[truth != -100].all()
        assert answers == (list(map(str, expected)) if kind == "reranker" else expected)
        assert scores["accuracy"] == run.summary["valid_accuracy"] == scores.get("f1", 1) == 1
    assert scores["loss"] == pytest.approx(
        run.summary["valid_loss"], rel=0.3 if form == "int8" else 1e-2
    )
    assert "The deployed model" in (run.path / "report.html").read_text()

    shutil.rmtree(run.path / "rows")  # An export needs none.
    layout = run.export("source")
    assert (layout / "config.json").read_text() == (run.model / "config.json").read_text()
    assert stored_bytes(layout / "onnx") == stored_bytes(run.model)
    if form == "int8":
        with pytest.raises(OnnxTrainError, match="cannot be merged"):
            run.export("merged")


def test_a_runtime_that_scores_worse_than_training_is_told(bert, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(source := bert(None, folds=True)[0], tmp_path / "base")
    quantize_dynamic(source / "onnx/model.onnx", folder / "onnx/model.onnx")
    deployed, rows = EncoderTask.deployed, ROWS["pairs"]
    for sign in (1, -1):
        monkeypatch.setattr(EncoderTask, "deployed", lambda *a, s=sign: s * np.array(deployed(*a)))
        onnxtrain.finetune(folder, rows, tmp_path / str(sign), valid=rows, steps=10, lr=1e-2)
        assert ("x64quantprecision" in capsys.readouterr().err) == (sign < 0)


def test_merging_lora_into_float_weights_is_exact(bert, tmp_path):
    options = {"train": "lora", "steps": 3, "lr": 1e-2}
    run = onnxtrain.finetune(bert(None, folds=True)[0], ROWS["pairs"], tmp_path / "run", **options)
    merged = run.export("merged")
    assert not any("lora" in name for name in stored_bytes(merged))
    logits = [stock_outputs(each, FIRSTS, SECONDS)["logits"] for each in (merged, run.model)]
    assert logits[0] == pytest.approx(logits[1], abs=1e-4)


@pytest.mark.slow
def test_a_tagger_resumes_exactly_and_reads_past_its_length(bert, tmp_path):
    train = functools.partial(onnxtrain.finetune, bert("tag")[0], ROWS["tag"], max_length=9)
    options = {"schedule": "constant", "batch_size": 5, "lr": 1e-2}
    train(tmp_path / "whole", steps=6, **options)
    train(tmp_path / "run", steps=3, **options)
    run = train(tmp_path / "run", steps=6, resume=True, **options)
    assert read_log(run.path) == read_log(tmp_path / "whole")
    words = ["what", "redish", "sky", "grass"]
    once, twice, plain = run.predict([{"tokens": words}, {"tokens": words * 2}, {"text": "a, a"}])
    assert twice["tags"] == once["tags"] * 2 and len(plain["tags"]) == 3
    (tmp_path / "prose.txt").write_text("what redish sky grass\n")
    onnxtrain.jobs.predict(run.path, tmp_path / "prose.txt", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["tags"] == once["tags"]


def test_scores_match_scikit_learn_and_scipy(bert, tmp_path):
    folder = shutil.copytree(bert("lists")[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["problem_type"] = "multi_label_classification"
    (folder / "config.json").write_text(json.dumps(config))
    scores = onnxtrain.jobs.evaluate(folder, ROWS["lists"])
    predicted = stock_outputs(folder, *texts_of("lists")[0])["logits"] > 0
    for name, average in {"f1": "micro", "macro_f1": "macro"}.items():
        assert scores[name] == pytest.approx(
            f1_score(truth_of("lists"), predicted, average=average)
        )
    first, second = np.random.default_rng(0).integers(0, 5, (2, 40))
    assert spearman(first, second) == pytest.approx(scipy.stats.spearmanr(first, second)[0])


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-a I-a B-a O I-b I-b I-a", [("a", 0, 2), ("a", 2, 3), ("b", 4, 6), ("a", 6, 7)]),
        ("S-a B-a E-a I-a U-b", [("a", 0, 1), ("a", 1, 3), ("a", 3, 4), ("b", 4, 5)]),
        ("PER PER O LOC", [("PER", 0, 2), ("LOC", 3, 4)]),
    ],
)
def test_entities_are_found_in_each_scheme(tags, entities, bert, tmp_path):
    strategy, _ = opened(bert("tag")[0], write_rows(tmp_path / "rows.jsonl", ROWS["tag"]))
    assert strategy.learner._entities(tags.split()) == entities


def test_rows_must_be_of_the_kind_that_was_trained(bert, tmp_path):
    single = [{"text": "red", "label": "red"}]
    with pytest.raises(OnnxTrainError, match="has single texts, and the model is trained on pairs"):
        onnxtrain.finetune(bert(None)[0], ROWS["pairs"], tmp_path / "run", valid=single)
    with pytest.raises(OnnxTrainError, match="regress has no use for --label-smoothing"):
        onnxtrain.finetune(bert(None)[0], ROWS["regress"], tmp_path / "run", label_smoothing=0.1)
