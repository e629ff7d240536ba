"""The packed JavaScript package in Node, beside the command with no native kernels."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import machine, records
from onnxtrain import jobs
from onnxtrain.data.tokenizer import load_backend
from onnxtrain.machine import cores

ROOT, _LENGTH, _COMPARED = Path(__file__).parents[1], 128, 4


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def write_rows(model, path, count):
    """Stretches of the manual, each of 128 tokens with its end token."""
    tokenizer = load_backend(model)
    text = " ".join(" ".join(p.read_text().split()) for p in sorted(ROOT.glob("docs/*.md")))
    ids = tokenizer.encode(text.encode("ascii", "ignore").decode()).ids
    stretches = (ids[start : start + _LENGTH - 1] for start in range(0, count * _LENGTH, _LENGTH))
    path.write_text("".join(json.dumps({"text": tokenizer.decode(s)}) + "\n" for s in stretches))


def speed(steps):
    return statistics.median(each["tokens"] / each["seconds"] for each in steps[1:])


def compare(model, steps, work):
    write_rows(model, rows := work / "rows.jsonl", 2 * steps)
    made = jobs.bundle(model, work / "bundle")
    packed = output("npm", "pack", "--silent", "--pack-destination", work, cwd=ROOT / "js").strip()
    output("npm", "install", "--silent", "--ignore-scripts", "--prefix", work, work / packed)
    worker = shutil.copy(Path(__file__).parent / "workers/web_trainer.mjs", work)
    command = [sys.executable, "-m", "onnxtrain", "finetune", model, "--data", rows]
    command += ["--output", work / "run", "--steps", _COMPARED, "--batch-size", 2, "--no-shuffle"]
    command += ["--schedule", "constant", "--valid", "none", "--report-to", "none"]
    output(*command, env=os.environ | {"ONNXTRAIN_KERNELS": "off"})
    theirs = list(records((work / "run/metrics.jsonl").read_text()))
    ours = list(records(output("node", worker, work / "bundle", rows, steps, cores())))
    apart = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours, theirs, strict=False))
    source = sum(file.stat().st_size for file in model.iterdir()) + 4 * made["trainable"]
    peaks = (f"{ours[at]['peak'] / 1e6:.0f}" for at in (min(9, steps - 1), steps // 2, -1))
    print(machine())
    print(f"Tokens a second: WASM {speed(ours):.1f}, the command {speed(theirs):.1f}")
    print(f"The losses of {_COMPARED} steps are within {apart:.1e}.")
    print(f"Peak MB after 10 steps, half and all: {', '.join(peaks)}")
    print(f"The bundle is {made['bytes'] / source:.3f} of the model and its trained weights.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the folder of an int4 language model")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.model, options.steps, Path(scratch))
