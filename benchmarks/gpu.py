"""LoRA on a GPU: onnxtrain on CUDA or WebGPU and on the CPU, beside PEFT on CUDA.

The model has SmolLM2-135M's shape and random weights, so nothing is downloaded.
"""

import argparse
import json
import random
import statistics
import string
import subprocess
import sys
from pathlib import Path

from benchmarks.processes import RunError, machine, records, run

_LAYERS, _LENGTH, _WARMUP = 30, 256, 2
_OURS = "onnxtrain finetune {folder}/int4 --data {folder}/text.jsonl --output {folder}/run"
_OURS += " --overwrite --valid none --no-shuffle --schedule constant --report-to none"
_OURS += f" --max-length {_LENGTH} --batch-size {{rows}} --steps {{steps}}"
_PEFT = "benchmarks.gpu {folder} --rows {rows} --steps {steps} --peft"
CONTENDERS = {
    "cpu": f"{_OURS} --precision fp32",
    **{
        f"{device}-{precision}": f"{_OURS} --device {device} --precision {precision}{room}"
        for device, room in (("cuda", ""), ("webgpu", " --max-memory webgpu=8GB"))
        for precision in ("fp32", "fp16", "bf16")[: 2 + (device == "cuda")]
    },
    "peft-fp32": f"{_PEFT} float32",
    "peft-bf16": f"{_PEFT} bfloat16",
    "peft-nf4": f"{_PEFT} nf4",
}


def prepare(folder, layers=_LAYERS):
    """An int4 model, the Transformers model with its weights, and rows of random words."""
    import torch
    import transformers

    from tests.helpers import reference, tiny_models

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "original")
    for name in ("original", "float"):
        tiny_models.make_tokenizer().save_pretrained(folder / name)
    tiny_models.build(folder / "original", folder / "int4", "int4")
    reference.transformers_model(folder / "original", folder / "int4").save_pretrained(
        folder / "float"
    )
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(100)]
    texts = (" ".join(draw.choices(words, k=_LENGTH)) for _ in range(1024))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))


def train_with_peft(folder, dtype, size, steps):
    """The frozen weights are in `dtype`, which may be nf4. PEFT keeps its own in float32."""
    import peft
    import torch
    import transformers

    from benchmarks.workers import peft_lora, token_rows

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "float")
    rows = token_rows.read_rows(folder / "text.jsonl", tokenizer, _LENGTH, size * steps)
    options = {"dtype": dtype}
    if dtype == "nf4":
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
        )
        options = {"dtype": "bfloat16", "quantization_config": four_bits}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "float", use_cache=False, device_map="cuda", **options
    )
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=2e-4, weight_decay=0, fused=True)
    optimizer.register_step_post_hook(lambda *_: torch.cuda.synchronize())

    def add_gradients(batch):
        ids = torch.tensor([ids for ids, _ in batch]).cuda()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item()

    for start in range(0, len(rows), size):
        print(json.dumps(peft_lora.update(add_gradients, optimizer, rows[start : start + size])))


def measure(name, folder, rows, steps):
    words = [
        word.format(folder=folder, rows=rows, steps=steps) for word in CONTENDERS[name].split()
    ]
    output, _ = run([sys.executable, "-m", *words], folder / f"{name}-{rows}.txt")
    if words[0] == "onnxtrain":
        output = (folder / "run" / "metrics.jsonl").read_text()
    return [line for line in records(output) if "loss" in line]


def gpu_name():
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "No NVIDIA GPU"


def compare(folder, options):
    """Yields the lines of a Markdown table."""
    yield f"{gpu_name()}; {machine()}\n"
    yield "| Batch | Contender | Seconds a step | Tokens a second | Loss | Most from the CPU's |"
    yield "|---" * 6 + "|"
    for rows in options.rows:
        exact = None
        for name in options.only:
            try:
                updates = measure(name, folder, rows, options.steps)
            except RunError as error:
                yield f"| {rows} x {_LENGTH} | {name} | Not run: {' '.join(str(error).split())} |"
                continue
            losses = [each["loss"] for each in updates]
            exact = losses if name == "cpu" else exact
            apart = None
            if exact and not name.startswith("peft"):  # PEFT draws other initial LoRA weights.
                apart = max(abs(a / b - 1) for a, b in zip(losses, exact, strict=True))
            seconds = [each["seconds"] for each in updates[_WARMUP:]]
            usual = statistics.median(seconds)
            yield (
                f"| {rows} x {_LENGTH} | {name} "
                f"| {usual:.3f} ({min(seconds):.3f} to {max(seconds):.3f}) "
                f"| {rows * _LENGTH / usual:,.0f} | {losses[0]:.5f} to {losses[-1]:.5f} "
                f"| {f'{apart:.1e}' if apart is not None else ''} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="for the models, the logs and results.md")
    add("--rows", type=int, nargs="+", default=[2, 16], help="the batch sizes")
    add("--steps", type=int, default=8)
    add("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--peft", metavar="DTYPE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.absolute()
    if options.steps <= _WARMUP:
        parser.error(f"The first {_WARMUP} steps are not timed, so --steps must be more.")
    if options.peft:
        return train_with_peft(folder, options.peft, *options.rows, options.steps)
    if not (folder / "text.jsonl").exists():
        prepare(folder)
    with (folder / "results.md").open("w") as results:
        for line in compare(folder, options):
            for file in (sys.stdout, results):
                print(line, file=file, flush=True)
    return None


if __name__ == "__main__":
    main()
