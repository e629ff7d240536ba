"""Choosing among a Hub repository's files those that one model needs."""

import fnmatch
from pathlib import Path, PurePosixPath
from typing import TypedDict

from onnxtrain.data.repository import NotThereError, Repository
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import read_json
from onnxtrain.graph.storage import weight_places
from onnxtrain.models.convert import obstacle
from onnxtrain.models.folder import (
    CARD,
    GENAI_CONFIG,
    IN_SUBFOLDERS,
    LICENCES,
    SMALL_FILES,
    graph_named_in,
    usual_among,
)

_INDEX = "model.safetensors.index.json"


class _Index(TypedDict):
    weight_map: dict[str, str]


class ModelFiles:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._name, self._files = repository, repository.name, repository.files

    def fetch(self, subfolder: str | None) -> Path:
        chosen = self._place(subfolder)
        folder = chosen.parent if chosen.suffix == ".onnx" else chosen
        self._repository.fetch(filter(lambda path: _is_companion(path, folder), self._files))
        if graph := self._graph(chosen, folder):
            self._repository.fetch([graph])
            # A location that is no file of the repository is refused when the model is loaded.
            self._repository.fetch(
                graph.parent / file for _, file in weight_places(self._repository.root / graph)
            )
        elif refusal := self._obstacle(folder):
            if not any(path.parent == folder / "onnx" for path in self._graphs):
                raise refusal
            return self.fetch(str(folder / "onnx"))
        else:
            self._repository.fetch(self._safetensors(folder))
        return self._repository.root / chosen

    def _obstacle(self, folder: PurePosixPath) -> OnnxTrainError | None:
        is_described = folder / "config.json" in self._files
        return obstacle(self._repository.root / folder, self._name) if is_described else None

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
            chosen = folder / graph_named_in(self._repository.root / folder)
        inside = [path for path in self._graphs if path.parent == folder]
        graph = chosen if chosen != folder else self._only(usual_among(inside))
        if graph in self._files or (graph is None and self._safetensors(folder)):
            return graph
        places = sorted({str(path.parent) for path in self._graphs})
        remedy = f"Pass --subfolder, one of: {listing(places)}." if places else "Choose another."
        raise NotThereError(f"{self._name} has no ONNX model or safetensors in {chosen}. {remedy}")

    def _safetensors(self, folder: PurePosixPath) -> list[PurePosixPath]:
        """Those that Transformers would load. A repository may hold its weights in two layouts."""
        if (whole := folder / "model.safetensors") in self._files:
            return [whole]
        if folder / _INDEX in self._files:
            index = read_json(self._repository.root / folder / _INDEX, _Index)
            return sorted({folder / file for file in index["weight_map"].values()})
        return [p for p in self._files if p.parent == folder and p.suffix == ".safetensors"]

    def _only(self, places: list[PurePosixPath]) -> PurePosixPath | None:
        if len(places) > 1:
            raise OnnxTrainError(
                f"{self._name} holds several models. Pass --subfolder, one of: "
                f"{listing(map(str, places), 12)}."
            )
        return places[0] if places else None


def _is_companion(path: PurePosixPath, folder: PurePosixPath) -> bool:
    """The tokenizer may lie one folder up, and the licence and the card anywhere above."""
    home = path.parent.parent if any(map(path.match, IN_SUBFOLDERS)) else path.parent
    if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in (*LICENCES, CARD)):
        return home in (folder, *folder.parents)
    return home in (folder, folder.parent) and path.suffix in SMALL_FILES
