"""What a run would do, how long it would take, and how much disk it would need."""

import dataclasses
import math
import shutil
import time
from collections.abc import Callable
from typing import Any

from onnxtrain.data.corpus import Selection
from onnxtrain.jobs.planning import Plan
from onnxtrain.models.folder import companions_in
from onnxtrain.training import checkpoints
from onnxtrain.training.loop import SECONDS_BETWEEN_CHECKPOINTS
from onnxtrain.units import show_bytes

_TRAINING_SECONDS, _SCORING_SECONDS, _MOST_TRIALS = 6.0, 1.5, 16
_SAMPLED_ROWS = 500
_BYTES_A_SECOND = 3e8
"""Of writing, which a dry run cannot try."""


def previewed(plan: Plan, *, reports: bool) -> dict[str, Any]:
    """The settings as they apply, the trainable weights, the first row, the time and the disk."""
    applied = {
        "model": str(plan.source.graph),
        "steps": plan.steps,
        "epochs": round(plan.steps / plan.per_epoch, 2),
        "warmup": plan.schedule.warmup,
        "precision": plan.network.compute.precision,
    }
    names = plan.network.tuning.weights
    return {
        "settings": plan.stored_settings() | applied,
        "train_rows": len(plan.train),
        "valid_rows": len(plan.valid or ()),
        "trainable": {names.get(name, name): list(shape) for name, shape in plan.shapes.items()},
        "memory": dataclasses.asdict(plan.memory),
        "first_row": plan.task.first_row(),
    } | _needs(plan, reports)


def _needs(plan: Plan, reports: bool) -> dict[str, Any]:
    settings, steps = plan.settings, plan.steps
    plan.task.is_trial = True
    done = min(
        steps, max(checkpoints.steps_in(plan.folder.checkpoints) * bool(plan.earlier) or [0])
    )
    every = settings.eval_every or steps
    validations = (math.ceil((steps - done) / every) + (not done)) * bool(plan.valid)
    seconds = time.monotonic() - plan.began + _training_seconds(plan, done)
    shown = plan.valid or plan.train
    scoring = _scoring_pace(plan, shown)
    seconds += validations * scoring * _tokens_in(shown)
    if reports:
        pace = scoring * _tokens_in(shown) / len(shown)
        seconds += plan.task.findings_seconds(shown, pace, settings.host_memory)
    saves = math.ceil((steps - done) / settings.save_every)
    saves = max(saves, int(seconds / SECONDS_BETWEEN_CHECKPOINTS) + 1)
    saves += validations * (settings.keep == "best")
    # A new checkpoint is whole before an old one goes.
    held = min(saves, checkpoints.KEPT + 1 + (settings.keep == "best"))
    state, model = 3 * 4 * sum(map(math.prod, plan.shapes.values())), _model_bytes(plan)
    disk = held * state + model + sum(file.stat().st_size for file in plan.copies)
    path = plan.folder.path.absolute()
    free = shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
    if disk > free:
        plan.observer.notify(
            f"The run needs {show_bytes(disk)} of disk, and {show_bytes(free)} is free."
        )
    seconds += (saves * state + model) / _BYTES_A_SECOND
    return {"estimated_seconds": round(seconds, 1), "disk_bytes": disk}


def _training_seconds(plan: Plan, done: int) -> float:
    strategy, optimizer, size = plan.strategy, plan.optimizer(lr=0), plan.task.recipe.batch_size

    def rows_before(step: int) -> int:
        epochs, rest = divmod(step, plan.per_epoch)
        return epochs * len(plan.train) + rest * size

    def step(rows: list[Any]) -> None:
        strategy.step(optimizer, rows, 1)

    pace = _pace(plan, step, plan.batch, _TRAINING_SECONDS, plan.steps - done)
    epochs = (rows_before(plan.steps) - rows_before(done)) / len(plan.train)
    return pace * epochs * _tokens_in(plan.train)


def _scoring_pace(plan: Plan, rows: Selection[Any]) -> float:
    some = rows.spread(plan.task.scored_together * plan.strategy.size)
    group = [some[index] for index in range(len(some))]
    return _pace(plan, plan.strategy.score, lambda _: group, _SCORING_SECONDS, 1)


def _pace(
    plan: Plan,
    work: Callable[[list[Any]], object],
    batch: Callable[[int], list[Any]],
    budget: float,
    batches: int,
) -> float:
    """Seconds for a token. Trials grow from one row to whole batches, as far as time allows."""
    whole, size, spent = len(batch(0)), 1, 0.0
    seconds, tokens = list[float](), list[int]()
    for number in range(_MOST_TRIALS):
        rows, began = batch(number)[:size], time.perf_counter()
        work(rows)
        took = float(plan.strategy.from_all([time.perf_counter() - began]).max())
        spent += took
        if (larger := min(whole, int(size * budget / took))) >= min(whole, 2 * size) > size:
            size, seconds, tokens = larger, [], []
            continue
        seconds.append(took)
        tokens.append(sum(len(row.ids) for row in rows))
        if (spent > budget and number) or len(seconds) > batches:
            break
    warm = slice(len(seconds) > 1, None)  # The first of a size finds its memory cold.
    return sum(seconds[warm]) / sum(tokens[warm])


def _tokens_in(rows: Selection[Any]) -> float:
    some = rows.spread(_SAMPLED_ROWS)
    return sum(len(some[index].ids) for index in range(len(some))) * len(rows) / len(some)


def _model_bytes(plan: Plan) -> int:
    """Adapters come on top of the base's files, and so do weights that training makes float."""
    tuning, files = (
        plan.network.tuning,
        {*plan.task.model.files, *companions_in(plan.source.root)},
    )
    added = [
        math.prod(shape)
        for name, shape in plan.shapes.items()
        if name not in tuning.weights or tuning.weights[name] in tuning.dequantized
    ]
    return sum(file.stat().st_size for file in files) + 4 * sum(added)
