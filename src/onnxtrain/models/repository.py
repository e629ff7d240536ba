"""Fetching from a Hub repository the files that one model needs, all at one commit."""

import contextlib
import fnmatch
import glob
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

import huggingface_hub
from huggingface_hub import errors

from onnxtrain.data.tokenizer import NAMED_TEMPLATES
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import read_json
from onnxtrain.graph.storage import weight_places
from onnxtrain.models.convert import obstacle
from onnxtrain.models.folder import GENAI_CONFIG, LICENCES, SMALL_FILES, graph_named_in, usual_among

PATIENCE = 10.0
"""The seconds that the Hub has to list a repository, when the cache could serve instead."""
_PATIENCE_WITHOUT_CACHE = 60.0
_INDEX = "model.safetensors.index.json"


class _Index(TypedDict):
    weight_map: dict[str, str]


class _NoModelError(OnnxTrainError):
    pass


def download(
    name: str, subfolder: str | None, revision: str | None, notify: Callable[[str], None]
) -> tuple[Path, str]:
    """The model's place on disk, and its commit. Without the Hub, a whole cached copy serves."""
    cached = None
    with contextlib.suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        cached = Repository(name, revision, online=False)
    try:
        online = _opened_within(PATIENCE if cached else _PATIENCE_WITHOUT_CACHE, name, revision)
        return online.fetch_model(subfolder), online.commit
    except OnnxTrainError:
        raise
    except Exception as error:  # The client's network errors share no narrower base.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        with contextlib.suppress(FileNotFoundError, _NoModelError):
            if cached:
                place = cached.fetch_model(subfolder)
                notify(f"The Hub did not answer ({cause}), so the cached copy of {name} is used.")
                if not cached.is_listed:
                    notify("The cache has no list of its files, so it may lack some.")
                return place, cached.commit
        raise OnnxTrainError(
            f"{name} is not a local path, and cannot be fetched from the Hub: {cause}\n"
            + ("The cache has only some of its files. " if cached else "")
            + "Check the name and the network. A gated model needs `hf auth login`."
        ) from error


def _opened_within(seconds: float, name: str, revision: str | None) -> "Repository":
    """The client sets no time limit on a listing, so a thread that can be left behind makes it."""
    future = Future[Repository]()

    def work() -> None:
        try:
            future.set_result(Repository(name, revision, online=True))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future.result(seconds)


class Repository:
    def __init__(self, name: str, revision: str | None, *, online: bool) -> None:
        self._name, self._online, self.is_listed = name, online, True
        if online:
            self.commit = huggingface_hub.resolve_revision(name, revision=revision).resolved
            files = huggingface_hub.list_repo_files(name, revision=self.commit)
        else:
            options: Any = {"revision": revision, "local_files_only": True, "allow_patterns": []}
            root = Path(huggingface_hub.snapshot_download(name, **options))
            self.commit = root.name
            try:
                tree = huggingface_hub.get_cached_repo_tree(name, revision=self.commit)
                files = [each.path for each in tree]
            except errors.CachedRepoTreeNotFoundError:  # An older client filled the cache.
                present, self.is_listed = filter(Path.is_file, root.rglob("*")), False
                files = [file.relative_to(root).as_posix() for file in present]
        self._files = sorted(map(PurePosixPath, files))
        self._root = Path()

    def fetch_model(self, subfolder: str | None) -> Path:
        chosen = self._place(subfolder)
        folder = chosen.parent if chosen.suffix == ".onnx" else chosen
        self._fetch(filter(lambda path: _is_companion(path, folder), self._files))
        if graph := self._graph(chosen, folder):
            self._fetch([graph])
            # A location that is no file of the repository is refused when the model is loaded.
            self._fetch(graph.parent / file for _, file in weight_places(self._root / graph))
        elif refusal := self._obstacle(folder):
            if not any(path.parent == folder / "onnx" for path in self._graphs):
                raise refusal
            return self.fetch_model(str(folder / "onnx"))
        else:
            self._fetch(self._safetensors(folder))
        return self._root / chosen

    def _obstacle(self, folder: PurePosixPath) -> OnnxTrainError | None:
        is_described = folder / "config.json" in self._files
        return obstacle(self._root / folder, self._name) if is_described else None

    @property
    def _graphs(self) -> list[PurePosixPath]:
        return [path for path in self._files if path.suffix == ".onnx"]

    def _place(self, subfolder: str | None) -> PurePosixPath:
        suffixes = {path.suffix for path in self._files if len(path.parts) == 1}
        if subfolder or suffixes & {".onnx", ".safetensors"}:
            return PurePosixPath((subfolder or "").strip("/"))
        genai = [path.parent for path in self._files if path.name == GENAI_CONFIG]
        return self._only(genai) or PurePosixPath("onnx")

    def _graph(self, chosen: PurePosixPath, folder: PurePosixPath) -> PurePosixPath | None:
        """None stands for safetensors."""
        if chosen == folder and folder / GENAI_CONFIG in self._files:
            chosen = folder / graph_named_in(self._root / folder)
        inside = [path for path in self._graphs if path.parent == folder]
        graph = chosen if chosen != folder else self._only(usual_among(inside))
        if graph in self._files or (graph is None and self._safetensors(folder)):
            return graph
        places = sorted({str(path.parent) for path in self._graphs})
        remedy = f"Pass --subfolder, one of: {listing(places)}." if places else "Choose another."
        raise _NoModelError(f"{self._name} has no ONNX model or safetensors in {chosen}. {remedy}")

    def _safetensors(self, folder: PurePosixPath) -> list[PurePosixPath]:
        """Those that Transformers would load. A repository may hold its weights in two layouts."""
        if (whole := folder / "model.safetensors") in self._files:
            return [whole]
        if folder / _INDEX in self._files:
            index = read_json(self._root / folder / _INDEX, _Index)
            return sorted({folder / file for file in index["weight_map"].values()})
        return [p for p in self._files if p.parent == folder and p.suffix == ".safetensors"]

    def _only(self, places: list[PurePosixPath]) -> PurePosixPath | None:
        if len(places) > 1:
            raise OnnxTrainError(
                f"{self._name} holds several models. Pass --subfolder, one of: "
                f"{listing(map(str, places), 12)}."
            )
        return places[0] if places else None

    def _fetch(self, files: Iterable[PurePosixPath]) -> None:
        if wanted := sorted({*self._files}.intersection(files)):
            root = huggingface_hub.snapshot_download(
                self._name,
                revision=self.commit,
                allow_patterns=[glob.escape(str(file)) for file in wanted],
                local_files_only=not self._online,
            )
            self._root = Path(root)
            for file in wanted:  # The client may answer a broken connection with what it has.
                (self._root / file).stat()


def _is_companion(path: PurePosixPath, folder: PurePosixPath) -> bool:
    """The tokenizer may lie one folder up, and the licence anywhere above."""
    home = path.parent.parent if path.parent.name == NAMED_TEMPLATES else path.parent
    if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in LICENCES):
        return home in (folder, *folder.parents)
    return home in (folder, folder.parent) and path.suffix in SMALL_FILES
