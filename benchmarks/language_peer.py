"""The parts of the language benchmark that need PyTorch. None of them uses onnxtrain's engine."""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import peft
import torch
import transformers

from tests import reference


def read_rows(path, tokenizer, limit=None):
    """Single-turn chat rows, supervised on the answer and its end marker."""
    rows = []
    for line in Path(path).read_text().splitlines()[:limit]:
        messages = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)[
            "input_ids"
        ]
        places = np.arange(len(ids))
        supervised = (places >= len(asked)) & (
            places <= ids.index(tokenizer.eos_token_id, len(asked))
        )
        rows.append(SimpleNamespace(ids=np.array(ids), supervised=supervised))
    return rows


def dequantize(arguments):
    """Write the Transformers model that holds the int4 model's own weights."""
    reference.transformers_model(arguments.original, arguments.onnx).save_pretrained(
        arguments.model
    )
    transformers.AutoTokenizer.from_pretrained(arguments.onnx).save_pretrained(arguments.model)


def train(arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    rows = read_rows(arguments.data / "train.jsonl", tokenizer, arguments.steps * 8)
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    base.config.use_cache = False
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-4, weight_decay=0)
    for start in range(0, len(rows), 8):
        batch, began = rows[start : start + 8], time.perf_counter()
        loss = reference.mean_loss(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds, tokens = time.perf_counter() - began, sum(len(row.ids) for row in batch)
        print(json.dumps({"loss": loss.item(), "seconds": seconds, "tokens": tokens}))
    valid = read_rows(arguments.data / "valid.jsonl", tokenizer)
    with torch.no_grad():
        losses = [reference.mean_loss(model, [row]).item() for row in valid]
    print(
        json.dumps({"valid_loss": np.average(losses, weights=[r.supervised.sum() for r in valid])})
    )


def score(arguments):
    """The validation loss of a genai folder on the stock runtime, with its settings as shipped."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.onnx)
    session = onnxruntime.InferenceSession(arguments.onnx / "model.onnx")
    decoder = json.loads((arguments.onnx / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    caches = {each.name: empty for each in session.get_inputs() if each.name.startswith("past")}
    losses = []
    for row in read_rows(arguments.data / "valid.jsonl", tokenizer):
        feeds = {"input_ids": row.ids[None], "attention_mask": np.ones_like(row.ids[None])}
        logits = torch.tensor(session.run(["logits"], feeds | caches)[0][0, :-1])
        each = torch.nn.functional.cross_entropy(
            logits, torch.tensor(row.ids[1:]), reduction="none"
        )
        losses += each[row.supervised[1:]].tolist()
    print(np.mean(losses))


if __name__ == "__main__":
    actions = {action.__name__: action for action in (dequantize, train, score)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    for option in ("--onnx", "--model", "--data"):
        parser.add_argument(option, type=Path)
    parser.add_argument("--original")
    parser.add_argument("--steps", type=int)
    parsed = parser.parse_args()
    actions[parsed.action](parsed)
