"""DPO with TRL and PEFT, at the settings that `onnxtrain finetune` has by default."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import datasets
import peft
import transformers
import trl

from benchmarks.inputs.texts import read_lines

_BATCH = 8


class Clock(transformers.TrainerCallback):
    def __init__(self, tokens):
        self._began, self._tokens = 0.0, iter(tokens)

    def on_step_begin(self, *_, **__):
        self._began = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            seconds = time.perf_counter() - self._began
            print(
                json.dumps({"loss": logs["loss"], "seconds": seconds, "tokens": next(self._tokens)})
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--checkpointing", action="store_true")
    given = parser.parse_args()
    rows = read_lines(given.data)[: given.steps * _BATCH]
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    lengths = [
        len(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"])
        for row in rows
        for side in ("chosen", "rejected")
    ]
    tokens = [sum(lengths[i : i + 2 * _BATCH]) for i in range(0, len(lengths), 2 * _BATCH)]
    options = {"max_steps": given.steps, "logging_steps": 1, "save_strategy": "no"}
    options |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": []}
    options |= {"learning_rate": 2e-4, "lr_scheduler_type": "constant", "beta": 0.1}
    options |= {"per_device_train_batch_size": _BATCH, "train_sampling_strategy": "sequential"}
    with tempfile.TemporaryDirectory() as folder:
        trl.DPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype="float32"),
            args=trl.DPOConfig(folder, gradient_checkpointing=given.checkpointing, **options),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[Clock(tokens)],
        ).train()


if __name__ == "__main__":
    main()
