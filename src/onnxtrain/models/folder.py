"""A model on disk: its graph, and the tokenizer and settings that ship with it."""

import functools
import hashlib
import itertools
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from onnxtrain.data.configs import read_config
from onnxtrain.data.tokenizer import NAMED_TEMPLATES, given_template
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import write_json
from onnxtrain.graph import storage

GENAI_CONFIG, GENERATION_CONFIG = "genai_config.json", "generation_config.json"
CARD, PREPROCESSOR = "README.md", "preprocessor_config.json"
LICENCES = ("LICEN[SC]E*", "licen[sc]e*", "NOTICE*", "COPYING*")
IN_SUBFOLDERS = (f"{NAMED_TEMPLATES}/*.jinja", "[0-9]_*/config.json")
"""Named chat templates, and the modules of Sentence Transformers."""
SMALL_FILES = (".json", ".jinja", ".txt", ".model")
_USUAL_GRAPHS = ("model.onnx", "decoder_model_merged.onnx")
_AnyPath = TypeVar("_AnyPath", Path, PurePosixPath)
_COMPANIONS = (
    *("config.json", GENERATION_CONFIG, GENAI_CONFIG, "chat_template.*", "tokenizer*"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *(PREPROCESSOR, "modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *(*IN_SUBFOLDERS, *LICENCES),
)


@dataclass(frozen=True)
class ModelFolder:
    graph: Path
    revision: str | None = None
    """The commit that it came from, if it is a Hub model."""
    card: Path | None = None
    chat_template: Path | None = None
    """A file that stands in for the model's own templates."""

    @classmethod
    def at(cls, path: Path) -> "ModelFolder":
        """From a folder or an .onnx file. Links stay unresolved: the Hub's lead to bare blobs."""
        path = path.absolute()
        if not path.is_dir():
            return cls(path)
        if (path / GENAI_CONFIG).exists():
            return cls(path / graph_named_in(path))
        graphs = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
        graphs = usual_among(graphs)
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

    @property
    def root(self) -> Path:
        """The folder of the tokenizer or the image processor, which may be above the graph's."""
        near = self.graph.parents[:2]
        for name, folder in itertools.product(("tokenizer.json", PREPROCESSOR), near):
            if (folder / name).exists():
                return folder
        return near[-1] if near[0].name == "onnx" else near[0]

    @functools.cached_property
    def kind(self) -> Literal["decoder", "encoder", "images"]:
        if self.config(GENAI_CONFIG):
            return "decoder"
        graph = storage.load(self.graph).graph
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        for weight in graph.initializers.values():
            weight.const_value = None  # A graph has cycles, which would hold them for a while.
        if any(str(value.name).startswith("past") for value in inputs):
            return "decoder"
        if len(inputs) == 1 and len(inputs[0].shape or ()) == 4:
            return "images"
        # Taggers and masked language models also have logits for each token.
        config = self.config("config.json")
        kinds = " ".join(config.get("architectures") or ())
        if "Masked" in kinds or "Classification" in kinds or config.get("finetuning_task") == "tag":
            return "encoder"
        logits = [value.shape for value in graph.outputs if value.name == "logits"]
        return "decoder" if logits and (logits[0] is None or len(logits[0]) == 3) else "encoder"

    def config(self, name: str) -> dict[str, Any]:
        """A JSON file that ships with the model, or nothing if it has none."""
        paths = [folder / name for folder in (self.graph.parent, self.root)]
        return next((read_config(path) for path in paths if path.exists()), {})

    @property
    def stop_ids(self) -> list[int]:
        """The tokens at which generation ends, by each configuration that a runtime may read."""
        genai = self.config(GENAI_CONFIG).get("model", {})
        configs = [genai or self.config("config.json"), self.config(GENERATION_CONFIG)]
        return list(dict.fromkeys(each for config in configs for each in stop_ids_in(config)))

    def copy_companions(self, target: Path) -> None:
        for folder in reversed(_above_in_repository(self.graph)):
            copy_files(companions_in(folder, LICENCES), folder, target)
        for folder in (self.root, self.graph.parent):
            copy_files(companions_in(folder), folder, target)
        self.replace_templates(target)

    def replace_templates(self, target: Path) -> None:
        """In a copy of the tokenizer's files. Runtimes differ in which of two they prefer."""
        if self.chat_template is None:
            return
        shutil.rmtree(target / NAMED_TEMPLATES, ignore_errors=True)
        (target / "chat_template.json").unlink(missing_ok=True)
        source = given_template(self.chat_template)
        (target / "chat_template.jinja").write_bytes(source.encode())
        config = self.config("tokenizer_config.json") | {"chat_template": source}
        write_json(target / "tokenizer_config.json", config)


def _above_in_repository(path: Path) -> list[Path]:
    """From the nearest. A Hub repository may keep its licence further up than the model."""
    inside = itertools.takewhile(lambda up: up.name != "snapshots", path.parents)
    return list(inside) if "snapshots" in path.parts else []


def card_of(path: Path) -> Path | None:
    """The model card for a model's folder or file."""
    near = [path] if path.is_dir() else [path.parent]
    near += [near[0].parent] * (near[0].name == "onnx")
    cards = (folder / CARD for folder in (*near, *_above_in_repository(path)))
    return next(filter(Path.is_file, cards), None)


def graph_named_in(folder: Path) -> PurePosixPath:
    """The decoder's file, by the folder's genai configuration."""
    decoder = read_config(path := folder / GENAI_CONFIG).get("model", {}).get("decoder", {})
    name = PurePosixPath(decoder.get("filename", "model.onnx").replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts:
        raise OnnxTrainError(f"{path} names {name}, which is outside its folder. Move it inside.")
    return name


def usual_among(graphs: list[_AnyPath]) -> list[_AnyPath]:
    """The graph that an app loads unless it is told otherwise, or else all of them."""
    usual = ([graph for graph in graphs if graph.name == name] for name in _USUAL_GRAPHS)
    return next(filter(None, usual), graphs)


def stop_ids_in(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return list(ids) if isinstance(ids, list) else [] if ids is None else [ids]


def companions_in(folder: Path, patterns: Iterable[str] = _COMPANIONS) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def copy_files(files: Iterable[Path], folder: Path, target: Path) -> None:
    for file in files:
        (copy := target / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def fingerprint(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
