"""Fine-tuning, from a model and a data file to a folder that deploys."""

import dataclasses
import datetime
from collections import ChainMap
from pathlib import Path
from typing import Any

from onnxtrain import machine
from onnxtrain.data.batches import Batches
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder
from onnxtrain.runtime.plan import MemoryPlan, make_plan, show_bytes
from onnxtrain.runtime.profile import Profiler
from onnxtrain.tasks.classify.encoder import Encoder
from onnxtrain.tasks.classify.task import ClassifyTask
from onnxtrain.tasks.detect import detect
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.language.task import LanguageTask
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
from onnxtrain.tasks.task import Task
from onnxtrain.training import checkpoints
from onnxtrain.training.loop import Loop
from onnxtrain.training.optimizers import AdamW
from onnxtrain.training.run_folder import RunFolder


class Finetune:
    """Loads and checks everything. Nothing is written until `run`."""

    def __init__(
        self,
        settings: Settings,
        output: Path,
        observer: Observer,
        *,
        resume: bool = False,
        overwrite: bool = False,
        profile: bool = False,
    ) -> None:
        if resume and overwrite:
            raise OnnxTrainError("--resume keeps a run and --overwrite discards it. Pass one.")
        self._folder, self._observer = RunFolder(output), observer
        self._may_exist = resume or overwrite
        self._folder.require_usable(may_exist=self._may_exist)
        self._earlier = self._folder.describe() if resume and self._folder.exists else None
        settings = _anchored(settings)
        source = locate(settings.model, settings.subfolder, observer.notify)
        self._graph = source.graph
        if source.graph.parent.resolve().is_relative_to(output.resolve()):
            raise OnnxTrainError(f"The model lies inside {output}. Choose another --output.")
        date = self._earlier["date"] if self._earlier else datetime.date.today().isoformat()
        self._today = datetime.date.fromisoformat(date)
        self._task: Task = (
            ClassifyTask(Encoder(source), settings, observer)
            if (settings.task or detect(source)) == "classify"
            else LanguageTask(Decoder(source), settings, self._today, observer)
        )
        if notice := self._task.tuning.notice():
            observer.notify(notice)
        self._settings = settings = self._task.settings
        self._train, self._valid = self._task.corpus.train, self._task.corpus.valid
        self._state = ChainMap(self._task.buffers, self._task.parameters)
        assert settings.batch_size is not None
        order = settings.seed if settings.shuffle else None
        self._batches = Batches(self._train.indices, settings.batch_size, order)
        self._steps = settings.total_steps(self._batches.per_epoch)
        self._schedule = settings.learning_rates(self._steps)
        self._profiler = Profiler(observer.profiled) if profile else None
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
            "trainable": {names.get(n, n): list(a.shape) for n, a in self._task.parameters.items()},
            "memory": dataclasses.asdict(self._memory),
            "first_row": self._task.first_row(),
        }

    def run(self) -> dict[str, Any]:
        folder, task, every = self._folder, self._task, self._settings.save_every
        optimizer = AdamW(task, self._schedule, lr_scales=task.lr_scales, weight_decay=0)
        with folder.locked():
            folder.require_usable(may_exist=self._may_exist)
            done = self._restore(optimizer)
            if not done:
                self._validate(0)
            loop = Loop(task, optimizer, self._schedule, self._step, self._state, folder, every)
            if self._profiler:
                around = self._profiler.around_steps(self._steps - done)
                loop = dataclasses.replace(loop, around_step=around)
            self._observer.begin("Training", self._steps, done)
            done = loop.run(done, self._steps, lambda record: self._observer.advance(1, record))
            if done < self._steps:
                raise OnnxTrainError(
                    f"Stopped after step {done}, which is saved. Add --resume to continue."
                )
            # Writing copies weights, in the room that these leave.
            del loop, optimizer
            task.gradients.clear()
            with new_folder(folder.model) as target:
                task.write(target)
            self._validate(done)
            return self._summary()

    def _plan_memory(self) -> MemoryPlan:
        demand = self._task.demand()
        state = 3 * sum(parameter.nbytes for parameter in self._task.parameters.values())
        kept = self._earlier["slice_tokens"] if self._earlier else None
        plan = make_plan(demand, state, self._settings.max_memory, kept)
        plan.impose(demand)
        self._task.slice_to(plan.slice_tokens)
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

    def _restore(self, optimizer: AdamW) -> int:
        """Start the folder afresh, or take up its last checkpoint. Returns the steps done."""
        description = {
            "settings": dataclasses.asdict(self._settings),
            "date": self._today.isoformat(),
            "steps": self._steps,
            "slice_tokens": self._memory.slice_tokens,
            "base": str(self._graph),
            "fingerprints": {
                "model": self._task.fingerprint,
                "training data": self._train.fingerprint,
                "validation data": self._valid and self._valid.fingerprint,
            },
        }
        saved = self._earlier and checkpoints.latest(
            self._folder.checkpoints, self._observer.notify
        )
        if not self._earlier or not saved:
            self._folder.clear()
            self._folder.begin(description, 0)
            return 0
        self._require_same_run(self._earlier, description, saved.step)
        saved.restore(self._state)
        optimizer.load_state_dict(saved.optimizer)
        self._folder.begin(description, saved.metrics_bytes)
        self._observer.notify(f"Resuming after step {saved.step}.")
        return saved.step

    def _require_same_run(self, earlier: dict[str, Any], now: dict[str, Any], done: int) -> None:
        changes = self._settings.differences(Settings(**earlier["settings"])) or [
            f"the {what} is different"
            for what, fingerprint in now["fingerprints"].items()
            if fingerprint != earlier["fingerprints"][what]
        ]
        if done > self._steps:
            changes.append(f"it has made {done} steps, and now asks for {self._steps}")
        if changes:
            raise OnnxTrainError(
                f"{self._folder.path} cannot be resumed: {'; '.join(changes)}. "
                "Put that back, or choose another --output."
            )
        if earlier["steps"] != self._steps and self._settings.schedule != "constant":
            self._observer.notify(
                f"The schedule now ends at step {self._steps}, not {earlier['steps']}, "
                "so the learning rate jumps."
            )

    def _step(self, step: int) -> tuple[float, int]:
        rows = [self._train.dataset[index] for index in self._batches[step]]
        return self._task.accumulate(rows, step), sum(len(row.ids) for row in rows)

    def _validate(self, step: int) -> None:
        if self._valid:
            scores = self._task.validate(self._valid)
            self._folder.log({"step": step} | {f"valid_{name}": s for name, s in scores.items()})
            shown = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
            self._observer.notify(f"Validation {'after' if step else 'before'}: {shown}")

    def _summary(self) -> dict[str, Any]:
        records = self._folder.records()
        updates = [record for record in records if "loss" in record]
        validations = [record for record in records if "valid_loss" in record] or [{}]
        before, after = validations[0], validations[-1]
        seconds = sum(update["seconds"] for update in updates)
        peak, limit = machine.peak_bytes(), self._settings.max_memory
        if limit and peak > limit:
            self._observer.notify(f"The run went over --max-memory: it took {show_bytes(peak)}.")
        return {
            "model": str(self._folder.model),
            "steps": self._steps,
            "loss": updates[-1]["loss"] if updates else None,
            **{f"{name}_before": score for name, score in before.items() if name != "step"},
            **{name: score for name, score in after.items() if name != "step"},
            "tokens_per_second": sum(update["tokens"] for update in updates) / (seconds or 1),
            "peak_memory": peak,
            **({"profile": self._profiler.result} if self._profiler else {}),
        }


def _anchored(settings: Settings) -> Settings:
    """With absolute paths, so that later commands find the files from any folder."""
    paths = {"model": settings.model, "data": settings.data, "valid": settings.valid}
    found: dict[str, Any] = {
        name: str(Path(path).absolute())
        for name, path in paths.items()
        if path not in (None, "none") and Path(str(path)).exists()
    }
    return dataclasses.replace(settings, **found)
