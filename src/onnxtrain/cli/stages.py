"""The commands that cut a model and join it again."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxtrain.cli import reports
from onnxtrain.cli.display import Display
from onnxtrain.cli.options import Alpha, AsJson, LoraTargets, Model, Rank, Subfolder, Train
from onnxtrain.runtime.damage import damage_named
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.settings import Settings
from onnxtrain.tasks.stages import folders
from onnxtrain.training.update_graphs import Rule
from onnxtrain.transforms.splitting import Tied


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
            metavar="|".join([*folders.LOSSES, "FILE"]),
            help="Default: cross-entropy for an output named logits, else mse.",
        ),
    ] = None,
    optimizer: Annotated[Rule, Option(help="The rule in optimizer.onnx.")] = "adamw",
    as_json: AsJson = False,
) -> None:
    """Cut a model into stages, each a folder that trains alone, from any language."""
    settings = Settings(
        model=model,
        data="",
        train=train,
        lora_targets=lora_targets,
        rank=rank,
        alpha=alpha,
        seed=seed,
    )
    cut = folders.Cut(count=stages, at=at or None, tied=tied)
    with Display() as display:
        source = locate(model, subfolder, display.notify)
        with damage_named(source.graph):
            result = folders.split(source, output, cut, settings, loss, optimizer, display)
    if as_json:
        reports.show(result, as_json=True)
    else:
        reports.show_stages(result)


def join(
    stages: Annotated[
        list[Path],
        Argument(metavar="STAGE...", help="The stages' folders or exports, or the folder of all."),
    ],
    output: Annotated[Path, Option(metavar="FILE", help="A new .onnx file.")],
    as_json: AsJson = False,
) -> None:
    """Make one model of trained stages."""
    reports.show(folders.join(stages, output), as_json=as_json)
