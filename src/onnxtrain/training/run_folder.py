"""The folder of one run: its description, log, checkpoints and deployable model."""

import contextlib
import datetime
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import filelock

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import (
    NewerFormatError,
    new_file,
    read_versioned,
    remove,
    require_room_for_names,
    typed,
    write_json,
)

FORMAT_VERSION = 4
"""Later versions add keys. From 2 rows may be read differently, and 3 records what shipped.
From 4 `max_memory` may have a figure for each device."""
_KEPT_INPUTS = {
    "data": "rows/data.jsonl",
    "valid": "rows/valid.jsonl",
    "chat_template": "inputs/chat_template.jinja",
    "adapter": "inputs/adapter",
}


class _Description(TypedDict):
    settings: dict[str, Any]
    date: datetime.date
    steps: int
    base: str
    fingerprints: dict[str, str | None]
    slice_tokens: int
    revision: NotRequired[str | None]
    card: NotRequired[str | None]
    shipped_step: NotRequired[int]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.report = path / "report.html"
        self.config = path / "config.toml"
        self.events = path / "tensorboard"
        self._description = path / "run.json"
        self._metrics = path / "metrics.jsonl"

    def copy_of(self, option: str) -> Path:
        """Where the run keeps what an option named, if it will need that again."""
        return self.path.absolute() / _KEPT_INPUTS[option]

    def copies_in(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """The options that name one of the run's copies. Those move along with the run."""
        return {
            option: str(self.copy_of(option))
            for option, place in _KEPT_INPUTS.items()
            if Path(settings.get(option) or "").match(place) and self.copy_of(option).exists()
        }

    @property
    def shipped_step(self) -> int | None:
        """The step that the model holds. None until the run has finished."""
        description = self.describe()
        if not self.model.exists():
            return None
        if description["format_version"] >= 3:
            return description.get("shipped_step")
        last = max((record["step"] for record in self.records()), default=0)
        return last if last == description["steps"] else None

    @property
    def exists(self) -> bool:
        return self._description.exists()

    def describe(self) -> dict[str, Any]:
        if not self.exists:
            raise OnnxTrainError(
                f"{self.path} is not a run: it has no run.json. Give the --output of a finetune."
            )
        description = read_versioned(self._description, FORMAT_VERSION)
        typed(description, _Description, self._description)
        return description

    def require_usable(self, *, may_exist: bool) -> None:
        require_room_for_names(self.path)
        if self.exists:
            self._require_our_own()
        if self.exists and not may_exist:
            raise OnnxTrainError(
                f"{self.path} already holds a run. Pass --resume to continue it or --overwrite "
                "to replace it, or choose another --output."
            )
        if not self.exists and not is_vacant(self.path):
            raise OnnxTrainError(
                f"{self.path} is neither empty nor a run. Choose a new or empty --output."
            )

    def _require_our_own(self) -> None:
        try:
            self.describe()
        except NewerFormatError:
            raise
        except OnnxTrainError as error:
            raise OnnxTrainError(
                f"{error}\n{self.path} may be another program's, so it is left as it is. "
                "Choose another --output, or remove the folder yourself."
            ) from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise OnnxTrainError(
                f"Another run is using {self.path}. Wait for it, or choose another --output."
            ) from None
        with lock:
            yield

    def clear(self) -> None:
        for folder in (self.model, self.checkpoints, self.events):
            if folder.exists():
                remove(folder)
        self.report.unlink(missing_ok=True)

    def begin(self, description: dict[str, Any], metrics_bytes: int) -> None:
        """Record the run, and drop from the log whatever came after the checkpoint."""
        write_json(self._description, {"format_version": FORMAT_VERSION, **description})
        self._metrics.touch()
        os.truncate(self._metrics, min(metrics_bytes, self._metrics.stat().st_size))

    def finish(self, shipped_step: int) -> None:
        write_json(self._description, self.describe() | {"shipped_step": shipped_step})

    def keep(self, source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as original, new_file(target) as file:
            shutil.copyfileobj(original, file)

    def log(self, record: dict[str, Any]) -> None:
        with self._metrics.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")

    def records(self) -> list[dict[str, Any]]:
        records = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            with contextlib.suppress(ValueError):  # A line may have been cut by hand.
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and "step" in record]

    def settle_log(self) -> int:
        """Put the log on the disk, and return its length."""
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()


def is_vacant(path: Path) -> bool:
    """Whether the path is free, or a folder with nothing but hidden files."""
    return not path.exists() or (path.is_dir() and not any(path.glob("[!.]*")))
