"""LoRA on SmolLM2-135M at int4, beside PyTorch with PEFT on the same weights and batches.

    python -m benchmarks.language DATA

DATA is a folder with train.jsonl and valid.jsonl, of single-turn chat rows.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.processes import machine, run_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = ("-m", "benchmarks.language_peer")


def report(name, log, peak):
    records = [json.loads(line) for line in log.splitlines()]
    updates = [record for record in records if "loss" in record]
    speed = sum(each["tokens"] for each in updates) / sum(each["seconds"] for each in updates)
    print(
        f"{name:10} {speed:6.1f} tokens/s  {peak / 1e9:5.2f} GB  first loss "
        f"{updates[0]['loss']:.4f}  validation loss {records[-1]['valid_loss']:.4f}",
        flush=True,
    )
    return speed, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    data, steps = arguments.data, arguments.steps
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        run, dequantized = Path(scratch, "run"), Path(scratch, "dequantized")
        job = ["--data", data / "train.jsonl", "--valid", data / "valid.jsonl", "--output", run]
        job += ["--steps", steps, "--no-shuffle", "--schedule", "constant", "--overwrite", "--json"]
        plan, _ = run_python("-m", "onnxtrain", "finetune", MODEL, *job, "--dry-run")
        base = Path(json.loads(plan)["settings"]["model"]).parent
        run_python(*PEER, "dequantize", "--original", MODEL, "--onnx", base, "--model", dequantized)
        for _ in range(arguments.rounds):
            _, peak = run_python("-m", "onnxtrain", "finetune", base, *job)
            ours = report("onnxtrain", (run / "metrics.jsonl").read_text(), peak)
            peer = run_python(
                *PEER, "train", "--model", dequantized, "--data", data, "--steps", steps
            )
            theirs = report("PEFT", *peer)
            print(
                f"{ours[0] / theirs[0]:.2f} times the speed, {ours[1] / theirs[1]:.2f} the memory"
            )
        for name, folder in (("base", base), ("tuned", run / "model")):
            loss, _ = run_python(*PEER, "score", "--onnx", folder, "--data", data)
            print(f"The stock runtime scores the {name} model at {float(loss):.4f}")


if __name__ == "__main__":
    main()
