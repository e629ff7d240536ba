"""Fine-tuning a language model, from its folder and a data file to a folder that deploys."""

import dataclasses
import datetime
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import new_folder
from onnxtrain.tasks.hub import locate
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.corpus import Corpus, mean_loss
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.observer import Observer
from onnxtrain.tasks.settings import Settings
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
    ) -> None:
        if resume and overwrite:
            raise OnnxTrainError("--resume keeps a run and --overwrite discards it. Pass one.")
        self._folder, self._observer = RunFolder(output), observer
        self._may_exist = resume or overwrite
        self._folder.require_usable(may_exist=self._may_exist)
        self._earlier = self._folder.describe() if resume and self._folder.exists else None
        self._settings = settings = _anchored(settings)
        self._decoder = Decoder(locate(settings.model, settings.subfolder, observer.notify))
        if self._decoder.folder.graph.parent.resolve().is_relative_to(output.resolve()):
            raise OnnxTrainError(f"The model lies inside {output}. Choose another --output.")
        self._model = CausalLM(self._decoder, settings.trainable, settings.lora, seed=settings.seed)
        if notice := self._model.tuning.notice():
            observer.notify(notice)
        if because := self._model.padded_because:
            observer.notify(f"Rows are computed with their padding, which is slower: {because}.")
        date = self._earlier["date"] if self._earlier else datetime.date.today().isoformat()
        self._today = datetime.date.fromisoformat(date)
        self._corpus = Corpus(
            settings, self._decoder, self._model.vocabulary, self._today, observer
        )
        order = settings.seed if settings.shuffle else None
        self._batches = Batches(self._corpus.train.indices, settings.batch_size, order)
        self._valid = self._corpus.valid
        self._steps = settings.total_steps(self._batches.per_epoch)
        self._schedule = settings.learning_rates(self._steps)

    def plan(self) -> dict[str, Any]:
        """The settings as they apply, the trainable weights, and the first row."""
        row, tokenizer = self._corpus.train[0], self._corpus.tokenizer
        runs = np.split(np.arange(len(row.ids)), np.flatnonzero(np.diff(row.supervised)) + 1)
        names = self._model.tuning.weights
        return {
            "settings": dataclasses.asdict(self._settings)
            | {
                "model": str(self._decoder.folder.graph),
                "steps": self._steps,
                "epochs": round(self._steps / self._batches.per_epoch, 2),
                "warmup": self._schedule.warmup,
                "max_length": self._corpus.max_length,
            },
            "train_rows": len(self._corpus.train),
            "valid_rows": len(self._valid or ()),
            "trainable": {
                names.get(n, n): list(a.shape) for n, a in self._model.parameters.items()
            },
            "first_row": {"ids": row.ids.tolist(), "supervised": row.supervised.tolist()},
            "first_row_text": [
                {
                    "text": tokenizer.decode(row.ids[run].tolist()),
                    "supervised": bool(row.supervised[run[0]]),
                }
                for run in runs
            ],
        }

    def run(self) -> dict[str, Any]:
        folder, model = self._folder, self._model
        optimizer = AdamW(model, self._schedule, weight_decay=0)
        with folder.locked():
            folder.require_usable(may_exist=self._may_exist)
            done = self._restore(optimizer)
            if not done:
                self._validate(0)
            loop = Loop(
                model, optimizer, self._schedule, self._step, folder, self._settings.save_every
            )
            self._observer.begin("Training", self._steps, done)
            done = loop.run(done, self._steps, lambda record: self._observer.advance(1, record))
            if done < self._steps:
                raise OnnxTrainError(
                    f"Stopped after step {done}, which is saved. Add --resume to continue."
                )
            with new_folder(folder.model) as target:
                self._decoder.write(
                    model.tuning.deployed(model.parameters), target, model.vocabulary
                )
            self._validate(done)
            return self._summary()

    def _restore(self, optimizer: AdamW) -> int:
        """Start the folder afresh, or take up its last checkpoint. Returns the steps done."""
        description = {
            "task": "causal-lm",
            "settings": dataclasses.asdict(self._settings),
            "date": self._today.isoformat(),
            "steps": self._steps,
            "base": str(self._decoder.folder.graph),
            "fingerprints": {
                "model": self._decoder.fingerprint,
                "training data": self._corpus.train.fingerprint,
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
        saved.restore(self._model.parameters)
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
        rows = [self._corpus.train.dataset[index] for index in self._batches[step]]
        loss = self._model.accumulate(rows, self._settings.label_smoothing)
        return loss, sum(len(row.ids) for row in rows)

    def _validate(self, step: int) -> None:
        if self._valid:
            loss = mean_loss(self._model, self._valid, "Validating", self._observer)
            self._folder.log({"step": step, "valid_loss": loss})
            self._observer.notify(f"Validation loss {'after' if step else 'before'}: {loss:.4f}")

    def _summary(self) -> dict[str, Any]:
        records = self._folder.records()
        updates = [record for record in records if "loss" in record]
        losses = [record["valid_loss"] for record in records if "valid_loss" in record] or [None]
        seconds = sum(update["seconds"] for update in updates)
        return {
            "model": str(self._folder.model),
            "steps": self._steps,
            "loss": updates[-1]["loss"] if updates else None,
            "valid_loss_before": losses[0],
            "valid_loss": losses[-1],
            "tokens_per_second": sum(update["tokens"] for update in updates) / (seconds or 1),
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
