"""The commands and their options."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import onnxtrain
from onnxtrain.cli import reports, stages
from onnxtrain.cli.display import Display, plain
from onnxtrain.cli.options import (
    Alpha,
    AsJson,
    Base,
    LabelColumn,
    LoraTargets,
    Model,
    Rank,
    Scored,
    SkipBadRows,
    Subfolder,
    Target,
    TextColumn,
    Train,
)
from onnxtrain.cli.ranks import strategy_for
from onnxtrain.errors import OnnxTrainError
from onnxtrain.runtime.compute import Precision
from onnxtrain.runtime.plan import parse_bytes
from onnxtrain.tasks import gradient_check, inspection, trained
from onnxtrain.tasks.doctor import examine
from onnxtrain.tasks.finetune import Finetune
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language import exports
from onnxtrain.tasks.settings import Settings, TaskName
from onnxtrain.training.schedules import Kind
from onnxtrain.training.strategy import Parallel

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxtrain {onnxtrain.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    rules: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A Python file that registers your own rules."),
    ] = None,
) -> None:
    """Train ONNX models as they were shipped."""
    if rules:
        runpy.run_path(str(rules))


@app.command(epilog="Example: onnxtrain finetune ./phi3-int4 --data train.jsonl --output run")
def finetune(
    model: Model,
    data: Annotated[
        str,
        Option(
            metavar="FILE", help="JSONL, CSV or TSV: chats, prompts, texts, or texts with labels."
        ),
    ],
    output: Annotated[Path, Option(metavar="RUN", help="A new or empty folder for the run.")],
    subfolder: Subfolder = None,
    valid: Annotated[
        str | None,
        Option(
            metavar="FILE|none", help="Rows to validate on. Default: a small share of the data."
        ),
    ] = None,
    task: Annotated[TaskName | None, Option(help="Default: what the model is made for.")] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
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
    schedule: Annotated[Kind, Option(help="How the learning rate falls.")] = Settings.schedule,
    warmup: Annotated[
        int | None, Option(min=0, help="Updates of warm-up. Default: 5%, or none if constant.")
    ] = None,
    label_smoothing: Annotated[
        float, Option(help="The share of each target spread over all tokens.")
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
        Precision, Option(help="Of products and saved activations. Weights stay in fp32.")
    ] = Settings.precision,
    parallel: Annotated[
        Parallel | None, Option(help="How the ranks that torchrun starts divide the work.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Print the first steps' time by stage and operator.")
    ] = False,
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
    settings = Settings(
        model=model,
        data=data,
        subfolder=subfolder,
        valid=valid,
        task=task,
        text_column=text_column,
        label_column=label_column,
        skip_bad_rows=skip_bad_rows,
        max_length=max_length,
        train=train,
        lora_targets=lora_targets,
        rank=rank,
        alpha=alpha,
        steps=steps,
        epochs=epochs,
        lr=lr,
        schedule=schedule,
        warmup=warmup,
        label_smoothing=label_smoothing,
        batch_size=batch_size,
        shuffle=not no_shuffle,
        seed=seed,
        save_every=save_every,
        max_memory=None if max_memory is None else parse_bytes(max_memory),
        device=device,
        precision=precision,
    )
    with strategy_for(parallel, device) as strategy, Display(silent=not strategy.leads) as display:
        job = Finetune(
            settings, output, display, strategy, resume=resume, overwrite=overwrite, profile=profile
        )
        result = job.plan() if dry_run else job.run()
    if result is None or not strategy.leads:
        return
    if dry_run and not as_json:
        reports.show_plan(result)
    else:
        reports.show(result, as_json=as_json)


@app.command(epilog="Example: onnxtrain evaluate run --data test.jsonl")
def evaluate(
    target: Target,
    data: Scored = None,
    base: Base = None,
    subfolder: Subfolder = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
) -> None:
    """Report the loss for each supervised token, or a classifier's accuracy."""
    with Display() as display:
        result = trained.evaluate(
            target,
            data,
            base,
            display,
            subfolder=subfolder,
            text_column=text_column,
            label_column=label_column,
            skip_bad_rows=skip_bad_rows,
        )
    reports.show(result, as_json=as_json)


@app.command(epilog='Example: onnxtrain generate run --prompt "Who are you?"')
def generate(
    target: Target,
    prompt: Annotated[list[str], Option(help="A user's turn. Repeat it for several answers.")],
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 128,
    base: Base = None,
    subfolder: Subfolder = None,
    as_json: AsJson = False,
) -> None:
    """Answer prompts, taking the likeliest token each time."""
    with Display() as display:
        models = trained.generators(target, base, subfolder, display)
        texts = {name: each.answers(prompt, system, max_tokens) for name, each in models.items()}
    columns = {"prompt": prompt, **texts}
    answers = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if as_json:
        reports.show({"answers": answers}, as_json=True)
    else:
        reports.show_answers(answers)


@app.command(epilog="Example: onnxtrain export run --format peft")
def export(
    run: Annotated[Path, Argument(metavar="RUN", help="The --output of a finetune.")],
    form: Annotated[
        exports.Format,
        Option("--format", help="A switchable .onnx_adapter, a PEFT adapter, or merged weights."),
    ],
    output: Annotated[
        Path | None, Option(metavar="FOLDER", help="A new or empty folder. Default: RUN/FORMAT.")
    ] = None,
    data: Scored = None,
    base: Base = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's result in another form."""
    with Display() as display:
        result = exports.export(trained.TrainedRun(run, base, display), form, output, data, display)
    reports.show(result, as_json=as_json)


@app.command(epilog="Example: onnxtrain inspect model.onnx")
def inspect(model: Model, subfolder: Subfolder = None, as_json: AsJson = False) -> None:
    """List a model's weights, what can be trained, and every operator in the way."""
    with Display() as display:
        result = inspection.inspect(locate(model, subfolder, display.notify))
    if as_json:
        reports.show(result, as_json=True)
    else:
        reports.show_inspection(result)


@app.command(epilog="Example: onnxtrain check model.onnx --inputs batch.npz")
def check(
    model: Model,
    subfolder: Subfolder = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE", help="An .npz of inputs by name. Default: random ones.")
    ] = None,
    weights: Annotated[int, Option(min=1, help="How many weights to check, spread evenly.")] = 16,
    seed: Annotated[int, Option(min=0, help="Seeds the inputs and the directions.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Check a model's gradients against differences of its forward pass."""
    with Display() as display:
        folder = locate(model, subfolder, display.notify)
        result = gradient_check.check(folder.graph, inputs, weights, seed, display)
    if as_json:
        reports.show(result, as_json=True)
    else:
        reports.show_check(result)
    if not result["passed"]:
        raise typer.Exit(1)


@app.command(epilog="Example: onnxtrain doctor")
def doctor(as_json: AsJson = False) -> None:
    """Check the installed packages, and try a gradient on each device."""
    result = examine()
    if as_json:
        reports.show(result, as_json=True)
    else:
        reports.show_doctor(result)
    if result["problems"]:
        raise typer.Exit(1)


app.command(epilog="Example: onnxtrain split model.onnx --stages 3 --output stages")(stages.split)
app.command(epilog="Example: onnxtrain join stages --output tuned.onnx")(stages.join)


def main() -> None:
    try:
        app(prog_name="onnxtrain")
    except OnnxTrainError as error:
        sys.exit(plain(str(error)))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(
            plain(
                f"{place}{error.strerror or error}. Check the path, its disk and its permissions."
            )
        )
    except MemoryError:
        sys.exit("Out of memory. Pass a lower --max-memory or --max-length.")
