"""One run of `finetune`, in order: train and validate, write what ships, and report."""

import contextlib
import math
import signal
import typing
from dataclasses import replace
from typing import Any

from onnxtrain import machine
from onnxtrain.choices import ExportFormat
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.export.card import write_card
from onnxtrain.export.report.findings import Findings
from onnxtrain.export.report.reporter import Reporter
from onnxtrain.export.report.summary import summarise
from onnxtrain.files import new_folder
from onnxtrain.jobs.comparing import require_resumable
from onnxtrain.jobs.config_file import write_config
from onnxtrain.jobs.planning import Plan
from onnxtrain.runtime.profile import Profiler
from onnxtrain.training import checkpoints
from onnxtrain.training.checkpoints import Checkpoint
from onnxtrain.training.loop import Loop
from onnxtrain.training.state import State
from onnxtrain.training.validation import Validation
from onnxtrain.units import show_bytes


class Finetuning:
    def __init__(self, plan: Plan, reporter: Reporter) -> None:
        self._plan, self._reporter, settings = plan, reporter, plan.settings
        self._folder, self._strategy, self._observer = plan.folder, plan.strategy, plan.observer
        self._validation = Validation(settings.eval_every, settings.keep, settings.patience)

    def run(self, profiler: Profiler | None) -> dict[str, Any] | None:
        """The summary, on the leading rank of a run that has finished."""
        plan, strategy = self._plan, self._strategy
        with contextlib.ExitStack() as stack:
            strategy.from_leader(lambda: self._lock(stack))
            if (trained := self._train(profiler)) is None:
                return None
            done, state_bytes = trained
            # Writing copies weights, in the room that these and the optimizer's state leave.
            strategy.drop_gradients()
            self._validate_once(done)
            if self._validation.spared is None:
                self._require_finite(done, done)
            strategy.from_leader(lambda: self._ship(done))
            report = strategy.from_leader(lambda: self._reporter.finish(self._findings))
            memory = strategy.from_all([machine.peak_bytes(), state_bytes]).astype(int)
            if not strategy.leads:
                return None
            summary = summarise(self._folder, *memory.T.tolist())
        if summary["peak_memory"] > (plan.settings.host_memory or math.inf):
            took = show_bytes(summary["peak_memory"])
            self._observer.notify(f"The run went over --max-memory: it took {took}.")
        compute = plan.network.compute
        summary |= {"precision": compute.precision, "kernels": compute.kernels, "report": report}
        return summary | ({"profile": profiler.result} if profiler else {})

    def _lock(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._folder.locked())
        self._folder.require_usable(may_exist=self._plan.may_exist)

    def _train(self, profiler: Profiler | None) -> tuple[int, int] | None:
        """The steps made, and the bytes of this rank's training state. None after Ctrl-C."""
        plan, strategy, validation = self._plan, self._strategy, self._validation
        optimizer = plan.optimizer()
        state = State(strategy, optimizer)

        def save(step: int) -> None:
            state.save(self._folder, step, validation.spared)

        if not (done := self._restore(state)):
            self._validate_once(0)
            if validation.spared == 0:  # Training may only make it worse.
                save(0)
        every = plan.settings.save_every
        loop = Loop(strategy, optimizer, plan.batch, save, every, validation, self._validate)
        if profiler:
            loop = replace(loop, around_step=profiler.around_steps(plan.steps - done))
        self._observer.begin("Training", plan.steps, done)
        done, stop = loop.run(done, plan.steps, self._report)
        if not stop:
            if done < plan.steps:
                self._observer.notify(
                    f"Stopping early, at step {done} of {plan.steps}: the validation loss has not "
                    f"improved since step {validation.best}."
                )
            return done, state.bytes
        strategy.from_leader(self._reporter.finish)
        message = f"Stopped after step {done}, which is saved. Add --resume to continue."
        message = message if done else "Stopped before the first step was done."
        if stop != signal.SIGINT or strategy.size > 1:
            raise OnnxTrainError(message)
        self._observer.notify(message)
        return None

    def _restore(self, state: State) -> int:
        """Start the folder afresh, or take up its last checkpoint. Returns the steps done."""
        saved = None

        def open_folder() -> tuple[int, list[dict[str, Any]]]:
            nonlocal saved
            saved = self._open_folder()
            return saved.step if saved else 0, [
                r for r in self._folder.records() if "loss" not in r
            ]

        done, validations = self._strategy.from_leader(open_folder)
        self._validation.note(validations)
        if done:
            state.restore(saved)
            self._observer.remark = self._remark()
            self._observer.notify(f"Resuming after step {done}.")
        return done

    def _open_folder(self) -> Checkpoint | None:
        plan, folder, notify = self._plan, self._folder, self._observer.notify
        description: dict[str, Any] = plan.describe() | {"slice_tokens": plan.memory.slice_tokens}
        saved = checkpoints.latest(folder.checkpoints, notify) if plan.earlier else None
        if plan.earlier and saved:
            require_resumable(folder.path, plan.earlier, description, saved.step, notify)
        else:
            if plan.earlier and folder.model.exists():
                raise OnnxTrainError(
                    f"{folder.path} has a finished model, and no whole checkpoint to go on "
                    "from. Pass --overwrite to train it anew, or choose another --output."
                )
            if plan.earlier:
                checkpoints.set_aside(folder.checkpoints, notify)
            folder.clear()
            patterns = [*(f"{name}*" for name in typing.get_args(ExportFormat)), "step-*"]
            if stale := sorted(each.name for name in patterns for each in folder.path.glob(name)):
                notify(f"{folder.path} still has exports of the run before: {listing(stale)}.")
        folder.begin(description, saved.metrics_bytes if saved else 0)
        for source, target in plan.copies.items():
            folder.keep(source, target)
        length = {} if plan.settings.steps else {"epochs": plan.steps // plan.per_epoch}
        pinned = {"revision": plan.source.revision}
        write_config(folder.config, description["settings"] | length | pinned)
        self._reporter.begin()
        return saved

    def _report(self, record: dict[str, Any]) -> None:
        if self._strategy.leads:
            self._reporter.log(record)
        if "valid_loss" in record:
            self._tell_scores(record)
            return
        if record.get("skipped"):
            self._observer.notify(
                f"Step {record['step']} overflowed fp16, and was skipped. The loss scale is halved."
            )
        self._observer.advance(1, record)

    def _validate(self, step: int) -> dict[str, Any]:
        plan, strategy = self._plan, self._strategy
        assert plan.valid
        with self._observer.aside():
            scores = plan.task.validate(strategy, plan.valid)
        finite = {name: score if math.isfinite(score) else None for name, score in scores.items()}
        return {"step": step} | {f"valid_{name}": score for name, score in finite.items()}

    def _validate_once(self, step: int) -> None:
        if self._plan.valid and step not in self._validation.losses:
            self._validation.note([record := self._validate(step)])
            self._report(record)

    def _tell_scores(self, record: dict[str, Any]) -> None:
        scores = {label: math.nan if score is None else score for label, score in record.items()}
        step = scores.pop("step")
        shown = ", ".join(f"{label} {score:.4f}" for label, score in scores.items())
        shown = shown.replace("valid_", "").replace("_", " ")
        when = {0: "before", self._plan.steps: "after"}.get(record["step"], f"at step {step}")
        is_best = step and step == self._validation.best
        self._observer.notify(
            f"Validation {when}: {shown}{' (the best so far)' if is_best else ''}"
        )
        self._observer.remark = self._remark()

    def _remark(self) -> str:
        losses, best = self._validation.losses, self._validation.best
        if best is None:
            return ""
        lowest = f" (best {losses[best]:.3f} at {best})" if best != max(losses) else ""
        return f"valid {losses[max(losses)]:.3f}{lowest}"

    def _require_finite(self, step: int, done: int) -> None:
        """No later step has tried the weights that the last one made."""
        if (loss := self._validation.losses.get(step)) is None:
            shortest = min(self._plan.batch(done - 1), key=lambda row: len(row.ids))
            loss = self._strategy.score([shortest])[0]
        if not math.isfinite(loss):
            raise OnnxTrainError(
                f"The loss is not finite after step {step}, so no model was written. "
                "Train again with a lower --lr."
            )

    def _ship(self, done: int) -> None:
        plan, validation, notify = self._plan, self._validation, self._observer.notify
        step, parameters = done, typing.cast(Any, plan.network.parameters)
        is_elsewhere = validation.spared not in (None, done)
        if is_elsewhere or self._strategy.is_sharded:
            wanted = validation.ranked if is_elsewhere else [done]
            if not (
                checkpoint := checkpoints.first_whole(self._folder.checkpoints, wanted, notify)
            ):
                raise OnnxTrainError(f"{self._folder.path} has no whole checkpoint to ship.")
            step, parameters = checkpoint.step, checkpoint.parameters
        if validation.spared is not None:
            self._require_finite(step, done)
        with new_folder(self._folder.model) as target:
            plan.task.write(parameters, target)
            write_card(target, self._folder, step)
        self._folder.finish(step)
        self._tell_choice(step)
        if (loss := validation.losses.get(step)) is not None:
            plan.task.check_deployed(self._folder.model, loss, plan.settings.host_memory)

    def _tell_choice(self, step: int) -> None:
        losses, best, notify = self._validation.losses, self._validation.best, self._observer.notify
        if self._validation.spared is not None:
            lost = f" Step {best} was better, but its checkpoint is gone." if step != best else ""
            untrained = "" if step else " No step improved on the model that the run began with."
            notify(f"Shipping step {step}: validation loss {losses[step]:.4f}.{lost}{untrained}")
        elif best is not None and losses[best] < losses[step]:
            notify(
                f"Shipping the last step, though the validation loss was lower at step {best}: "
                f"{losses[best]:.4f} against {losses[step]:.4f}. --keep best ships the lowest."
            )

    def _findings(self) -> Findings:
        plan = self._plan
        return plan.task.findings_on(self._folder.model, plan.valid, plan.settings.host_memory)
