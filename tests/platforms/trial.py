"""Fine-tunes with the installed onnxtrain, on any system: whole, and killed and resumed.

Usage: trial.py FOLDER. The first run on a folder records its losses, and later ones must match.
It needs only the core, so that it runs under Wine and QEMU too.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures/formats-1"
STEPS = 12


def command(model, rows, output, *options):
    start = [sys.executable, "-m", "onnxtrain", "finetune", model, "--data", rows]
    usual = ["--steps", STEPS, "--save-every", 1, "--lr", 3e-3, "--batch-size", 4, "--json"]
    return list(map(str, [*start, "--output", output, *usual, *options]))


def finish(arguments):
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def losses(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return [line.get("loss", line.get("valid_loss")) for line in lines]


def main(folder):
    work = folder / "essai d'été 訓練"
    shutil.rmtree(work, ignore_errors=True)
    model, rows = (
        shutil.copytree(FIXTURES / "base", work / "modèle", copy_function=shutil.copy),
        work / "données.jsonl",
    )
    texts = (f"what is the colour of {number} é " + "red " * (number % 5) for number in range(40))
    rows.write_bytes(b"".join(json.dumps({"text": text}).encode() + b"\n" for text in texts))

    result, _ = finish(command(model, rows, work / "whole"))
    assert result["precision"] == "int8" and result["kernels"] not in (None, "portable"), result
    assert result["peak_memory"] > 10**7, result

    with subprocess.Popen(command(model, rows, work / "cut"), stdout=subprocess.DEVNULL) as cut:
        while cut.poll() is None and not any((work / "cut/checkpoints").glob("step-*")):
            time.sleep(0.002)
        cut.kill()
    assert not (work / "cut/model").exists(), "The run ended before it could be killed."
    _, said = finish(command(model, rows, work / "cut", "--resume"))
    assert "Resuming after step" in said, said
    assert losses(work / "cut") == losses(work / "whole")

    if not (record := folder / "losses.json").exists():
        record.write_text(json.dumps(losses(work / "whole")))
    pairs = zip(losses(work / "whole"), json.loads(record.read_text()), strict=True)
    apart = max(abs(ours / first - 1) for ours, first in pairs)
    print(f"{sys.platform}, {result['kernels']}: the losses are within {apart:.1e} of the record.")
    assert apart < 2e-3  # int8 rounds, so another order of sums can move a code.


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
