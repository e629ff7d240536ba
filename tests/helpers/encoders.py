"""Tiny BERT exports, and tasks opened as a run opens them."""

import json
import warnings

import graphs
import pytest
import tokenizers
import torch
import torch_exports
import transformers
from rows import TODAY

from onnxtrain.jobs.resolving import training_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.training.step import Strategy

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
COLOURS, THINGS = ["blue", "green", "red"], ["sky", "grass", "rose"]
_WORDS = ["what", "is", "the", "of", "a", "query", "passage", ":", ",", "##s", "##ish"]


def bert_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *THINGS, *_WORDS]
    backend = tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(words)})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        **{f"{name.lower()}_token": f"[{name}]" for name in ("PAD", "UNK", "CLS", "SEP")},
        model_input_names=INPUTS,
    )


def export_bert(folder, kind=transformers.BertModel, fixed=None, folds=False, **options):
    """Unless it `folds` constants, the file has PyTorch's own names and layouts."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 40}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
    sizes |= {"initializer_range": 0.3}  # Or every text would get much the same vector.
    config = transformers.BertConfig(attn_implementation="eager", **sizes, **options)
    model = torch_exports.perturbed(kind(config))
    model.save_pretrained(folder)
    (folder / "onnx").mkdir()
    bert_tokenizer().save_pretrained(folder)
    outputs = (
        ["last_hidden_state", "pooler_output"] if kind is transformers.BertModel else ["logits"]
    )
    ones = torch.ones(fixed or (2, 5), dtype=torch.int64)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch_exports.Positional(
                model, lambda m, *given: m(**dict(zip(INPUTS, given, strict=True))).to_tuple()
            ),
            (ones, ones.clone(), 0 * ones),
            folder / "onnx/model.onnx",
            input_names=INPUTS,
            output_names=outputs,
            dynamic_axes=None if fixed else {name: {0: "batch", 1: "length"} for name in INPUTS},
            dynamo=False,
            do_constant_folding=folds,
        )
    return model


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def opened(model, data, most_tokens=None, **options):
    """The task in one process, and all its rows."""
    settings = Settings.given(model=model, data=data, valid="none", **options)
    task = training_task(settings, None, ModelFolder.at(model), TODAY, Observer())[1]
    rows, strategy = task.rows()[0], Strategy()
    strategy.adopt(task)
    task.micro_batch_tokens = most_tokens or task.micro_batch_tokens
    return strategy, [rows[index] for index in range(len(rows))]


def require_like_pytorch(strategy, rows, loss, model):
    """The loss, and the gradient of each weight that has one."""
    model.zero_grad()
    loss.backward()
    assert strategy.accumulate(rows, 0)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert strategy.gradients.keys() == expected.keys()
    for name, gradient in strategy.gradients.items():
        if "key.bias" not in name:  # Its gradient is zero, but for rounding.
            assert graphs.relative_error(gradient, expected[name].numpy()) < 1e-4, name


def stock_outputs(folder, *texts, **options):
    """As an app gets them: from the folder's own tokenizer, on the stock runtime."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(*texts, padding=True, return_tensors="np", **options)
    return graphs.run(graphs.session(next(folder.rglob("*.onnx"))), dict(batch))
