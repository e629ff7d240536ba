"""The validation loss on the stock runtime, with the settings as shipped: MODEL FILE."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from benchmarks.workers.token_rows import read_rows, supervised


def score(folder, file):
    rows = read_rows(file, transformers.AutoTokenizer.from_pretrained(folder))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    caches = {each.name: empty for each in session.get_inputs() if each.name.startswith("past")}
    total = 0.0
    for ids, labels in rows:
        feeds = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        logits = torch.from_numpy(session.run(["logits"], feeds | caches)[0][0, :-1])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        total += loss.item()
    return total / supervised(rows)


if __name__ == "__main__":
    print(json.dumps({"valid_loss": score(*map(Path, sys.argv[1:]))}))
