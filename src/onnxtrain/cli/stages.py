"""The commands that write a model's stages for other languages, and join them again."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxtrain import jobs
from onnxtrain.choices import OptimizerKind, Tied
from onnxtrain.cli import reports
from onnxtrain.cli.options import Alpha, AsJson, LoraTargets, Model, Rank, Subfolder, Train
from onnxtrain.cli.reports import show
from onnxtrain.jobs.settings import Settings


def split(
    model: Model,
    stages: Annotated[int | None, Option(min=1, help="This many stages, of like cost.")] = None,
    at: Annotated[
        list[str] | None, Option(metavar="TENSOR", help="Cut after it. Repeat it for more cuts.")
    ] = None,
    output: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder.")] = Path(
        "stages"
    ),
    subfolder: Subfolder = None,
    tied: Annotated[
        Tied, Option(help="Whether a weight that several stages use is sent on, or copied.")
    ] = "send",
    train: Train = None,
    lora_targets: LoraTargets = None,
    rank: Rank = Settings.rank,
    alpha: Alpha = Settings.alpha,
    seed: Annotated[int, Option(min=0, help="Seeds LoRA.")] = Settings.seed,
    loss: Annotated[
        str | None,
        Option(
            metavar="cross-entropy|mse|l1|bce|FILE",
            help="Default: cross-entropy for an output named logits, else mse.",
        ),
    ] = None,
    optimizer: Annotated[OptimizerKind, Option(help="The rule in optimizer.onnx.")] = "adamw",
    as_json: AsJson = False,
) -> None:
    """Cut a model into stages, each a folder that trains alone, from any language."""
    options = dict(locals())
    del options["as_json"]
    show(jobs.split(**options), as_json, reports.show_stages)


def join(
    stages: Annotated[
        list[Path],
        Argument(metavar="STAGE...", help="The stages' folders or exports, or the folder of all."),
    ],
    output: Annotated[Path, Option(metavar="FILE", help="A new .onnx file.")],
    as_json: AsJson = False,
) -> None:
    """Make one model of trained stages."""
    show(jobs.join(stages, output), as_json)


def bundle(
    model: Model,
    output: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder.")],
    subfolder: Subfolder = None,
    train: Train = None,
    lora_targets: LoraTargets = None,
    rank: Rank = Settings.rank,
    alpha: Alpha = Settings.alpha,
    seed: Annotated[int, Option(min=0, help="Seeds LoRA and a new head.")] = Settings.seed,
    labels: Annotated[
        str | None,
        Option(metavar="A,B", help="A classifier's. Default: those of the model's head."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write static files with which a browser or Node trains a model."""
    options = dict(locals())
    del options["as_json"]
    show(jobs.bundle(**options), as_json)
