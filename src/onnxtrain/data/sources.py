"""From what the user typed as --data to files: a path, a folder, a pattern or a Hub dataset."""

import fnmatch
import functools
import glob
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal, TypeVar

from onnxtrain.data.formats import SUFFIXES
from onnxtrain.data.repository import HUB_NAME, NotThereError, Repository, download
from onnxtrain.errors import OnnxTrainError, listing

Split = Literal["train", "valid", "test"]
_AnyPath = TypeVar("_AnyPath", bound=PurePath)

_SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev|eval", "test": "test"}
_ON_HUB = re.compile(rf"(hf://datasets/)?({HUB_NAME.pattern})(?:@([^/]+))?(?:/(.+))?")
_NOT_ROWS = ("readme", "license", "dataset_infos", "dataset_info")


def files_of(path: Path, split: Split) -> list[Path]:
    """A pattern's files, or a folder's for the split, such as `data/train-00000.parquet`."""
    if path.is_dir():
        return _for_split([*path.glob("*"), *path.glob("data/*")], split, path)
    if not is_pattern(path):
        return [path]
    if not (files := _matching(path)):
        raise OnnxTrainError(f"No file matches {path}. Check the pattern.")
    return files


def is_split(name: str, split: Split) -> bool:
    return bool(re.fullmatch(rf"(?:{_SPLITS[split]})(?:[-_.]\d.*)?", name, re.IGNORECASE))


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.escape(str(path)) != str(path)


def is_there(source: str) -> bool:
    return Path(source).exists() or bool(_matching(Path(source)))


def anchored(source: str) -> str:
    """The same files, from any working folder."""
    if is_pattern(path := Path(source)):
        return str(glob.escape(str(Path.cwd())) / path.expanduser())
    return str(path.absolute()) if path.exists() else source


def fetched(source: str, splits: Sequence[Split], notify: Callable[[str], None]) -> str:
    """A Hub dataset's place in the cache, with those splits. Any other source stays as it is."""
    if not (found := _ON_HUB.fullmatch(source)):
        return source
    is_marked, name, revision, part = found.groups()
    # A mistyped local path should not go to the network.
    if not is_marked and (Path(source.split("/")[0]).exists() or Path(name).suffix in SUFFIXES):
        return source
    choose = functools.partial(_fetch, PurePosixPath(part or ""), splits)
    return str(download(name, "dataset", revision, choose, notify)[0])


def _fetch(part: PurePosixPath, splits: Sequence[Split], repository: Repository) -> Path:
    rows = [
        file
        for file in repository.files
        if file.suffix.lower() in SUFFIXES and file.stem.lower() not in _NOT_ROWS
        if file.is_relative_to(part) or fnmatch.fnmatchcase(str(file), str(part))
    ]
    homes = {file.parent.parent if file.parent.name == "data" else file.parent for file in rows}
    if len(rows) == 1 or (rows and is_pattern(Path(part))):
        repository.fetch(rows)
        return repository.root / (rows[0] if len(rows) == 1 else part)
    if part in homes or len(homes) == 1:
        home = part if part in homes else homes.pop()
        inside = [file for file in rows if file.parent in (home, home / "data")]
        if wanted := [file for split in splits for file in _for_split(inside, split, home)]:
            repository.fetch(wanted)
            return repository.root / home
    choices = sorted(map(str, homes if len(homes) > 1 else rows))
    remedy = f"Add one of these after a slash: {listing(choices)}." if rows else "Check the name."
    raise NotThereError(
        f"{repository.name / part} on the Hub has no one set of {splits[0]} files in a format "
        f"that can be read. {remedy}"
    )


def _matching(pattern: Path) -> list[Path]:
    found = glob.glob(str(pattern.expanduser()), recursive=True)  # noqa: PTH207 (It may be absolute.)
    return sorted(filter(Path.is_file, map(Path, found)))


def _for_split(files: Iterable[_AnyPath], split: Split, folder: PurePath) -> list[_AnyPath]:
    found = sorted(f for f in files if f.suffix.lower() in SUFFIXES and is_split(f.stem, split))
    if len({(file.parent, file.suffix) for file in found}) > 1:
        names = listing(str(file.relative_to(folder)) for file in found)
        raise OnnxTrainError(f"{folder} has {names}, and it is not clear which to read. Name one.")
    return found
