"""Fine-tuning, from a model and a data file to a folder that deploys."""

import contextlib
import dataclasses
import datetime
import functools
import math
from pathlib import Path
from typing import Any

from onnxtrain import machine
from onnxtrain.data.batches import Batches
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder
from onnxtrain.runtime.damage import damage_named
from onnxtrain.runtime.plan import MemoryPlan, make_plan, show_bytes
from onnxtrain.runtime.profile import Profiler
from onnxtrain.tasks import precision
from onnxtrain.tasks.classify.encoder import Encoder
from onnxtrain.tasks.classify.task import ClassifyTask
from onnxtrain.tasks.detect import detect
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.task import LanguageTask
from onnxtrain.tasks.model_folder import ModelFolder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.report.findings import Findings, find
from onnxtrain.tasks.report.reporter import Reporter, ReportTo
from onnxtrain.tasks.report.summary import summarise
from onnxtrain.tasks.sameness import differences, require_resumable
from onnxtrain.tasks.settings import Settings
from onnxtrain.tasks.task import Task, validate
from onnxtrain.training import checkpoints
from onnxtrain.training.loop import Loop
from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.state import State
from onnxtrain.training.strategy import Strategy


class Finetune:
    """Loads and checks everything. Nothing is written until `run`."""

    def __init__(
        self,
        settings: Settings,
        output: Path,
        observer: Observer,
        strategy: Strategy,
        *,
        resume: bool = False,
        overwrite: bool = False,
        profile: bool = False,
        report_to: ReportTo = "html",
    ) -> None:
        if resume and overwrite:
            raise OnnxTrainError("--resume keeps a run and --overwrite discards it. Pass one.")
        self._folder, self._observer, self._strategy = RunFolder(output), observer, strategy
        self._reporter = Reporter(self._folder, report_to, observer)
        self._may_exist = resume or overwrite
        self._earlier, date = strategy.from_leader(lambda: self._look_at_folder(resume))
        settings = _anchored(settings)
        source = locate(settings.model, settings.subfolder, observer.notify)
        self._graph = source.graph
        if source.graph.parent.resolve().is_relative_to(output.resolve()):
            raise OnnxTrainError(f"The model lies inside {output}. Choose another --output.")
        self._today = datetime.date.fromisoformat(date)
        with damage_named(source.graph):
            self._task = self._open_task(settings, source)
        if notice := self._task.tuning.notice():
            observer.notify(notice)
        self._settings = settings = self._task.settings
        self._train, self._valid = self._task.corpus.train, self._task.corpus.valid
        assert settings.batch_size is not None
        order = settings.seed if settings.shuffle else None
        self._batches = Batches(self._train.indices, settings.batch_size, order)
        self._steps = settings.total_steps(self._batches.per_epoch)
        self._schedule = settings.learning_rates(self._steps)
        self._profiler = Profiler(observer.profiled) if profile else None
        self._shapes = {name: list(array.shape) for name, array in self._task.parameters.items()}
        if strategy.size > 1:
            self._require_same_job_as_leader()
        strategy.adopt(self._task)
        for notice in self._task.program(training=True).notices:
            observer.notify(notice)
        self._memory = self._plan_memory()

    def plan(self) -> dict[str, Any]:
        """The settings as they apply, the trainable weights, and the first row."""
        names = self._task.tuning.weights
        applied = {
            "model": str(self._graph),
            "steps": self._steps,
            "epochs": round(self._steps / self._batches.per_epoch, 2),
            "warmup": self._schedule.warmup,
        }
        return {
            "settings": dataclasses.asdict(self._settings) | applied,
            "train_rows": len(self._train),
            "valid_rows": len(self._valid or ()),
            "trainable": {names.get(name, name): shape for name, shape in self._shapes.items()},
            "memory": dataclasses.asdict(self._memory),
            "first_row": self._task.first_row(),
        }

    def run(self) -> dict[str, Any] | None:
        """The summary, on the leading rank."""
        with contextlib.ExitStack() as stack:
            self._strategy.from_leader(lambda: self._lock(stack))
            state_bytes = self._train_all()
            # Writing copies weights, in the room that these and the optimizer's state leave.
            self._strategy.drop_gradients()
            self._strategy.from_leader(self._write)
            self._validate(self._steps)
            report = self._strategy.from_leader(lambda: self._reporter.finish(self._findings))
            memory = self._strategy.from_all([machine.peak_bytes(), state_bytes]).astype(int)
            if not self._strategy.leads:
                return None
            summary = summarise(self._folder, self._steps, *memory.T.tolist())
            if summary["peak_memory"] > (self._settings.max_memory or math.inf):
                took = show_bytes(summary["peak_memory"])
                self._observer.notify(f"The run went over --max-memory: it took {took}.")
            profile = {"profile": self._profiler.result} if self._profiler else {}
            compute = self._task.compute
            arithmetic = {"precision": compute.precision, "kernels": compute.kernels}
            return summary | arithmetic | {"report": report} | profile

    def _open_task(self, settings: Settings, source: ModelFolder) -> Task:
        is_encoder = (settings.task or detect(source)) == "classify"
        model = Encoder(source) if is_encoder else Decoder(source)
        earlier = Settings.stored_in(self._earlier) if self._earlier else None
        self._own_precision, now = precision.choose(
            settings, earlier, model.is_quantized, self._observer.notify
        )
        settings = dataclasses.replace(settings, precision=now)
        if isinstance(model, Encoder):
            return ClassifyTask(model, settings, self._observer)
        return LanguageTask(model, settings, self._today, self._observer)

    def _look_at_folder(self, resume: bool) -> tuple[dict[str, Any] | None, str]:
        """The description of the run to resume, and the run's date."""
        self._folder.require_usable(may_exist=self._may_exist)
        earlier = self._folder.describe() if resume and self._folder.exists else None
        return earlier, earlier["date"] if earlier else datetime.date.today().isoformat()

    def _lock(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._folder.locked())
        self._folder.require_usable(may_exist=self._may_exist)

    def _train_all(self) -> int:
        """Returns the bytes of this rank's weights, gradients and optimizer state."""
        strategy, every = self._strategy, self._settings.save_every
        optimizer = AdamW(strategy, self._schedule, lr_scales=self._task.lr_scales, weight_decay=0)
        state = State(strategy, optimizer)
        done = self._restore(state)
        if not done:
            self._validate(0)
        save = functools.partial(state.save, self._folder)
        loop = Loop(strategy, optimizer, self._batch, save, every)
        if self._profiler:
            around = self._profiler.around_steps(self._steps - done)
            loop = dataclasses.replace(loop, around_step=around)
        self._observer.begin("Training", self._steps, done)
        done = loop.run(done, self._steps, self._report)
        if done < self._steps:
            strategy.from_leader(self._reporter.finish)
            raise OnnxTrainError(
                f"Stopped after step {done}, which is saved. Add --resume to continue."
            )
        return state.bytes

    def _write(self) -> None:
        parameters: Any = self._task.parameters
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
        self._task.slice_to(agreed)
        if kept not in (None, plan.slice_tokens):
            self._observer.notify(
                f"Slices of {kept} tokens no longer fit in memory. With {plan.slice_tokens}, "
                "sums round a little differently than in an uninterrupted run."
            )
        if plan.recomputed:
            self._observer.notify(
                f"To stay near {show_bytes(plan.expected)}, up to {plan.recomputed} of "
                f"{plan.stages} stages run twice. A higher --max-memory would be faster."
            )
        return plan

    def _describe(self) -> dict[str, Any]:
        return {
            "settings": dataclasses.asdict(self._settings) | {"precision": self._own_precision},
            "date": self._today.isoformat(),
            "steps": self._steps,
            "base": str(self._graph),
            "fingerprints": {
                "model": self._task.fingerprint,
                "training data": self._train.fingerprint,
                "validation data": self._valid and self._valid.fingerprint,
            },
        }

    def _require_same_job_as_leader(self) -> None:
        own = self._describe()
        leaders = self._strategy.from_leader(lambda: own)
        changes = differences(leaders, own, "is {} there, and {} here")
        for name in ("steps", "epochs", "save_every"):
            if leaders["settings"][name] != own["settings"][name]:
                changes.append(f"{name.replace('_', '-')} is different")
        if changes:
            raise OnnxTrainError(
                f"Rank {self._strategy.rank} has another job than rank 0: {'; '.join(changes)}. "
                "Give every rank the same command and the same files."
            )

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
                if self._earlier:
                    checkpoints.set_aside(folder.checkpoints, notify)
                folder.clear()
                folder.begin(description, 0)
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

    def _validate(self, step: int) -> None:
        if self._valid:
            scores = validate(self._task, self._strategy, self._valid, self._observer)
            self._log({"step": step} | {f"valid_{name}": s for name, s in scores.items()})
            shown = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
            self._observer.notify(f"Validation {'after' if step else 'before'}: {shown}")

    def _findings(self) -> Findings:
        models = ModelFolder(self._graph), ModelFolder.at(self._folder.model)
        rows, held_out = self._valid or self._train, bool(self._valid)
        return find(self._settings, *models, rows, self._observer, held_out=held_out)


def _anchored(settings: Settings) -> Settings:
    """With absolute paths, so that later commands find the files from any folder."""
    paths = {"model": settings.model, "data": settings.data, "valid": settings.valid}
    found: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name, path in paths.items()
        if path not in (None, "none") and Path(str(path)).exists()
    }
    return dataclasses.replace(settings, **found)
