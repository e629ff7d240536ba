"""A folder of images for each class."""

import hashlib
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxtrain.data.corpus import Progress, Reading
from onnxtrain.data.image_processing import opened
from onnxtrain.data.labels import doubts_about
from onnxtrain.data.records import BadRowError, SkippedRowError
from onnxtrain.data.sources import Split, is_split
from onnxtrain.data.tally import Tally
from onnxtrain.errors import OnnxTrainError

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif"),  # These get a message of their own.
}
_OF_THE_SYSTEM = ("thumbs.db", "desktop.ini", "__macosx")


@dataclass(frozen=True)
class Picture:
    path: Path
    label: str = ""
    ids = np.zeros(1, np.int64)
    """An image counts as one token."""


class Pictures:
    """Decodes each image once, to check it. `classes`, if given, are the only labels allowed."""

    longest, has_lists, has_pairs = 1, False, False

    def __init__(
        self, folder: Path, reading: Reading, classes: Sequence[str] | None, progress: Progress
    ) -> None:
        self._rows: list[Picture] = []
        tally, digest = Tally(folder, reading.skip_bad_rows, "file"), hashlib.sha256()
        for file in files_under(folder):
            name = file.relative_to(folder)
            try:
                self._rows.append(_checked(file, name.parts[:-1], classes))
            except (BadRowError, SkippedRowError) as error:
                tally.leave_out(name.as_posix(), error)
                continue
            digest.update(name.parts[0].encode(errors="replace"))
            digest.update(hashlib.sha256(file.read_bytes()).digest())
            progress(folder, len(self))
        self.fingerprint, self.notices = digest.hexdigest(), tally.notices()
        if not self._rows:
            raise OnnxTrainError(
                f"{folder} has no images to learn from. Give a folder with a folder of images for "
                f"each class. {' '.join(self.notices)}".strip()
            )
        self.labels = list(dict.fromkeys(row.label for row in self._rows))
        self.notices += doubts_about(self.labels, folder, lists=True) if classes is None else []

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Picture:
        return self._rows[index]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def folders_of(path: Path, split: Split) -> list[Path]:
    """`train` and its like hold classes. One that holds only images is a class itself."""
    inner = [each for each in _visible(path) if any(map(Path.is_dir, _visible(each)))]
    splits = [each for each in inner if any(is_split(each.name, s) for s in typing.get_args(Split))]
    return [each for each in splits if is_split(each.name, split)][:1] if splits else [path]


def files_under(folder: Path, above: Sequence[Path] = ()) -> list[Path]:
    """In an order that no file system changes. Links are followed, but not in a circle."""
    if (real := folder.resolve()) in above:
        return []
    inside = (files_under(e, [*above, real]) if e.is_dir() else [e] for e in _visible(folder))
    return [file for files in inside for file in files]


def _visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir(), key=lambda each: each.name) if folder.is_dir() else []
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in _OF_THE_SYSTEM]


def _checked(file: Path, folders: Sequence[str], classes: Sequence[str] | None) -> Picture:
    if not is_image(file):
        raise SkippedRowError("left out, with a name that is not an image's")
    if not folders:
        raise BadRowError("it is in no class's folder. Move it into one")
    if classes is not None and folders[0] not in classes:
        raise BadRowError(f'no training row has the label "{folders[0]}". Fix it')
    opened(file)
    return Picture(file, folders[0])
