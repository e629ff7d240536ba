"""Train a Transformers model with the stock `Trainer`, or with `ORTTrainer`."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import transformers

_ROWS, _LENGTH = 8, 256


def distilgpt2(path):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(json.loads(line)["text"] for line in path.read_text().splitlines()[:20])
    ids = tokenizer(text, verbose=False)["input_ids"]
    starts = range(0, len(ids) - _LENGTH, _LENGTH)
    rows = [dict.fromkeys(("input_ids", "labels"), ids[i : i + _LENGTH]) for i in starts]
    options = {"per_device_train_batch_size": _ROWS, "label_smoothing_factor": 0.1}
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, rows, transformers.default_data_collator, options


def distilbert(path):
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with path.open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in table})
    rows = [{**tokenizer(r["text"]), "labels": classes.index(r["category"])} for r in table]
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(name, num_labels=len(classes))
    collate = transformers.DataCollatorWithPadding(tokenizer)
    return model, rows, collate, {"per_device_train_batch_size": 32}


class Clock(transformers.TrainerCallback):
    """Prints a record for each update. The first includes the export."""

    def __init__(self):
        self._began, self._tokens = 0.0, 0

    def on_step_begin(self, *_, **__):
        self._began = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            seen, self._tokens = self._tokens, int(state.num_input_tokens_seen)
            seconds = time.perf_counter() - self._began
            print(
                json.dumps(
                    {"loss": logs["loss"], "seconds": seconds, "tokens": self._tokens - seen}
                )
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("distilgpt2", "distilbert"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--ours", action="store_true")
    parser.add_argument("--with-loss", action="store_true")
    parser.add_argument("--precision", choices=("fp16", "bf16"))
    parser.add_argument("--steps", type=int, required=True)
    given = parser.parse_args()
    transformers.set_seed(0)
    model, rows, collate, options = globals()[given.name](given.data)
    options |= {"max_steps": given.steps, "logging_steps": 1, "save_strategy": "no"}
    options |= {"use_cpu": True, "disable_tqdm": True, "dataloader_drop_last": True}
    options |= {"include_num_input_tokens_seen": "non_padding"}
    options |= {given.precision: True} if given.precision else {}
    trainer, arguments = transformers.Trainer, transformers.TrainingArguments
    if given.ours:
        from onnxtrain.transformers import ORTTrainer, ORTTrainingArguments

        trainer, arguments = ORTTrainer, ORTTrainingArguments
        options["use_module_with_loss"] = given.with_loss
    with tempfile.TemporaryDirectory() as folder:
        job = trainer(model, arguments(folder, **options), collate, rows, callbacks=[Clock()])
        job.train()
    if given.ours and job.engine != "onnxruntime":
        raise SystemExit("error: it fell back to PyTorch")


if __name__ == "__main__":
    main()
