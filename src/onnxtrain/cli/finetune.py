"""The command that trains."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxtrain import jobs
from onnxtrain.choices import Parallel, Precision, ReportTo, ScheduleKind
from onnxtrain.cli import reports
from onnxtrain.cli.options import (
    Alpha,
    AsJson,
    Encoding,
    LabelColumn,
    LoraTargets,
    Model,
    Rank,
    SkipBadRows,
    Subfolder,
    TextColumn,
    Train,
)
from onnxtrain.cli.reports import show
from onnxtrain.jobs.settings import Settings
from onnxtrain.tasks import TASKS


def finetune(
    model: Model,
    data: Annotated[
        str,
        Option(
            metavar="FILE|FOLDER",
            help="JSON, JSONL, CSV, TSV, text or Parquet: chats, prompts, texts or labelled texts.",
        ),
    ],
    output: Annotated[Path, Option(metavar="RUN", help="A new or empty folder for the run.")],
    subfolder: Subfolder = None,
    valid: Annotated[
        str | None,
        Option(metavar="FILE|none", help="Rows to validate on. Default: a small part of the data."),
    ] = None,
    task: Annotated[
        str | None, Option(metavar="|".join(TASKS), help="Default: what the model is made for.")
    ] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    max_length: Annotated[
        int | None, Option(min=2, help="Tokens kept of a row. Default: 2048, or 512 to classify.")
    ] = None,
    train: Train = None,
    lora_targets: LoraTargets = None,
    rank: Rank = Settings.rank,
    alpha: Alpha = Settings.alpha,
    steps: Annotated[int | None, Option(min=1, help="The number of updates.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data. Default: 3.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. Default: by task.")] = None,
    schedule: Annotated[
        ScheduleKind, Option(help="How the learning rate falls.")
    ] = Settings.schedule,
    warmup: Annotated[
        int | None, Option(min=0, help="Updates of warm-up. Default: 5%, or none if constant.")
    ] = None,
    label_smoothing: Annotated[
        float, Option(help="The fraction of each target spread over all tokens.")
    ] = Settings.label_smoothing,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows for each update. Default: 8, or 32 to classify.")
    ] = None,
    no_shuffle: Annotated[bool, Option("--no-shuffle", help="Keep the file's order.")] = False,
    seed: Annotated[int, Option(min=0, help="Seeds order, hold-out and LoRA.")] = Settings.seed,
    save_every: Annotated[
        int, Option(min=1, help="Updates between checkpoints.")
    ] = Settings.save_every,
    max_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="A limit such as 500MB or 2GB. Default: what is free."),
    ] = None,
    device: Annotated[
        str,
        Option(metavar="NAMES", help="cpu, cuda, webgpu... Commas give each a part of the model."),
    ] = Settings.device,
    precision: Annotated[
        Precision | None,
        Option(
            help="Of matmuls and saved activations. Trained weights stay in fp32. "
            "Default: int8 for a quantized model on the CPU, and otherwise fp32."
        ),
    ] = Settings.precision,
    parallel: Annotated[
        Parallel | None, Option(help="How the ranks that torchrun starts divide the work.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Print the first steps' time by stage and operator.")
    ] = False,
    report_to: Annotated[
        ReportTo, Option(help="RUN/report.html, that and RUN/tensorboard, or neither.")
    ] = "html",
    resume: Annotated[
        bool, Option("--resume", help="Continue RUN if it has a checkpoint, else start.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in RUN.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be trained, and write nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model, and write a folder that deploys to RUN/model."""
    options = dict(locals())
    options["shuffle"] = not options.pop("no_shuffle")
    del options["as_json"]
    result = jobs.finetune(**options)
    if result is None:  # This is not the leading rank.
        return
    if dry_run:
        show(result, as_json, reports.show_plan)
    elif result.summary is None:  # Ctrl-C has stopped it, and it has said so.
        raise Exit(1)
    else:
        show(result.summary, as_json)
