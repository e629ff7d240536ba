"""The commands and their options."""

import io
import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import onnxtrain
from onnxtrain.cli import reports, stages
from onnxtrain.cli.display import Display
from onnxtrain.cli.finetune import finetune
from onnxtrain.cli.options import (
    AsJson,
    Base,
    LabelColumn,
    Model,
    Run,
    Scored,
    SkipBadRows,
    Subfolder,
    Target,
    TextColumn,
)
from onnxtrain.errors import OnnxTrainError, plain
from onnxtrain.runtime.damage import damage_named
from onnxtrain.tasks import gradient_check, inspection, trained
from onnxtrain.tasks.doctor import examine
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language import exports
from onnxtrain.tasks.report.reporter import Reporter

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Example: onnxtrain finetune MODEL --data train.jsonl --output run",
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


app.command(epilog="Example: onnxtrain finetune ./phi3-int4 --data train.jsonl --output run")(
    finetune
)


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
    run: Run,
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


@app.command(epilog="Example: onnxtrain report run")
def report(run: Run, base: Base = None, as_json: AsJson = False) -> None:
    """Write RUN/report.html again, as the run stands."""
    with Display() as display:
        opened = trained.TrainedRun(run, base, display)
        path = Reporter(opened.folder, "html", display).finish(opened.findings)
    reports.show({"report": path}, as_json=as_json)


@app.command(epilog="Example: onnxtrain inspect model.onnx")
def inspect(model: Model, subfolder: Subfolder = None, as_json: AsJson = False) -> None:
    """List a model's weights, what can be trained, and every operator in the way."""
    with Display() as display:
        folder = locate(model, subfolder, display.notify)
        with damage_named(folder.graph):
            result = inspection.inspect(folder)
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
        with damage_named(folder.graph):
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe may take less than all of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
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
