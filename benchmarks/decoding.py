"""How much unmerged adapters slow onnxruntime-genai's decoding, in floats and in 8 bits.

Usage: python -m benchmarks.decoding RUN
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.processes import machine
from onnxtrain import jobs

PROMPT, TOKENS, ROUNDS = np.arange(100, 132, dtype=np.int32), 16, 30


def seconds_a_token(model):
    parameters = genai.GeneratorParams(model)
    length = len(PROMPT) + TOKENS + 2
    parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(PROMPT)
    generator.generate_next_token()
    began = time.perf_counter()
    for _ in range(TOKENS):
        generator.generate_next_token()
    return (time.perf_counter() - began) / TOKENS


def compare(folders):
    models = [genai.Model(str(folder)) for folder in folders.values()]
    # They take turns, so that a slow spell of the machine falls on all alike.
    rounds = np.array([[seconds_a_token(model) for model in models] for _ in range(ROUNDS)])
    print(f"{machine()}\n\n| Model | Milliseconds a token | Beside the base |\n|---|---|---|")
    for name, own in zip(folders, rounds.T, strict=True):
        print(f"| {name} | {1e3 * np.median(own):.1f} | {np.median(own / rounds[:, 0]):.2f} |")


def main():
    run = Path(sys.argv[1])
    base = Path(json.loads((run / "run.json").read_text())["base"]).parent
    with tempfile.TemporaryDirectory() as small:
        print(jobs.export(run, "genai", small, adapter_bits=8))
        compare({"Base": base, "Float adapters": run / "model", "8-bit adapters": small})


if __name__ == "__main__":
    main()
