"""How near a LoRA gradient in int8 is to the one in fp32.

Usage: python -m benchmarks.rounding MODEL_FOLDER CHATS.jsonl
"""

import datetime
import sys
from pathlib import Path

import numpy as np

from onnxtrain import AdamW
from onnxtrain.arrays import clear
from onnxtrain.jobs.resolving import training_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.training.step import Strategy

BATCH, STEPS = 8, 20


def gradient(strategy, rows):
    clear(strategy.gradients.values())
    strategy.accumulate(rows, 0)
    return np.concatenate([each.ravel() for each in strategy.gradients.values()], dtype=np.float64)


def opened(folder, data, precision):
    settings = Settings(model=folder, data=data, valid="none", precision=precision)
    source, strategy = ModelFolder.at(Path(folder)), Strategy()
    strategy.adopt(training_task(settings, None, source, datetime.date.today(), Observer())[1])
    return strategy


def main(folder, data):
    exact, rounded = (opened(folder, data, precision) for precision in ("fp32", "int8"))
    rows = exact.learner.corpus.train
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
