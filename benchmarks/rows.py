"""What is measured. A command's `{name}` is a path in the workspace, made on first use."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    command: str
    scored: bool = False
    """Whether its trained model gets a validation loss."""
    steps: int | None = None
    """In place of the row's."""

    @property
    def ours(self):
        return self.name.startswith("onnxtrain")

    @property
    def is_finetune(self):
        return _FINETUNE in self.command


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    title: str
    contenders: tuple[Contender, ...]
    baseline: str
    """The contender that the ratios are against."""
    steps: int
    warmup: int = 1
    """The first steps, which no contender's speed includes."""
    rounds: int = 2
    unit: str = "tokens"
    same_losses_as: str | None = None
    """The row whose losses onnxtrain should repeat here."""
    operations: float | None = None
    """The arithmetic that a step needs, where its share of the SGEMM peak is wanted."""


_FINETUNE = "-m onnxtrain finetune"
_NO_KERNELS = "env ONNXTRAIN_KERNELS=off {python}"
_ONE_THREAD = "env OMP_NUM_THREADS=1 {python}"


def _ours(arguments, variant=None, label="onnxtrain", scored=False, launcher="{python}"):
    command = f"{launcher} {_FINETUNE} {arguments} --valid none --no-shuffle --schedule constant"
    command += " --report-to none"
    return Contender(f"onnxtrain-{variant}" if variant else "onnxtrain", label, command, scored)


def _ranks(arguments, mode, count):
    # Two ranks have a thread each only on two cores, so pin the benchmark to two.
    launcher = "env GLOO_SOCKET_IFNAME=lo {python} -m torch.distributed.run --rdzv-backend c10d"
    launcher += f" --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node {count}"
    label = f"{mode}, {count} ranks"
    return _ours(f"{arguments} --parallel {mode}", f"{mode}-{count}", label, launcher=launcher)


def _worker(name, label, command, scored=False):
    return Contender(name, label, f"{{python}} -m benchmarks.workers.{command}", scored)


def _peft(name, label, arguments, scored=False):
    return _worker(name, label, f"peft_lora {arguments}", scored)


def _text(rows, length):
    return f"--data {{text}} --batch-size {rows} --max-length {length}"


def smol_operations(rows, length):
    """The multiplications and additions in the matrix products of a LoRA step on SmolLM2-135M.

    A frozen weight takes part in two products and a trained one in three. Attention counts only
    its causal half, and nothing that is recomputed counts.
    """
    layers, width, keys, inner, vocabulary, rank = 30, 576, 192, 1536, 49152, 16
    linears = [(width, width)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
    frozen = sum(a * b for a, b in linears)
    trained = sum(rank * (a + b) for a, b in linears)
    attention = width * length
    block = 2 * frozen + 3 * trained + 3 * attention
    return 2 * rows * (length * layers * block + (length - 1) * 2 * width * vocabulary)


_CHATS = "--data {train} --batch-size 8"
_EVERY_WEIGHT = f"{{smol_fp32}} {_text(4, 128)} --train all --lr 1e-5"
_SHORT_ROWS = f"{{smol}} {_text(16, 128)}"
_GPT2, _BERT = "trainer distilgpt2 {text}", "trainer distilbert {banking}"
_TUNED = "--tuned --bf16"
_SMOOTH = "--label-smoothing 0.1"

ROWS = (
    Row(
        name="e2e",
        title="SmolLM2-135M int4, LoRA 16, chats in batches of 8",
        contenders=(
            _ours(f"{{smol}} {_CHATS}", scored=True),
            _ours(f"{{smol}} {_CHATS} --precision fp32", "fp32", "onnxtrain fp32"),
            _peft("peft", "PEFT fp32", f"{{smol_float}} {_CHATS}", scored=True),
            _peft("peft-tuned", "PEFT tuned", f"{{smol_float}} {_CHATS} {_TUNED}"),
            _peft("peft-nf4", "PEFT, bitsandbytes NF4", f"{{smol_float}} {_CHATS} --nf4"),
            _peft(
                "peft-compile",
                "PEFT tuned, torch.compile",
                f"{{smol_float}} {_CHATS} {_TUNED} --compile {{compiled}}",
            ),
        ),
        baseline="peft",
        steps=6,
    ),
    Row(
        name="capped",
        title="The same chats in little memory",
        contenders=(
            _ours(f"{{smol}} {_CHATS} --max-memory 500MB", label="onnxtrain, 500MB cap"),
            _peft(
                "peft-checkpointing",
                "PEFT, checkpointing",
                f"{{smol_float}} {_CHATS} --checkpointing",
            ),
        ),
        baseline="peft-checkpointing",
        steps=6,
        same_losses_as="e2e",
    ),
    Row(
        name="text",
        title="SmolLM2-135M int4, LoRA 16, 2 x 256 tokens of plain text",
        contenders=(
            _ours(f"{{smol}} {_text(2, 256)}"),
            _ours(f"{{smol}} {_text(2, 256)} --precision fp32", "fp32", "onnxtrain fp32"),
            _peft("peft", "PEFT fp32", f"{{smol_float}} {_text(2, 256)}"),
            _peft("peft-tuned", "PEFT tuned", f"{{smol_float}} {_text(2, 256)} {_TUNED}"),
            _peft(
                "peft-compile",
                "PEFT tuned, torch.compile",
                f"{{smol_float}} {_text(2, 256)} {_TUNED} --compile {{compiled}}",
            ),
        ),
        baseline="peft",
        steps=6,
        operations=smol_operations(2, 256),
    ),
    *(
        Row(
            name=name,
            title=f"{title}, random int4, LoRA 16, chats in batches of 8",
            contenders=(
                _ours(f"{{{name}}} {_CHATS}"),
                _peft("peft", "PEFT fp32", f"{{{name}_float}} {_CHATS}"),
                _peft("peft-tuned", "PEFT tuned", f"{{{name}_float}} {_CHATS} {_TUNED}"),
            ),
            baseline="peft",
            steps=3,
        )
        for name, title in (
            ("hybrid", "18 layers of Qwen3.5-0.8B's shape"),
            ("experts", "7 layers of LFM2-8B-A1B's shape"),
        )
    ),
    Row(
        name="minilm",
        title="MiniLM, all weights, AdamW, 8 x 128 tokens",
        contenders=(
            _worker("onnxtrain", "onnxtrain", "module minilm {minilm}"),
            _worker("onnxtrain-int8", "onnxtrain int8", "module minilm {minilm} --precision int8"),
            _worker("pytorch", "PyTorch", "pytorch minilm"),
            Contender(
                "old-runtime",
                "onnxruntime-training 1.19.2",
                "{old_runtime}/bin/python -m benchmarks.workers.old_runtime {old_artifacts}",
            ),
        ),
        baseline="pytorch",
        steps=10,
        warmup=2,
    ),
    Row(
        name="dpo",
        title="SmolLM2-135M int4, DPO with LoRA 16, pairs of chats in batches of 8",
        contenders=(
            _ours("{smol} --data {preferences} --batch-size 8"),
            _worker("trl", "TRL", "trl_dpo {smol_float} {preferences}"),
            _worker(
                "trl-checkpointing",
                "TRL, checkpointing",
                "trl_dpo {smol_float} {preferences} --checkpointing",
            ),
        ),
        baseline="trl",
        steps=5,
    ),
    Row(
        name="embed",
        title="MiniLM, all weights, ranking loss, pairs from Banking77 in batches of 32",
        contenders=(
            _ours("Xenova/all-MiniLM-L6-v2 --data {related}"),
            _worker("sentence-transformers", "Sentence Transformers", "ranking {related}"),
        ),
        baseline="sentence-transformers",
        steps=22,
        warmup=2,
    ),
    Row(
        name="resnet",
        title="ResNet-18, all weights, AdamW, 8 x 224 x 224",
        contenders=(
            _worker("onnxtrain", "onnxtrain", "module resnet {resnet}"),
            _worker("pytorch", "PyTorch", "pytorch resnet"),
            _worker("pytorch-nhwc", "PyTorch, channels last", "pytorch resnet --channels-last"),
        ),
        baseline="pytorch",
        steps=8,
        warmup=2,
        unit="images",
    ),
    Row(
        name="phi3",
        title="Phi-3-mini's shape, random int4, LoRA 16, 512 tokens",
        contenders=(
            _ours(f"{{phi3}} {_text(1, 512)}"),
            _ours(f"{{phi3}} {_text(1, 512)} --max-memory 2GB", "2gb", "onnxtrain, 2GB cap"),
            _ours(
                f"{{phi3}} {_text(1, 512)}", "off", "onnxtrain, no kernels", launcher=_NO_KERNELS
            ),
        ),
        baseline="onnxtrain-off",
        # AdamW's moments are large here, and take no memory until the first update.
        steps=2,
        rounds=1,
    ),
    Row(
        name="vocabulary",
        title="A float Llama with a vocabulary of 250,880, LoRA 16, label smoothing",
        contenders=(
            _ours(f"{{llama}} {_text(4, 256)} {_SMOOTH}", "4", "onnxtrain, 4 x 256"),
            _ours(f"{{llama}} {_text(16, 256)} {_SMOOTH}", "16", "onnxtrain, 16 x 256"),
            _peft("peft", "PEFT, 4 x 256", f"{{llama_float}} {_text(4, 256)} {_SMOOTH}"),
        ),
        baseline="peft",
        steps=1,
        warmup=0,
        rounds=1,
    ),
    Row(
        name="file-size",
        title="SmolLM2-135M int4, by the size of the data file",
        contenders=(
            _ours("{smol} --data {train}", "1x", "onnxtrain, the chats"),
            _ours("{smol} --data {tenfold}", "10x", "onnxtrain, ten times the chats"),
        ),
        baseline="onnxtrain-1x",
        steps=1,
        warmup=0,
        rounds=1,
    ),
    Row(
        name="length",
        title="SmolLM2-135M int4, by the length of one row",
        contenders=tuple(
            _ours(f"{{smol}} {_text(1, length)}", length, f"onnxtrain, {length:,} tokens")
            for length in (512, 1024, 2048, 4096)
        ),
        baseline="onnxtrain-512",
        steps=1,
        warmup=0,
        rounds=1,
    ),
    Row(
        name="zero3",
        title="SmolLM2-135M in float32, all weights, 4 x 128 tokens",
        contenders=(
            _ours(_EVERY_WEIGHT, label="One process"),
            *(_ranks(_EVERY_WEIGHT, "zero3", count) for count in (2, 4)),
        ),
        baseline="onnxtrain",
        steps=2,
        rounds=1,
    ),
    Row(
        name="ranks",
        title="SmolLM2-135M int4, LoRA 16, 16 x 128 tokens of plain text",
        contenders=(
            _ours(_SHORT_ROWS, label="One process, one thread", launcher=_ONE_THREAD),
            *(_ranks(_SHORT_ROWS, mode, 2) for mode in ("data", "pipeline")),
        ),
        baseline="onnxtrain",
        steps=3,
    ),
    Row(
        name="steps",
        title="SmolLM2-135M int4, chats of varying lengths one at a time, by the number of updates",
        contenders=tuple(
            dataclasses.replace(
                _ours("{smol} --data {train} --batch-size 1", count, f"onnxtrain, {count} updates"),
                steps=count,
            )
            for count in (50, 500)
        ),
        baseline="onnxtrain-50",
        steps=50,
        rounds=1,
    ),
    Row(
        name="distilgpt2",
        title="distilgpt2 under Trainer, 8 x 256 tokens, label smoothing",
        contenders=(
            _worker("onnxtrain", "ORTTrainer, with the loss", f"{_GPT2} --ours --with-loss"),
            _worker("trainer", "Trainer", _GPT2),
        ),
        baseline="trainer",
        steps=4,
    ),
    Row(
        name="distilbert",
        title="DistilBERT under Trainer, Banking77 in batches of 32",
        contenders=(
            _worker("onnxtrain", "ORTTrainer, with the loss", f"{_BERT} --ours --with-loss"),
            _worker("trainer", "Trainer", _BERT),
        ),
        baseline="trainer",
        steps=12,
        warmup=2,
    ),
)
