"""Filling in the defaults, once, and giving each layer the part of the settings that it reads."""

import dataclasses
import datetime
import functools
import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.data.corpus import Reading
from onnxtrain.errors import OnnxTrainError
from onnxtrain.jobs.settings import Settings, flag
from onnxtrain.lora.adapters import RunLoRA
from onnxtrain.lora.peft_folder import PeftFolder
from onnxtrain.machine import launched_ranks
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks import TASKS
from onnxtrain.tasks.detection import detected_task
from onnxtrain.tasks.task import Recipe, Task, task_named
from onnxtrain.training.schedules import Schedule

_DEFAULT_EPOCHS = 3
_WARMUP_FRACTION = 0.05
_COLUMNS = ("text_column", "label_column", "pair_column", "prompt_column", "completion_column")
_OF_SOME_TASKS = (
    *(*_COLUMNS, "chat_template", "label_smoothing", "beta"),
    *("image_size", "image_mean", "image_std"),
)


def with_adapters_own(settings: Settings, given: Collection[str]) -> Settings:
    """An adapter to go on from has its rank and alpha already. Its dropout is the default."""
    if settings.adapter is None:
        return settings
    peft = PeftFolder(Path(settings.adapter))
    for name, own in {"rank": peft.rank, "alpha": peft.alpha}.items():
        if name in given and not math.isclose(getattr(settings, name), own):
            raise OnnxTrainError(f"The {name} of {peft.path} is {own:g}. Drop {flag(name)}.")
    dropout = settings.lora_dropout if "lora_dropout" in given else peft.dropout
    settings = replace(settings, rank=peft.rank, alpha=peft.alpha, lora_dropout=dropout)
    return settings.or_else(train="lora")


def with_validation(settings: Settings, earlier: Settings | None, epoch: int | None) -> Settings:
    """`epoch` is in steps, and None if there are no rows to validate on."""
    if epoch and earlier:
        return settings.or_else(eval_every=earlier.eval_every, patience=earlier.patience)
    if epoch:
        return settings.or_else(eval_every=epoch)
    asked = {"--eval-every": settings.eval_every, "--patience": settings.patience}
    asked["--keep best"] = settings.keep == "best"
    for name in filter(asked.get, asked):
        raise OnnxTrainError(f"{name} needs rows to validate on. Pass --valid FILE, or drop it.")
    return settings


def training_task(
    settings: Settings,
    earlier: Settings | None,
    folder: ModelFolder,
    today: datetime.date,
    observer: Observer,
) -> tuple[Settings, Task[Any, Any]]:
    """`earlier` are the settings of a run that is being resumed."""
    settings = settings.or_else(task=earlier and earlier.task)
    settings, kind, model = _with_defaults(settings, folder, observer)
    obstacle = Compute.named(settings.device, "fp32").int8_obstacle
    usual = "int8" if model.is_quantized and not obstacle else "fp32"
    precision = settings.precision
    settings = settings.or_else(precision=(earlier.precision or "fp32") if earlier else usual)
    if precision is None and settings.precision == "int8" and obstacle:
        observer.notify(f"The run began in int8, and goes on in fp32: {obstacle}.")
        precision = "fp32"
    assert settings.precision and settings.batch_size
    compute = Compute.named(settings.device, precision or settings.precision)
    limits = compute.limits(settings.memory_by_device)
    recipe = replace(
        recipe_of(settings, model.family),
        label_smoothing=settings.label_smoothing,
        batch_size=settings.batch_size,
        compute=compute if launched_ranks() > 1 else compute.filling(limits),
        limits=limits,
    )
    return settings, kind(model, _reading(settings, today), recipe, observer)


def scoring_task(
    settings: Settings,
    folder: ModelFolder,
    today: datetime.date,
    observer: Observer,
    *,
    trained: bool = False,
) -> Task[Any, Any]:
    """In fp32 on the CPU: the model as it is, or with a place for what the settings `trained`."""
    stated = folder.config("config.json").get("finetuning_task")
    settings = settings.or_else(task=stated if stated in TASKS else None)
    settings, kind, model = _with_defaults(settings, folder, observer)
    recipe = recipe_of(settings, model.family) if trained else Recipe(beta=settings.beta)
    return kind(model, _reading(settings, today), recipe, observer)


def recipe_of(settings: Settings, family: str = "") -> Recipe:
    """What is trained. The model's `family` says what an adapter calls its layers."""
    lora, peft = None, settings.adapter and PeftFolder(Path(settings.adapter))
    if settings.has_lora:
        lora = RunLoRA(
            rank=settings.rank,
            alpha=settings.alpha,
            targets=settings.targets,
            dropout=settings.lora_dropout,
            given=functools.partial(peft.adapters, family) if peft else None,
        )
    return Recipe(trainable=settings.trainable, lora=lora, seed=settings.seed, beta=settings.beta)


def schedule_of(settings: Settings, steps_per_epoch: int) -> Schedule:
    assert settings.lr is not None
    steps = settings.steps or (settings.epochs or _DEFAULT_EPOCHS) * steps_per_epoch
    usual = 0 if settings.schedule == "constant" else int(steps * _WARMUP_FRACTION)
    warmup = usual if settings.warmup is None else settings.warmup
    return Schedule(settings.schedule, settings.lr, steps=steps, warmup=warmup)


def _with_defaults(
    settings: Settings, folder: ModelFolder, observer: Observer
) -> tuple[Settings, type[Task[Any, Any]], Any]:
    named = {option: getattr(settings, option) for option in _COLUMNS if getattr(settings, option)}
    data, encoding = Path(settings.data), settings.encoding
    name = settings.task or detected_task(folder, data, named, encoding, observer.notify)
    kind = task_named(name, folder)
    for option in _OF_SOME_TASKS:
        if getattr(settings, option) and option not in kind.options:
            raise OnnxTrainError(f"The task {name} has no use for {flag(option)}. Drop it.")
    if settings.chat_template:
        folder = replace(folder, chat_template=Path(settings.chat_template))
    model = kind.opens(folder)
    usual = kind.defaults(model)
    if (settings.max_length or 0) > model.longest:
        raise OnnxTrainError(
            f"--max-length is {settings.max_length}, and the model reads at most {model.longest} "
            "tokens. Lower it."
        )
    length = int(min(usual.max_length, model.longest))
    settings = settings.or_else(
        task=name,
        train=usual.train,
        batch_size=usual.batch_size,
        max_length=length,
        beta=usual.beta,
    )
    return settings.or_else(lr=usual.lora_lr if settings.has_lora else usual.lr), kind, model


def _reading(settings: Settings, today: datetime.date) -> Reading:
    names = (each.name for each in dataclasses.fields(Reading) if each.name != "today")
    return Reading(**{name: getattr(settings, name) for name in names}, today=today)
