"""All that comes before a run's first step: load the model, read the rows, and plan the memory."""

import dataclasses
import datetime
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxtrain.data.batches import Batches
from onnxtrain.data.corpus import Selection
from onnxtrain.data.sources import anchored
from onnxtrain.errors import OnnxTrainError
from onnxtrain.jobs.comparing import CORRECTED, require_same_job, was_read_otherwise
from onnxtrain.jobs.resolving import schedule_of, training_task, with_validation
from onnxtrain.jobs.settings import Settings
from onnxtrain.lora.peft_folder import PeftFolder
from onnxtrain.models.folder import ModelFolder, fingerprint
from onnxtrain.models.hub import locate
from onnxtrain.observer import Observer
from onnxtrain.runtime.device_plan import DevicePlan, budgets_of, relieved
from onnxtrain.runtime.invalid_models import explained_if_invalid
from onnxtrain.runtime.plan import MemoryPlan, make_plan
from onnxtrain.tasks.head_task import HeadTask
from onnxtrain.training.optimizers import AdamW, spare_from_decay
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.step import Strategy
from onnxtrain.units import show_bytes

_USEFUL_TOKENS = 256
"""A GPU keeps room for micro-batches of this size."""


class Plan:
    """Loads and checks everything, and writes nothing.

    `copied` names those of `data` and `valid` that are temporary files, which the run keeps.
    """

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        strategy: Strategy,
        observer: Observer,
        *,
        copied: Collection[str],
        resume: bool,
        overwrite: bool,
    ) -> None:
        self.began, self.may_exist = time.monotonic(), resume or overwrite
        self.folder, self.strategy, self.observer = folder, strategy, observer
        self.earlier, date = strategy.from_leader(lambda: self._look_at_folder(resume))
        """The description of the run that is being resumed."""
        earlier = Settings.stored_in(self.earlier) if self.earlier else None
        settings, self._today = _anchored(settings), datetime.date.fromisoformat(date)
        self._copied = [*copied, *(n for n in ("chat_template", "adapter") if getattr(settings, n))]
        self.source = source = self._locate(settings, earlier)
        if source.graph.parent.resolve().is_relative_to(folder.path.resolve()):
            raise OnnxTrainError(f"The model lies inside {folder.path}. Choose another --output.")
        with explained_if_invalid(source.graph):
            settings, self.task = training_task(settings, earlier, source, self._today, observer)
            self.train, self.valid = self._read_rows()
            self.network = network = self.task.network
        if settings.adapter:
            labels = self.task.head.classes if isinstance(self.task, HeadTask) else ()
            PeftFolder(Path(settings.adapter)).start_others(network.parameters, labels)
        self._limits = self.task.recipe.limits
        if network.compute.room:
            self._fit_stages()
        for notice in filter(None, [network.tuning.notice(), *network.program(True).notices]):
            observer.notify(notice)
        order = settings.seed if settings.shuffle else None
        self._batches = Batches(self.train.indices, self.task.recipe.batch_size, order)
        self.per_epoch = self._batches.per_epoch
        self.settings = with_validation(settings, earlier, self.per_epoch if self.valid else None)
        self.schedule = schedule_of(self.settings, self.per_epoch)
        self.steps = self.schedule.steps or 0
        self.shapes = {name: array.shape for name, array in network.parameters.items()}
        """Of the whole parameters, which a rank may later hold only a part of."""
        if strategy.size > 1:
            require_same_job(strategy.from_leader(self.describe), self.describe(), strategy.rank)
        strategy.adopt(self.task)
        self.memory = self._plan_memory()
        if not strategy.exchanges:
            network.stay_on_devices()

    def batch(self, step: int) -> list[Any]:
        return [self.train.dataset[index] for index in self._batches[step]]

    def optimizer(self, lr: float | None = None) -> AdamW:
        """As in Transformers' `Trainer`, biases and norms do not decay."""
        optimizer = AdamW(
            self.strategy,
            self.schedule if lr is None else lr,
            lr_scales=self.task.lr_scales,
            weight_decay=self.settings.weight_decay,
        )
        vectors = {n for n, shape in self.shapes.items() if math.prod(shape) in (1, *shape)}
        adapters = {n for a in self.network.tuning.adapters.values() for n in (a.a, a.b)}
        spare_from_decay(optimizer, vectors - adapters if self.settings.weight_decay else ())
        return optimizer

    @property
    def copies(self) -> dict[Path, Path]:
        """The files that the run keeps, each with the place of its copy."""
        copies: dict[Path, Path] = {}
        for name in self._copied:
            source, target = Path(getattr(self.settings, name)), self.folder.copy_of(name)
            files = PeftFolder(source).files if name == "adapter" else [source]
            copies |= {file: target / file.relative_to(source) for file in files}
        return copies

    def stored_settings(self) -> dict[str, Any]:
        kept = {name: str(self.folder.copy_of(name)) for name in self._copied}
        return dataclasses.asdict(self.settings) | kept

    def describe(self) -> dict[str, Any]:
        template, adapter = self.settings.chat_template, self.settings.adapter
        return {
            "settings": self.stored_settings(),
            "date": self._today.isoformat(),
            "steps": self.steps,
            "base": str(self.source.graph),
            "revision": self.source.revision,
            "card": self.source.card and str(self.source.card),
            "fingerprints": {
                "model": self.task.model.fingerprint,
                "chat template": template and fingerprint([Path(template)]),
                "adapter": adapter and fingerprint(PeftFolder(Path(adapter)).files),
                "training data": self.train.fingerprint,
                "validation data": self.valid and self.valid.fingerprint,
            },
        }

    def _look_at_folder(self, resume: bool) -> tuple[dict[str, Any] | None, str]:
        """The description of the run to resume, and the run's date."""
        self.folder.require_usable(may_exist=self.may_exist)
        earlier = self.folder.describe() if resume and self.folder.exists else None
        return earlier, earlier["date"] if earlier else datetime.date.today().isoformat()

    def _locate(self, settings: Settings, earlier: Settings | None) -> ModelFolder:
        """A resumed run stays with the commit of a Hub model that it began with."""
        model, subfolder, revision = settings.model, settings.subfolder, settings.revision
        is_same = earlier and (earlier.model, earlier.subfolder) == (model, subfolder)
        is_same = is_same and earlier and revision in (None, earlier.revision)
        if self.earlier and is_same and not Path(model).expanduser().exists():
            graph, revision = Path(self.earlier["base"]), self.earlier.get("revision")
            if graph.exists():
                card = self.earlier.get("card")
                return ModelFolder(graph, revision, Path(card) if card else None)
        return locate(model, subfolder, self.observer.notify, revision)

    def _read_rows(self) -> tuple[Selection[Any], Selection[Any] | None]:
        try:
            return self.task.rows()
        except OnnxTrainError as error:
            if self.earlier and was_read_otherwise(self.earlier):
                raise OnnxTrainError(f"{error}\n{CORRECTED}") from error
            raise

    def _fit_stages(self) -> None:
        """The GPUs have taken the weights that fit. They give some up, until activations do too."""
        task, network = self.task, self.network
        extents = task.largest(_USEFUL_TOKENS)
        while compute := relieved(
            network.compute, budgets_of(self._limits, task.footprint(True)), extents, _USEFUL_TOKENS
        ):
            network.move(compute)
        counts = Counter(stage.device for stage in network.program(True).stages)
        parts = (f"{device} {counts[device]}" for device in network.compute.devices)
        self.observer.notify(f"Of {counts.total()} stages, each device has: {', '.join(parts)}.")

    def _plan_memory(self) -> MemoryPlan:
        demand, limit = self.strategy.demand(), self.settings.host_memory
        budgets = budgets_of(self._limits, demand.footprint)
        state = 3 * sum(parameter.nbytes for parameter in self.strategy.parameters.values())
        kept = self.earlier["slice_tokens"] if self.earlier else None
        plan = make_plan(demand, state, limit, kept, budgets)
        if (agreed := int(self.strategy.from_all([plan.slice_tokens]).min())) < plan.slice_tokens:
            plan = make_plan(demand, state, limit, agreed, budgets)
        plan.impose(demand, budgets)
        self.task.micro_batch_tokens = agreed
        if kept not in (None, plan.slice_tokens):
            self.observer.notify(
                f"Micro-batches of {kept} tokens no longer fit in memory. With "
                f"{plan.slice_tokens}, sums round a little differently than they would have."
            )
        parts: dict[str, MemoryPlan | DevicePlan] = {f" on {n}": p for n, p in plan.devices.items()}
        for where, part in {"": plan, **parts}.items():
            if part.recomputed:
                self.observer.notify(
                    f"To stay near {show_bytes(part.expected)}{where}, up to {part.recomputed} of "
                    f"{part.stages} stages run twice. A higher --max-memory would be faster."
                )
        return plan


def _anchored(settings: Settings) -> Settings:
    """With absolute paths, so that later commands find the files from any folder."""
    paths = {
        name: getattr(settings, name) for name in ("data", "valid", "chat_template", "adapter")
    }
    found: dict[str, Any] = {n: anchored(p) for n, p in paths.items() if p not in (None, "none")}
    if (model := Path(settings.model)).exists():
        found["model"] = str(model.absolute())
    return replace(settings, **found)
