"""The command that trains."""

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from onnxtrain import jobs
from onnxtrain.choices import Kept, Parallel, Precision, ReportTo, ScheduleKind
from onnxtrain.cli import reports
from onnxtrain.cli.options import (
    MODEL,
    Alpha,
    AsJson,
    CompletionColumn,
    Encoding,
    LabelColumn,
    LoraTargets,
    PairColumn,
    PromptColumn,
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
    context: Context,
    model: Annotated[str | None, MODEL] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="ROWS",
            help="A file of JSON, JSONL, CSV, TSV, CoNLL, text or Parquet; a folder of those or "
            "of images; a 'pattern*'; or a Hub dataset.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="RUN", help="A new or empty folder for the run.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Options by name. Flags win over it.")
    ] = None,
    subfolder: Subfolder = None,
    revision: Annotated[
        str | None, Option(metavar="NAME", help="A Hub model's branch, tag or commit.")
    ] = None,
    adapter: Annotated[
        Path | None, Option(metavar="PEFT_FOLDER", help="A LoRA adapter to go on from.")
    ] = None,
    valid: Annotated[
        str | None,
        Option(metavar="FILE|none", help="Rows to validate on. Default: a small part of the data."),
    ] = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{', '.join(TASKS)}. Default: by the model and the rows."),
    ] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    pair_column: PairColumn = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template in place of the model's own.")
    ] = None,
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    max_length: Annotated[
        int | None,
        Option(min=2, help="Tokens kept of a row. Default: 2048, or 512 for an encoder."),
    ] = None,
    image_size: Annotated[
        int | None, Option(min=1, help="The side of the square that an image becomes.")
    ] = None,
    image_mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Of pixels from 0 to 1. Default: the model's.")
    ] = None,
    image_std: Annotated[str | None, Option(metavar="R,G,B", help="Their deviation.")] = None,
    train: Train = None,
    lora_targets: LoraTargets = None,
    rank: Rank = Settings.rank,
    alpha: Alpha = Settings.alpha,
    lora_dropout: Annotated[
        float, Option(help="The fraction of an adapter's input that is dropped.")
    ] = Settings.lora_dropout,
    steps: Annotated[int | None, Option(min=1, help="The number of updates.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data. Default: 3.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. Default: by task.")] = None,
    schedule: Annotated[
        ScheduleKind, Option(help="How the learning rate falls.")
    ] = Settings.schedule,
    warmup: Annotated[
        int | None, Option(min=0, help="Updates of warm-up. Default: 5%, or none if constant.")
    ] = None,
    weight_decay: Annotated[
        float, Option(help="AdamW's, for all but biases and norms.")
    ] = Settings.weight_decay,
    label_smoothing: Annotated[
        float, Option(help="The fraction of each target spread over all tokens.")
    ] = Settings.label_smoothing,
    beta: Annotated[
        float | None, Option(help="How near the base model DPO stays. Default: 0.1.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows for each update. Default: 8, or 32 for an encoder.")
    ] = None,
    no_shuffle: Annotated[bool, Option("--no-shuffle", help="Keep the file's order.")] = False,
    seed: Annotated[int, Option(min=0, help="Seeds order, hold-out and LoRA.")] = Settings.seed,
    eval_every: Annotated[
        int | None, Option(min=1, help="Updates between validations. Default: an epoch.")
    ] = None,
    keep: Annotated[
        Kept, Option(help="The step that RUN/model holds. The best has the lowest validation loss.")
    ] = Settings.keep,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many validations with no improvement.")
    ] = None,
    save_every: Annotated[
        int, Option(min=1, help="Updates between checkpoints.")
    ] = Settings.save_every,
    max_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE", help="A limit such as 2GB, or cuda=6GB,cpu=8GB. Default: what is free."
        ),
    ] = None,
    device: Annotated[
        str,
        Option(metavar="NAMES", help="cpu, cuda, webgpu... With cuda,cpu the GPU takes what fits."),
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
        bool, Option("--dry-run", help="Show the plan, its time and its disk, and write nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a model, and write a folder that deploys to RUN/model."""
    values = dict(locals())
    # Only what was typed, since a default must not win over the file.
    sources = {name: context.get_parameter_source(name) for name in context.params}
    options = {name: values[name] for name, at in sources.items() if at and at.name != "DEFAULT"}
    options.pop("as_json", None)
    if options.pop("no_shuffle", False):
        options["shuffle"] = False
    result = jobs.finetune(**options)
    if result is None:  # This is not the leading rank.
        return
    if isinstance(result, dict):
        show(result, as_json, reports.show_plan)
    elif result.summary is None:  # Ctrl-C has stopped it, and it has said so.
        raise Exit(1)
    else:
        show(result.summary, as_json)
