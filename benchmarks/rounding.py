"""How near a LoRA gradient in int8 is to the one in fp32.

Usage: python -m benchmarks.rounding MODEL_FOLDER CHATS.jsonl
"""

import datetime
import sys
from pathlib import Path

import numpy as np

from onnxtrain import AdamW, LoRA
from onnxtrain.arrays import clear
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks.language import task
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings

BATCH, STEPS = 8, 20


def gradient(model, rows):
    clear(model.gradients.values())
    model.accumulate(rows)
    return np.concatenate([each.ravel() for each in model.gradients.values()], dtype=np.float64)


def main(folder, data):
    decoder = Decoder(ModelFolder.at(Path(folder)))
    exact, rounded = (
        CausalLM(decoder, lora=LoRA(), compute=Compute.named("cpu", precision))
        for precision in ("fp32", "int8")
    )
    settings = task.with_defaults(Settings(model=folder, data=data, valid="none"), decoder)
    today = datetime.date.today()
    rows = task.corpus_for(settings, decoder, exact.vocabulary, today, Observer()).train
    optimizer, cosines = AdamW(exact, lr=2e-4, weight_decay=0), []
    for step in range(STEPS):
        batch = [rows[step * BATCH + index] for index in range(BATCH)]
        for name, parameter in exact.parameters.items():
            rounded.parameters[name][...] = parameter
        a, b = gradient(exact, batch), gradient(rounded, batch)
        cosines.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
        optimizer.step()
    print(f"Cosine over {STEPS} updates: median {np.median(cosines):.4f}, least {min(cosines):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
