"""Embedders, against Sentence Transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from encoders import (
    COLOURS,
    THINGS,
    export_bert,
    opened,
    require_like_pytorch,
    stock_outputs,
    write_rows,
)
from language import read_log
from onnxruntime.quantization import quantize_dynamic
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.tasks import embed
from onnxtrain.tasks.scores import Retrieval

ROWS = [
    {
        "anchor": " ".join([*["what is"] * (i % 4), COLOURS[i % 3], COLOURS[i // 3]]),
        "positive": f"the {THINGS[i % 3]} of a {THINGS[i // 3]}s",
        "negative": f"a {THINGS[i % 3]}" + " is" * i,
    }
    for i in range(9)
]
PROMPTS = {"query": "query: ", "document": "the passage: "}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    export_bert(folder := tmp_path_factory.mktemp("bert"))
    return folder


def embedder(bert, folder, mode="mean", prompts=None, **pooling):
    parts = [
        modules.Transformer(str(bert)),
        modules.Pooling(16, mode, **pooling),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=parts, prompts=prompts, device="cpu").eval()
    model.save(str(folder), create_model_card=False)
    shutil.copytree(bert / "onnx", folder / "onnx")
    return model


@pytest.mark.parametrize(
    ("mode", "most_tokens", "columns", "options"),
    [
        *(("mean", most, columns, {}) for most in (2048, 24) for columns in (2, 3)),
        *((mode, 2048, 2, {}) for mode in ("cls", "max", "lasttoken", "weightedmean")),
        ("mean", 2048, 3, {"prompts": PROMPTS}),
        ("mean", 24, 2, {"prompts": PROMPTS, "include_prompt": False}),
    ],
)
def test_the_loss_and_its_gradient_match(
    mode, most_tokens, columns, options, bert, tmp_path, monkeypatch
):
    monkeypatch.setattr(embed, "_ANCHORS_AT_ONCE", 4)
    model = embedder(bert, tmp_path / "model", mode, **options)
    rows = [dict(list(row.items())[:columns]) for row in ROWS]
    prompts = [options.get("prompts", {}).get(n) for n in ("query", "document", "document")]
    features = [
        model.preprocess([row[name] for row in rows], prompt=prompt)
        for name, prompt in zip(rows[0], prompts, strict=False)
    ]
    loss = losses.MultipleNegativesRankingLoss(model)(features, torch.zeros(len(rows)))
    strategy, ours = opened(
        tmp_path / "model", write_rows(tmp_path / "rows.jsonl", rows), most_tokens
    )
    require_like_pytorch(strategy, ours, loss, model[0].auto_model)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float", "int8"])
def test_a_run_ships_an_embedder_with_the_sources_outputs(form, tmp_path):
    export_bert(source := tmp_path / "bert", folds=True)
    embedder(source, folder := tmp_path / "model", "cls")
    if form == "int8":
        quantize_dynamic(source / "onnx/model.onnx", folder / "onnx/model.onnx")
    options = {"valid": ROWS, "steps": 150, "lr": 5e-3, "eval_every": 150}
    run = onnxtrain.finetune(folder, ROWS, tmp_path / "run", **options)
    scores = run.evaluate()
    assert scores["base_mrr"] < 0.6 and scores["tuned_recall_at_1"] == run.summary["valid_mrr"] == 1
    anchors = [row["anchor"] for row in ROWS]
    layout = run.export("source")
    for shipped in (run.model, layout):
        outputs = stock_outputs(shipped, anchors)
        assert list(outputs) == ["last_hidden_state", "pooler_output"]
        assert json.loads((shipped / "1_Pooling/config.json").read_text())["pooling_mode"] == "cls"
    first = torch.nn.functional.normalize(torch.tensor(outputs["last_hidden_state"][:, 0])).numpy()
    found = [each["embedding"] for each in run.predict([{"text": each} for each in anchors])]
    assert np.array(found) == pytest.approx(first, abs=0.03 if form == "int8" else 1e-5)


def test_predict_gives_each_column_its_prompt(bert, tmp_path):
    model = embedder(bert, tmp_path / "model", prompts=PROMPTS, include_prompt=False)
    run = onnxtrain.finetune(tmp_path / "model", ROWS, tmp_path / "run", steps=1, lr=0)
    found = run.predict([{column: "red sky"} for column in ("query", "passage", "text")])
    encoders = model.encode_query, model.encode_document, model.encode
    for answer, encode in zip(found, encoders, strict=True):
        assert answer["embedding"] == pytest.approx(encode("red sky"), abs=1e-5)


@pytest.mark.slow
def test_two_passes_draw_the_same_dropout_and_resume_exactly(bert, tmp_path):
    options = {"train": "lora", "lora_dropout": 0.5}
    strategy, rows = opened(bert, write_rows(tmp_path / "rows.jsonl", ROWS), 24, **options)
    random, direction = np.random.default_rng(0), {}
    for name, weight in strategy.parameters.items():
        weight[...], direction[name] = random.normal(0, 0.1, (2, *weight.shape))
    strategy.accumulate(rows, 0)
    slope, sides = sum((strategy.gradients[name] * d).sum() for name, d in direction.items()), []
    for step in (0.01, -0.02):
        for name, weight in strategy.parameters.items():
            weight += step * direction[name]
        sides.append(strategy.accumulate(rows, 0)["loss"])
    assert (sides[0] - sides[1]) / 0.02 == pytest.approx(slope, rel=1e-2)
    for output, steps in (("whole", 4), ("run", 2), ("run", 4)):
        more = {"batch_size": 4, "schedule": "constant", "resume": True}
        onnxtrain.finetune(bert, ROWS, tmp_path / output, steps=steps, **options, **more)
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


def test_a_search_counts_equal_texts_once_and_ties_against_it():
    vectors = {"a": [1, 0], "b": [0, 1], "x": [0.9, 0.1], "y": [0.5, 0.5], "z": [0.5, 0.5]}
    (retrieval := Retrieval()).add(list("aabyxzbx"), np.array([vectors[k] for k in "aabyxzbx"]), 3)
    assert retrieval.ranks().tolist() == [1, 1, 2]


def test_a_batch_needs_something_to_tell_apart(bert, tmp_path):
    rows = [row | {"negative": None} for row in ROWS]
    with pytest.raises(OnnxTrainError, match="Raise --batch-size"):
        onnxtrain.finetune(bert, rows, tmp_path / "run", batch_size=1)


def test_what_follows_the_pooling_is_not_left_out_in_silence(bert, tmp_path, capsys):
    onnxtrain.finetune(bert, ROWS, tmp_path / "run", dry_run=True)
    assert "takes the mean of its tokens" in capsys.readouterr().err
    embedder(bert, folder := tmp_path / "model")
    stated = [*json.loads((folder / "modules.json").read_text()), {"path": "3", "type": "a.Dense"}]
    (folder / "modules.json").write_text(json.dumps(stated))
    with pytest.raises(OnnxTrainError, match="Dense after its pooling"):
        onnxtrain.finetune(folder, ROWS, tmp_path / "run")
