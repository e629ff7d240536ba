"""`split` and `join`: a model as stage folders, and back."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.autodiff.driver import is_float
from onnxtrain.choices import OptimizerKind, Tied, require_choice
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.export import stage_folders
from onnxtrain.files import StrPath, require_empty
from onnxtrain.graph import storage
from onnxtrain.jobs.progress import Progress
from onnxtrain.jobs.resolving import recipe_of
from onnxtrain.jobs.settings import Settings
from onnxtrain.losses import objectives
from onnxtrain.models.hub import located
from onnxtrain.partition.joining import join_models
from onnxtrain.partition.splitting import split_model
from onnxtrain.quantization.integers import layer_weights

LOSSES = {
    "cross-entropy": objectives.CrossEntropy(),
    "mse": objectives.MSE(),
    "l1": objectives.L1(),
    "bce": objectives.BCEWithLogits(),
}


@explained
def split(
    model: StrPath,
    *,
    stages: int | None = None,
    at: Sequence[str] | None = None,
    output: StrPath = "stages",
    subfolder: str | None = None,
    tied: Tied = "send",
    train: str | None = None,
    lora_targets: str | None = None,
    rank: int = Settings.rank,
    alpha: float = Settings.alpha,
    seed: int = Settings.seed,
    loss: str | None = None,
    optimizer: OptimizerKind = "adamw",
) -> dict[str, Any]:
    """Cut a model into stages, each a folder that trains alone, from any language."""
    require_choice("optimizer", optimizer, OptimizerKind)
    require_empty(Path(output))
    if (stages is None) == (not at):
        raise OnnxTrainError("Pass either --stages N or --at TENSOR.")
    if loss and loss not in LOSSES and not Path(loss).is_file():
        raise OnnxTrainError(f'--loss "{loss}" is neither a file nor one of {listing(LOSSES)}.')
    settings = Settings.given(
        model=model,
        data="",
        train=train,
        lora_targets=lora_targets,
        rank=rank,
        alpha=alpha,
        seed=seed,
    )
    with Progress() as observer, located(model, subfolder, observer) as folder:
        whole = storage.load(folder.graph)
        parts = split_model(whole, stages, at or None, tied)
        quantized = any(weight.is_quantized for weight in layer_weights(whole.graph))
        adapts = quantized or lora_targets or folder.kind == "decoder"
        settings = settings.or_else(train="lora" if adapts else "all")
        judged = next((v.name for v in whole.graph.outputs if is_float(v)), None)
        loss = loss or ("cross-entropy" if judged == "logits" else "mse")
        recipe, objective = recipe_of(settings), LOSSES.get(loss, Path(loss))
        written = stage_folders.write(
            parts, Path(output), recipe.trainable, recipe.lora, seed, objective, optimizer, observer
        )
    return {"train": settings.train, "loss": loss, "optimizer": optimizer, "stages": written}


@explained
def join(stages: StrPath | Sequence[StrPath], output: StrPath) -> dict[str, Any]:
    """Make one model of trained stages: their models, their folders, or the folder of all."""
    if Path(output).exists():
        raise OnnxTrainError(f"{output} exists. Remove it, or choose another --output.")
    paths = map(Path, [stages] if isinstance(stages, str | os.PathLike) else stages)
    found = [each for path in paths for each in sorted(path.glob("stage-*/")) or [path]]
    models = [stage_folders.read(path) if path.is_dir() else storage.load(path) for path in found]
    storage.save(join_models(models), output)
    return {"model": str(output), "stages": len(models)}
