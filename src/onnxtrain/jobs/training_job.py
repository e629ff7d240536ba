"""One run of `finetune`, in order: load, plan the memory, train, validate, write and report."""

import contextlib
import dataclasses
import datetime
import functools
import math
import signal
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain import machine
from onnxtrain.data.batches import Batches
from onnxtrain.data.corpus import Selection
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.report.findings import Findings
from onnxtrain.export.report.reporter import Reporter
from onnxtrain.export.report.summary import summarise
from onnxtrain.files import new_folder
from onnxtrain.jobs.comparing import (
    CORRECTED,
    require_resumable,
    require_same_job,
    was_read_otherwise,
)
from onnxtrain.jobs.resolving import schedule_of, training_task
from onnxtrain.jobs.settings import Settings
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.hub import locate
from onnxtrain.observer import Observer
from onnxtrain.runtime.invalid_models import explained_if_invalid
from onnxtrain.runtime.plan import MemoryPlan, make_plan
from onnxtrain.runtime.profile import Profiler
from onnxtrain.training import checkpoints
from onnxtrain.training.loop import Loop
from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.state import State
from onnxtrain.training.step import Strategy
from onnxtrain.units import show_bytes


class Finetuning:
    """Loads and checks everything. Nothing is written until `run`.

    `copied` names those of `data` and `valid` that are temporary files, which the run keeps.
    """

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        strategy: Strategy,
        reporter: Reporter,
        observer: Observer,
        *,
        copied: Collection[str],
        resume: bool,
        overwrite: bool,
    ) -> None:
        self._folder, self._strategy, self._reporter = folder, strategy, reporter
        self._observer, self._copied, self._may_exist = observer, copied, resume or overwrite
        self._earlier, date = strategy.from_leader(lambda: self._look_at_folder(resume))
        earlier = Settings.stored_in(self._earlier) if self._earlier else None
        settings, self._today = _anchored(settings), datetime.date.fromisoformat(date)
        self._source = source = self._locate(settings, earlier)
        if source.graph.parent.resolve().is_relative_to(folder.path.resolve()):
            raise OnnxTrainError(f"The model lies inside {folder.path}. Choose another --output.")
        with explained_if_invalid(source.graph):
            self._settings, self._task = training_task(
                settings, earlier, source, self._today, observer
            )
            self._train, self._valid = self._read_rows()
            self._network = network = self._task.network
        for notice in filter(None, [network.tuning.notice(), *network.program(True).notices]):
            observer.notify(notice)
        order = settings.seed if settings.shuffle else None
        self._batches = Batches(self._train.indices, self._task.recipe.batch_size, order)
        self._schedule = schedule_of(self._settings, self._batches.per_epoch)
        self._steps = self._schedule.steps or 0
        names = network.tuning.weights
        self._shapes = {names.get(n, n): list(a.shape) for n, a in network.parameters.items()}
        if strategy.size > 1:
            require_same_job(strategy.from_leader(self._describe), self._describe(), strategy.rank)
        strategy.adopt(self._task)
        self._memory = self._plan_memory()

    def plan(self) -> dict[str, Any]:
        """The settings as they apply, the trainable weights, and the first row."""
        applied = {
            "model": str(self._source.graph),
            "steps": self._steps,
            "epochs": round(self._steps / self._batches.per_epoch, 2),
            "warmup": self._schedule.warmup,
            "precision": self._network.compute.precision,
        }
        return {
            "settings": self._stored_settings() | applied,
            "train_rows": len(self._train),
            "valid_rows": len(self._valid or ()),
            "trainable": self._shapes,
            "memory": dataclasses.asdict(self._memory),
            "first_row": self._task.first_row(),
        }

    def run(self, profiler: Profiler | None) -> dict[str, Any] | None:
        """The summary, on the leading rank of a run that has finished."""
        strategy = self._strategy
        with contextlib.ExitStack() as stack:
            strategy.from_leader(lambda: self._lock(stack))
            if (state_bytes := self._train_all(profiler)) is None:
                return None
            # Writing copies weights, in the room that these and the optimizer's state leave.
            strategy.drop_gradients()
            self._require_finite(self._validate(self._steps))
            strategy.from_leader(self._write)
            report = strategy.from_leader(lambda: self._reporter.finish(self._findings))
            memory = strategy.from_all([machine.peak_bytes(), state_bytes]).astype(int)
            if not strategy.leads:
                return None
            summary = summarise(self._folder, self._steps, *memory.T.tolist())
        if summary["peak_memory"] > (self._settings.max_memory or math.inf):
            took = show_bytes(summary["peak_memory"])
            self._observer.notify(f"The run went over --max-memory: it took {took}.")
        compute = self._network.compute
        summary |= {"precision": compute.precision, "kernels": compute.kernels, "report": report}
        return summary | ({"profile": profiler.result} if profiler else {})

    def _look_at_folder(self, resume: bool) -> tuple[dict[str, Any] | None, str]:
        """The description of the run to resume, and the run's date."""
        self._folder.require_usable(may_exist=self._may_exist)
        earlier = self._folder.describe() if resume and self._folder.exists else None
        return earlier, earlier["date"] if earlier else datetime.date.today().isoformat()

    def _locate(self, settings: Settings, earlier: Settings | None) -> ModelFolder:
        """A resumed run stays with the commit of a Hub model that it began with."""
        model, subfolder, revision = settings.model, settings.subfolder, None
        is_same = earlier and (earlier.model, earlier.subfolder) == (model, subfolder)
        if self._earlier and is_same and not Path(model).expanduser().exists():
            graph, revision = Path(self._earlier["base"]), self._earlier.get("revision")
            if graph.exists():
                return ModelFolder(graph, revision)
        return locate(model, subfolder, self._observer.notify, revision)

    def _read_rows(self) -> tuple[Selection[Any], Selection[Any] | None]:
        try:
            return self._task.rows()
        except OnnxTrainError as error:
            if self._earlier and was_read_otherwise(self._earlier):
                raise OnnxTrainError(f"{error}\n{CORRECTED}") from error
            raise

    def _lock(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._folder.locked())
        self._folder.require_usable(may_exist=self._may_exist)

    def _train_all(self, profiler: Profiler | None) -> int | None:
        """The bytes of this rank's weights, gradients and optimizer state. None after Ctrl-C."""
        strategy, every = self._strategy, self._settings.save_every
        optimizer = AdamW(strategy, self._schedule, lr_scales=self._task.lr_scales, weight_decay=0)
        state = State(strategy, optimizer)
        if not (done := self._restore(state)):
            self._validate(0)
        loop = Loop(
            strategy, optimizer, self._batch, functools.partial(state.save, self._folder), every
        )
        if profiler:
            loop = replace(loop, around_step=profiler.around_steps(self._steps - done))
        self._observer.begin("Training", self._steps, done)
        done, stop = loop.run(done, self._steps, self._report)
        if done == self._steps:
            return state.bytes
        strategy.from_leader(self._reporter.finish)
        message = f"Stopped after step {done}, which is saved. Add --resume to continue."
        message = message if done else "Stopped before the first step was done."
        if stop != signal.SIGINT or strategy.size > 1:
            raise OnnxTrainError(message)
        self._observer.notify(message)
        return None

    def _write(self) -> None:
        parameters: Any = self._network.parameters
        if self._strategy.is_sharded:
            parameters = checkpoints.at(self._folder.checkpoints, self._steps).parameters
        with new_folder(self._folder.model) as target:
            self._task.write(parameters, target)

    def _plan_memory(self) -> MemoryPlan:
        demand, limit = self._strategy.demand(), self._settings.max_memory
        state = 3 * sum(parameter.nbytes for parameter in self._strategy.parameters.values())
        kept = self._earlier["slice_tokens"] if self._earlier else None
        plan = make_plan(demand, state, limit, kept)
        if (agreed := int(self._strategy.from_all([plan.slice_tokens]).min())) < plan.slice_tokens:
            plan = make_plan(demand, state, limit, agreed)
        plan.impose(demand)
        self._task.micro_batch_tokens = agreed
        if kept not in (None, plan.slice_tokens):
            self._observer.notify(
                f"Micro-batches of {kept} tokens no longer fit in memory. With "
                f"{plan.slice_tokens}, sums round a little differently than they would have."
            )
        if plan.recomputed:
            self._observer.notify(
                f"To stay near {show_bytes(plan.expected)}, up to {plan.recomputed} of "
                f"{plan.stages} stages run twice. A higher --max-memory would be faster."
            )
        return plan

    def _stored_settings(self) -> dict[str, Any]:
        kept = {name: str(self._folder.rows(name)) for name in self._copied}
        return dataclasses.asdict(self._settings) | kept

    def _describe(self) -> dict[str, Any]:
        return {
            "settings": self._stored_settings(),
            "date": self._today.isoformat(),
            "steps": self._steps,
            "base": str(self._source.graph),
            "revision": self._source.revision,
            "fingerprints": {
                "model": self._task.model.fingerprint,
                "training data": self._train.fingerprint,
                "validation data": self._valid and self._valid.fingerprint,
            },
        }

    def _restore(self, state: State) -> int:
        """Start the folder afresh, or take up its last checkpoint. Returns the steps done."""
        saved = None

        def open_folder() -> int:
            nonlocal saved
            folder, notify = self._folder, self._observer.notify
            description = self._describe() | {"slice_tokens": self._memory.slice_tokens}
            if self._earlier and (saved := checkpoints.latest(folder.checkpoints, notify)):
                require_resumable(folder.path, self._earlier, description, saved.step, notify)
                folder.begin(description, saved.metrics_bytes)
            else:
                if self._earlier and folder.model.exists():
                    raise OnnxTrainError(
                        f"{folder.path} has a finished model, and no whole checkpoint to go on "
                        "from. Pass --overwrite to train it anew, or choose another --output."
                    )
                if self._earlier:
                    checkpoints.set_aside(folder.checkpoints, notify)
                folder.clear()
                folder.begin(description, 0)
            for name in self._copied:
                folder.keep_rows(name, Path(getattr(self._settings, name)))
            self._reporter.begin()
            return saved.step if saved else 0

        if done := self._strategy.from_leader(open_folder):
            state.restore(saved)
            self._observer.notify(f"Resuming after step {done}.")
        return done

    def _batch(self, step: int) -> list[Any]:
        return [self._train.dataset[index] for index in self._batches[step]]

    def _report(self, record: dict[str, Any]) -> None:
        self._log(record)
        if record.get("skipped"):
            self._observer.notify(
                f"Step {record['step']} overflowed fp16, and was skipped. The loss scale is halved."
            )
        self._observer.advance(1, record)

    def _log(self, record: dict[str, Any]) -> None:
        if self._strategy.leads:
            self._reporter.log(record)

    def _validate(self, step: int) -> float | None:
        """Returns the loss, if there are rows to validate on."""
        if not self._valid:
            return None
        strategy = self._strategy
        scores = self._task.means(strategy.score, self._valid, "Validating", strategy.size)
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        self._log({"step": step} | {f"valid_{name}": score for name, score in finite.items()})
        shown = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
        self._observer.notify(f"Validation {'after' if step else 'before'}: {shown}")
        return scores["loss"]

    def _require_finite(self, loss: float | None) -> None:
        """No later step has tried the weights that the last one made."""
        if loss is None:
            shortest = min(self._batch(self._steps - 1), key=lambda row: len(row.ids))
            loss = self._strategy.score([shortest])[0]
        if not math.isfinite(loss):
            raise OnnxTrainError(
                f"The loss is {loss} after step {self._steps}, so no model was written. "
                "Train again with a lower --lr."
            )

    def _findings(self) -> Findings:
        return self._task.findings_on(self._folder.model, self._valid, self._settings.max_memory)


def _anchored(settings: Settings) -> Settings:
    """With absolute paths, so that later commands find the files from any folder."""
    paths = {"model": settings.model, "data": settings.data, "valid": settings.valid}
    found: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name, path in paths.items()
        if path not in (None, "none") and Path(str(path)).exists()
    }
    return dataclasses.replace(settings, **found)
