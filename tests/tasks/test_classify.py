"""Fine-tuning a tiny BERT export as a classifier."""

import json
import shutil

import graphs
import numpy as np
import pytest
import torch
import transformers
from language import read_log, stored_bytes
from onnxruntime.quantization import quantize_dynamic
from tiny_models import VOCABULARY, make_tokenizer

import onnxtrain
from onnxtrain import machine
from onnxtrain.models import encoder as encoding

COLOURS = ["blue", "green", "red"]
TEXTS = [(" ".join([*["what is"] * (i % 5), COLOURS[i % 3]]), COLOURS[i % 3]) for i in range(24)]
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter's.


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(**dict(zip(INPUTS, inputs, strict=False)))[0]


def export(folder, kind=transformers.BertModel, inputs=3, fixed=None, opset=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 40}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, attn_implementation="eager", **sizes, **options
    )
    model = kind(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    make_tokenizer(None).save_pretrained(folder)
    config.save_pretrained(folder)
    ones = torch.ones(fixed or (2, 5), dtype=torch.int64)
    torch.onnx.export(
        FirstOutput(model).eval(),
        (ones, ones.clone(), 0 * ones)[:inputs],
        folder / "model.onnx",
        input_names=INPUTS[:inputs],
        output_names=["last_hidden_state" if kind is transformers.BertModel else "logits"],
        dynamic_axes=None
        if fixed
        else {name: {0: "batch", 1: "length"} for name in INPUTS[:inputs]},
        dynamo=False,
        opset_version=opset,
    )
    return model


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, export(folder)


@pytest.fixture
def classify(cli, tmp_path):
    data = tmp_path / "colours.csv"
    data.write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in TEXTS))

    def run(model, *options, output="run", fails=False):
        arguments = [model, "--data", data, "--valid", data, "--output", tmp_path / output]
        return cli("finetune", *arguments, *options, fails=fails)

    return run


def stock_accuracy(folder):
    """As a user would deploy it: its own tokenizer and labels, and one text at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    labels = json.loads((folder / "config.json").read_text())["id2label"]
    session, right = graphs.session(folder / "model.onnx"), []
    assert [output.name for output in session.get_outputs()] == ["logits"]
    for text, label in TEXTS:
        ids = np.array([tokenizer(text)["input_ids"]])
        feeds = dict(zip(INPUTS, [ids, np.ones_like(ids), np.zeros_like(ids)], strict=True))
        logits = graphs.run(session, {each.name: feeds[each.name] for each in session.get_inputs()})
        right.append(labels[str(logits["logits"].argmax())] == label)
    return np.mean(right)


@pytest.mark.parametrize("slice_cost", [0, 10**6])
def test_the_first_update_matches_pytorch(slice_cost, bert, classify, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_MICRO_BATCH_COST", slice_cost)
    folder, model = bert
    classify(folder, "--steps", 1, "--lr", 0, "--label-smoothing", 0.1)
    head = torch.frombuffer(
        bytearray(stored_bytes(tmp_path / "run/model")["classifier.weight"]), dtype=torch.float32
    )
    weight, bias = head.reshape(3, 16).requires_grad_(), torch.zeros(3, requires_grad=True)
    batch = make_tokenizer(None)([text for text, _ in TEXTS], padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    logits = (model(**batch)[0] * mask).sum(1) / mask.sum(1) @ weight.T + bias
    labels = torch.tensor([COLOURS.index(label) for _, label in TEXTS])
    loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    gradients = torch.autograd.grad(loss, [weight, bias, *model.parameters()], allow_unused=True)
    norm = torch.cat([each.ravel() for each in gradients if each is not None]).norm()
    before, update, _ = read_log(tmp_path / "run")
    assert (update["loss"], update["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )
    assert before["valid_accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["float", "int8", "no mask", "another head"])
def test_the_exported_model_classifies(form, bert, classify, cli, tmp_path):
    folder = shutil.copytree(bert[0], tmp_path / "model")
    if form == "int8":
        quantize_dynamic(bert[0] / "model.onnx", folder / "model.onnx")
    elif form == "no mask":
        export(folder, inputs=1)
    elif form == "another head":
        export(folder, transformers.BertForSequenceClassification, num_labels=5)
    summary = json.loads(classify(folder, "--steps", 40, "--lr", 3e-3, "--json").out)
    assert summary["valid_accuracy_before"] < 0.7
    assert summary["valid_accuracy"] == stock_accuracy(tmp_path / "run/model") == 1
    assert json.loads(cli("evaluate", tmp_path / "run", "--json").out)["accuracy"] == 1
    before, after = stored_bytes(folder), stored_bytes(tmp_path / "run/model")
    assert any("lora_A" in name for name in after) == (form == "int8")
    assert all(after.get(name, data) == data for name, data in before.items()) == (form == "int8")


def test_a_head_with_the_same_labels_is_kept(classify, tmp_path):
    names = dict(enumerate(["red", "blue", "green"]))
    export(tmp_path / "model", transformers.BertForSequenceClassification, id2label=names)
    assert "head" not in classify(tmp_path / "model", "--steps", 60, "--lr", 3e-3).err
    assert json.loads((tmp_path / "run/model/config.json").read_text())["label2id"]["red"] == 0
    assert stock_accuracy(tmp_path / "run/model") == 1


def test_an_export_of_fixed_shape_gives_the_same_losses(bert, classify, tmp_path):
    export(tmp_path / "model", fixed=(5, 16))
    classify(tmp_path / "model", "--steps", 1)
    classify(bert[0], "--steps", 1, output="dynamic")
    fixed, dynamic = (read_log(tmp_path / name)[:2] for name in ("run", "dynamic"))
    assert [each.get("loss") or each["valid_loss"] for each in fixed] == pytest.approx(
        [each.get("loss") or each["valid_loss"] for each in dynamic], rel=1e-5
    )


def test_resuming_is_exact(bert, classify, tmp_path):
    options = ("--schedule", "constant", "--batch-size", 5)
    classify(bert[0], "--steps", 7, *options, output="whole")
    classify(bert[0], "--steps", 3, *options)
    classify(bert[0], "--steps", 7, "--resume", *options)
    assert read_log(tmp_path / "run") == read_log(tmp_path / "whole")


def test_notices_and_refusals(bert, classify, cli, tmp_path):
    plan = classify(bert[0], "--dry-run", "--max-length", 4)
    assert "blue [[blue]]" in plan.out and "classifier.weight" in plan.out
    assert "rows truncated to 4 tokens" in plan.err
    assert "at most 40 tokens" in classify(bert[0], "--max-length", 41, fails=True).err
    classify(bert[0], "--steps", 1)
    for command in (("generate", "--prompt", "red"), ("export", "--format", "peft")):
        assert (
            "trained a classifier"
            in cli(command[0], tmp_path / "run", *command[1:], fails=True).err
        )


def test_the_export_describes_its_own_head_and_rows_are_cut_on_the_models_side(
    bert, classify, tmp_path
):
    base = shutil.copytree(bert[0], tmp_path / "base")
    changes = {"config": {"problem_type": "multi_label_classification", "num_labels": 9}}
    for name, change in (changes | {"tokenizer_config": {"truncation_side": "left"}}).items():
        path = base / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (data := tmp_path / "two.csv").write_text("text,label\nwhat is red,a\nwhat is blue,b\n")
    options = "--max-length", 2, "--data", data, "--valid", "none"
    first = json.loads(classify(base, *options, "--dry-run", "--json").out)["first_row"]
    assert first["ids"] == make_tokenizer()("what is red")["input_ids"][-2:]
    classify(base, *options, "--steps", 1)
    config = transformers.BertConfig.from_pretrained(tmp_path / "run/model")
    assert (config.problem_type, config.num_labels) == ("single_label_classification", 2)


@pytest.mark.slow
def test_the_memory_plan_counts_the_logits_of_many_short_rows(bert, tmp_path, monkeypatch):
    for name in ("resident_bytes", "peak_bytes"):
        monkeypatch.setattr(machine, name, lambda: 0)

    def expected(classes):
        data = tmp_path / f"{classes}.csv"
        rows = [f"red,class {number % classes}\n" for number in range(10_000)]
        data.write_text("".join(["text,label\n", "what is " * 15, *rows]))
        options = {"batch_size": 400, "valid": "none", "dry_run": True, "max_memory": "100GB"}
        return onnxtrain.finetune(bert[0], data, tmp_path / "run", **options)["memory"]["expected"]

    logits = 400 * 5000 * 4
    assert expected(5000) - expected(2) > 2 * logits
