"""The random batches of the rows that train all weights, and the loop that times them."""

import json
import time

import numpy as np

LEARNING_RATE = 2e-5


def _minilm(random):
    ids = random.randint(1000, 30000, (8, 128), dtype=np.int64)
    batch = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "target": random.standard_normal((8, 128, 384)).astype(np.float32),
    }
    return batch, {"tokens": ids.size}


def _resnet(random):
    images = random.standard_normal((8, 3, 224, 224)).astype(np.float32)
    return {"image": images, "labels": random.randint(0, 1000, 8, dtype=np.int64)}, {"images": 8}


BATCHES = {"minilm": _minilm, "resnet": _resnet}


def time_steps(name, steps, update):
    """Print a record for each call of `update`, which takes a batch and returns its loss."""
    # Only this generator draws the same numbers under the old runtime's NumPy.
    random = np.random.RandomState(0)
    for _ in range(steps):
        batch, size = BATCHES[name](random)
        began = time.perf_counter()
        loss = float(update(batch))
        print(json.dumps({"loss": loss, "seconds": time.perf_counter() - began, **size}))
