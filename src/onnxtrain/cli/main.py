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
from onnxtrain import jobs
from onnxtrain.choices import ExportFormat
from onnxtrain.cli import reports, stages
from onnxtrain.cli.finetune import finetune
from onnxtrain.cli.options import (
    AsJson,
    Base,
    Encoding,
    LabelColumn,
    Model,
    Run,
    Scored,
    SkipBadRows,
    Subfolder,
    Target,
    TextColumn,
)
from onnxtrain.cli.reports import show
from onnxtrain.errors import OnnxTrainError, plain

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
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
) -> None:
    """Report the loss for each supervised token, or a classifier's accuracy."""
    columns = {"text_column": text_column, "label_column": label_column, "encoding": encoding}
    show(
        jobs.evaluate(
            target, data, base=base, subfolder=subfolder, skip_bad_rows=skip_bad_rows, **columns
        ),
        as_json,
    )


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
    result = jobs.generate(
        target, prompt, system=system, max_tokens=max_tokens, base=base, subfolder=subfolder
    )
    show(result, as_json, reports.show_answers)


@app.command(epilog="Example: onnxtrain export run --format peft")
def export(
    run: Run,
    form: Annotated[
        ExportFormat,
        Option(
            "--format",
            help="A switchable .onnx_adapter, a PEFT adapter, merged weights, the files that the "
            "source had, or a genai folder like RUN/model.",
        ),
    ],
    output: Annotated[
        Path | None, Option(metavar="FOLDER", help="A new or empty folder. Default: RUN/FORMAT.")
    ] = None,
    adapter_bits: Annotated[
        int | None, Option(metavar="8", help="Smaller adapters, which decode faster.")
    ] = None,
    data: Scored = None,
    base: Base = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's result in another form."""
    show(jobs.export(run, form, output, data=data, base=base, adapter_bits=adapter_bits), as_json)


@app.command(epilog="Example: onnxtrain report run")
def report(run: Run, base: Base = None, as_json: AsJson = False) -> None:
    """Write RUN/report.html again, as the run stands."""
    show(jobs.report(run, base=base), as_json)


@app.command(epilog="Example: onnxtrain inspect model.onnx")
def inspect(model: Model, subfolder: Subfolder = None, as_json: AsJson = False) -> None:
    """List a model's weights, what can be trained, and every operator in the way."""
    show(jobs.inspect(model, subfolder=subfolder), as_json, reports.show_inspection)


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
    result = jobs.check(model, subfolder=subfolder, inputs=inputs, weights=weights, seed=seed)
    show(result, as_json, reports.show_check)
    if not result["passed"]:
        raise typer.Exit(1)


@app.command(epilog="Example: onnxtrain doctor")
def doctor(as_json: AsJson = False) -> None:
    """Check the installed packages, and try a gradient on each device."""
    show(result := jobs.doctor(), as_json, reports.show_doctor)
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
