"""The commands and their options."""

import io
import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import onnxtrain
from onnxtrain import jobs
from onnxtrain.choices import ExportFormat
from onnxtrain.cli import reports, stages, using
from onnxtrain.cli.finetune import finetune
from onnxtrain.cli.options import AsJson, Base, Model, Run, Scored, Subfolder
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


app.command(epilog="Example: onnxtrain evaluate run --data test.jsonl")(using.evaluate)
app.command(epilog="Example: onnxtrain predict run --data new.csv --output answers.csv")(
    using.predict
)
app.command(epilog='Example: onnxtrain generate run --prompt "Who are you?"')(using.generate)
app.command(epilog="Example: onnxtrain chat run --temperature 0.7")(using.chat)


@app.command(epilog="Example: onnxtrain export run --format peft")
def export(
    run: Run,
    form: Annotated[
        ExportFormat | None,
        Option(
            "--format",
            help="A switchable .onnx_adapter, a PEFT adapter, merged weights, the files that the "
            "source had, or a genai folder like RUN/model.",
        ),
    ] = None,
    step: Annotated[
        int | None, Option(min=0, help="A step in RUN/checkpoints. Default: the one that shipped.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FOLDER", help="A new or empty folder. Default: one in RUN.")
    ] = None,
    adapter_bits: Annotated[
        int | None, Option(metavar="8", help="Smaller adapters, which decode faster.")
    ] = None,
    data: Scored = None,
    base: Base = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's result in another form, or from another step."""
    written = jobs.export(
        run, form, output, data=data, base=base, adapter_bits=adapter_bits, step=step
    )
    show(written, as_json)


@app.command(epilog="Example: onnxtrain report run other-run")
def report(
    run: Annotated[list[Path], Argument(metavar="RUN...", help="The --output of a finetune.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", help="The page. Default: one in the first RUN.")
    ] = None,
    base: Base = None,
    as_json: AsJson = False,
) -> None:
    """Write RUN/report.html again, as the run stands, or compare several runs on one page."""
    show(jobs.report(run, base=base, output=output), as_json)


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
app.command(epilog="Example: onnxtrain bundle ./smol-int4 --output public/bundle")(stages.bundle)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe may take less than all of Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    for stream in (sys.stdout, sys.stderr) if sys.platform == "win32" else ():
        # The console takes Unicode already. A file or a pipe would get the ANSI code page.
        if isinstance(stream, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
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
