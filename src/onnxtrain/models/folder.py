"""A model on disk: its graph, and the tokenizer and settings that ship with it."""

import hashlib
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxtrain.data.configs import read_config
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import storage

GENAI_CONFIG = "genai_config.json"
_COMPANIONS = (
    *("config.json", "generation_config.json", GENAI_CONFIG, "chat_template.*", "tokenizer*"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.*",
        "merges.txt",
        "LICENSE*",
        "NOTICE*",
    ),
)


@dataclass(frozen=True)
class ModelFolder:
    graph: Path

    @classmethod
    def at(cls, path: Path) -> "ModelFolder":
        """From a folder or an .onnx file. Links stay unresolved: the Hub's lead to bare blobs."""
        path = path.absolute()
        if not path.is_dir():
            return cls(path)
        if (path / GENAI_CONFIG).exists():
            decoder = read_config(path / GENAI_CONFIG).get("model", {}).get("decoder", {})
            return cls(path / Path(decoder.get("filename", "model.onnx")).name)
        graphs = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        graphs = [graph for graph in graphs if graph.name == "model.onnx"] or graphs
        if len(graphs) == 1:
            return cls(graphs[0])
        if graphs:
            names = listing(str(graph.relative_to(path)) for graph in graphs)
            raise OnnxTrainError(f"{path} holds several models: {names}. Give the path of one.")
        inner = sorted(str(file.parent.relative_to(path)) for file in path.rglob(GENAI_CONFIG))
        remedy = f"Pass --subfolder, one of: {listing(inner)}." if inner else "Check the path."
        raise OnnxTrainError(f"{path} holds no .onnx file and no safetensors. {remedy}")

    @property
    def tokenizer(self) -> Path:
        """The folder that holds `tokenizer.json`."""
        for folder in self.graph.parents[:2]:
            if (folder / "tokenizer.json").exists():
                return folder
        raise OnnxTrainError(
            f"There is no tokenizer.json beside {self.graph} or one folder up. "
            "Copy the tokenizer's files from the original model."
        )

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file that ships with the model, or nothing if it has none."""
        paths = [folder / name for folder in self._beside()]
        return next((read_config(path) for path in paths if path.exists()), {})

    def copy_companions(self, target: Path) -> None:
        for folder in (self.tokenizer, self.graph.parent):
            for pattern in _COMPANIONS:
                for file in filter(Path.is_file, folder.glob(pattern)):
                    shutil.copyfile(file, target / file.name)

    def _beside(self) -> list[Path]:
        """The graph's folder, and the tokenizer's if there is one."""
        try:
            return [self.graph.parent, self.tokenizer]
        except OnnxTrainError:
            return [self.graph.parent]


def fingerprint(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def is_decoder(folder: ModelFolder) -> bool:
    if (folder.graph.parent / GENAI_CONFIG).exists():
        return True
    graph = storage.load(folder.graph).graph
    for weight in graph.initializers.values():
        weight.const_value = None  # A graph has cycles, which would hold them for a while.
    if any(str(value.name).startswith("past") for value in graph.inputs):
        return True
    # A masked language model also has logits for each token, but it can see the answers.
    kinds = folder.config("config.json").get("architectures") or ()
    logits = [value.shape for value in graph.outputs if value.name == "logits"]
    per_token = bool(logits) and (logits[0] is None or len(logits[0]) == 3)
    return per_token and not any("Masked" in name for name in kinds)
