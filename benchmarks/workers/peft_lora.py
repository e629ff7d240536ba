"""LoRA with PEFT, at the settings that `onnxtrain finetune` has by default."""

import argparse
import functools
import json
import os
import re
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import LabelSmoother

from benchmarks.workers.token_rows import IGNORED, read_rows, supervised

_MICRO_BATCH = 4


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--data", type=Path, required=True)
    add("--valid", type=Path)
    add("--steps", type=int, required=True)
    add("--batch-size", type=int, required=True)
    add("--max-length", type=int)
    add("--label-smoothing", type=float, default=0.0)
    add("--tuned", action="store_true", help="sort by length, and skip unsupervised logits")
    add("--bf16", action="store_true", help="where the processor has instructions for it")
    add("--nf4", action="store_true")
    add("--checkpointing", action="store_true")
    add("--compile", metavar="CACHE", help="compile the blocks, and the tuned head and loss")
    options = parser.parse_args()
    options.bf16 = options.bf16 and has_bfloat16()
    return options


def has_bfloat16():
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(
        info.read_text().split()
    )


def load(options):
    extra = {}
    if options.nf4:
        extra["device_map"] = "cpu"
        extra["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, **extra)
    model.config.use_cache = False
    if options.checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    # A pattern, since PEFT may take "all-linear" or a list to include the stacks of experts.
    layers = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and "." in n]
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="|".join(map(re.escape, layers)))
    return peft.get_peft_model(model, config).train().get_base_model()


def padded(rows):
    ids, labels = ([torch.tensor(each) for each in column] for column in zip(*rows, strict=True))
    mask = pad_sequence([torch.ones_like(each) for each in ids], batch_first=True)
    return pad_sequence(ids, True), mask, pad_sequence(labels, True, IGNORED)


def plain_loss(model, rows, smoothing=0.0):
    """As Transformers' Trainer computes it."""
    ids, mask, labels = padded(rows)
    if smoothing:
        outputs = model(input_ids=ids, attention_mask=mask)
        return LabelSmoother(smoothing)(outputs, labels, shift_labels=True)
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def plain_gradients(model, smoothing, rows):
    loss = plain_loss(model, rows, smoothing)
    loss.backward()
    return loss.item()


def head_loss(head, smoothing, hidden, labels):
    return torch.nn.functional.cross_entropy(
        head(hidden), labels, reduction="sum", label_smoothing=smoothing
    )


def tuned_gradients(model, loss_of, rows):
    rows, count, total = sorted(rows, key=lambda row: len(row[0])), supervised(rows), 0.0
    for start in range(0, len(rows), _MICRO_BATCH):
        # Causal attention never sees padding on the right, and is faster with no mask.
        ids, _, labels = padded(rows[start : start + _MICRO_BATCH])
        hidden = model.model(input_ids=ids).last_hidden_state
        wanted = labels[:, 1:] != IGNORED
        loss = loss_of(hidden[:, :-1][wanted], labels[:, 1:][wanted]) / count
        loss.backward()
        total += loss.item()
    return total


def gradient_function(model, options):
    """A function that adds a batch's gradients to the model's, and returns its loss."""
    loss_of = functools.partial(head_loss, model.lm_head, options.label_smoothing)
    if options.compile:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = options.compile
        dynamic = options.max_length is None
        loss_of = torch.compile(loss_of, dynamic=dynamic)
        # The blocks are alike, so they share one compilation.
        for block in model.model.layers:
            block.compile(dynamic=dynamic)
    if options.tuned:
        return functools.partial(tuned_gradients, model, loss_of)
    return functools.partial(plain_gradients, model, options.label_smoothing)


def update(add_gradients, optimizer, rows):
    """A pass that compiles anything is timed apart, and made again."""
    started = time.perf_counter()
    while True:
        graphs, began = counters["stats"]["unique_graphs"], time.perf_counter()
        optimizer.zero_grad()
        loss = add_gradients(rows)
        if counters["stats"]["unique_graphs"] == graphs:
            break
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    return {
        "loss": loss,
        "seconds": time.perf_counter() - began,
        "compile_seconds": round(began - started, 1),
        "tokens": sum(len(ids) for ids, _ in rows),
    }


def main():
    options = parse_options()
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(options.model), options.batch_size
    rows = read_rows(options.data, tokenizer, options.max_length, options.steps * size)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    model = load(options)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-4, weight_decay=0, fused=True)
    print(f"{sum(map(torch.numel, trainable)):,} weights are trained.", file=sys.stderr)
    add_gradients = gradient_function(model, options)
    for step in range(options.steps):
        # The adapters stay in float32, and autocast rounds them for each matmul.
        with torch.autocast("cpu", enabled=options.bf16, cache_enabled=False):
            record = update(add_gradients, optimizer, batches[step % len(batches)])
        print(json.dumps(record | ({"precision": "bfloat16"} if options.bf16 else {})))
    if options.valid:
        valid = read_rows(options.valid, tokenizer)
        with torch.no_grad():
            total = sum(plain_loss(model, [row]).item() * supervised([row]) for row in valid)
        print(json.dumps({"valid_loss": total / supervised(valid)}))


if __name__ == "__main__":
    main()
