"""The work folder: models that are prepared once, and data made from the user's."""

import shutil
import sys

from benchmarks.inputs import texts
from benchmarks.processes import run

_MODELS = "{python} -m benchmarks.inputs.models"
# The old package imports PyTorch without declaring it.
_OLD_PACKAGES = "onnxruntime-training-cpu==1.19.2 onnx==1.16.2 numpy<2 torch==2.13.0"

_RECIPES = {
    "smol": [f"{_MODELS} smol {{target}}"],
    "smol_float": [f"{_MODELS} smol_float {{target}} {{smol}}"],
    "smol_fp32": [f"{_MODELS} smol_fp32 {{target}}"],
    "minilm": [f"{_MODELS} minilm {{target}}"],
    "resnet": [f"{_MODELS} resnet {{target}}"],
    "phi3": [f"{_MODELS} phi3 {{target}}"],
    "llama_float": [f"{_MODELS} llama_float {{target}}"],
    "llama": [f"{_MODELS} llama {{target}} {{llama_float}}"],
    "hybrid_float": [f"{_MODELS} hybrid_float {{target}}"],
    "hybrid": [f"{_MODELS} int4 {{target}} {{hybrid_float}}"],
    "experts_float": [f"{_MODELS} experts_float {{target}}"],
    "experts": [f"{_MODELS} int4 {{target}} {{experts_float}}"],
    "old_runtime": [
        "{python} -m venv {target}",
        f"{{target}}/bin/python -m pip install {_OLD_PACKAGES}",
    ],
    "old_artifacts": [
        "{old_runtime}/bin/python -m benchmarks.inputs.old_artifacts {target} {minilm}"
    ],
    "compiled": [],
}
_TEXTS = {
    "text": (texts.write_plain, "train"),
    "tenfold": (texts.write_tenfold, "train"),
    "preferences": (texts.write_preferences, "train"),
    "related": (texts.write_related, "banking"),
}
"""Each with the file that it is made from."""


class Workspace:
    """Maps the names in commands to paths. Looking one up makes what is missing."""

    def __init__(self, folder, data):
        self.folder = folder
        self._paths = {"python": sys.executable}
        self._paths |= {name: data / f"{name}.jsonl" for name in ("train", "valid")}
        self._paths["banking"] = data.parent / "banking77" / "train.csv"
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def __getitem__(self, name):
        if name not in self._paths:
            self._paths[name] = self._text(name) if name in _TEXTS else self._prepared(name)
        return self._paths[name]

    def command(self, template, target=None):
        # Splitting comes first, since paths may hold spaces.
        words = template.replace("{target}", "{{target}}").split()
        return [word.format_map(self).replace("{target}", str(target)) for word in words]

    def log(self, name):
        return self.folder / "logs" / f"{name}.txt"

    def _text(self, name):
        """Written afresh, since the data may not be that of the last run."""
        path = self.folder / f"{name}.jsonl"
        write, source = _TEXTS[name]
        write(self[source], path)
        return path

    def _prepared(self, name):
        target = self.folder / name
        ready = target / ".ready"
        if not ready.exists():
            commands = [self.command(template, target) for template in _RECIPES[name]]
            print(f"(preparing {name}) ", end="", flush=True)
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir()
            for command in commands:
                run(command, self.log(f"prepare-{name}"))
            ready.touch()
        return target
