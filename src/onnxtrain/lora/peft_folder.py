"""An adapter that PEFT saved, as the start of ours."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import onnx_ir as ir
import safetensors

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import read_json, typed
from onnxtrain.graph.storage import Array
from onnxtrain.lora.adapters import Adapter
from onnxtrain.lora.linears import Linear
from onnxtrain.lora.peft_names import CONFIG, LABELS_KEY, OTHERS_KEY, PREFIX, WEIGHTS, modules_of

_Positive = Annotated[float, msgspec.Meta(gt=0)]

_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_TYPES = {"F64": "DOUBLE", "F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16"}
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "target_parameters"),
)
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Config(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(ge=1)]
    lora_alpha: _Positive
    lora_dropout: float = 0.0
    use_rslora: bool = False
    alpha_pattern: dict[str, _Positive] | None = None
    others: list[str] = msgspec.field(default_factory=list, name=OTHERS_KEY)
    labels: list[str] = msgspec.field(default_factory=list, name=LABELS_KEY)


class PeftFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.files = path, [path / CONFIG, path / WEIGHTS]
        if missing := [file.name for file in self.files if not file.is_file()]:
            raise OnnxTrainError(
                f"{path} has no {' and no '.join(missing)}. Give the folder that PEFT's "
                "save_pretrained wrote, or that of `onnxtrain export RUN --format peft`."
            )
        stored = read_json(path / CONFIG)
        _require_plain_lora(stored, path)
        self._config = config = typed(stored, _Config, path / CONFIG)
        self.rank, self.dropout = config.r, config.lora_dropout
        self.alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)

    def adapters(self, family: str, linears: Sequence[Linear]) -> dict[str, Adapter]:
        """Every tensor of the file gets a place, or else it is an error."""
        matrices, adapters = self._matrices(), {}
        inputs = {part: linear.inputs for linear in linears for part in linear.parts}
        for module, rows in modules_of(family, inputs):
            # A task's class in Transformers puts a name such as `bert` before the encoder's own.
            names = [name for name in matrices if name == module or name.endswith(f".{module}")]
            if len(names) != 1:
                continue
            pair = matrices.pop(names[0])
            a, b = (pair.get(side, np.empty(0)) for side in "AB")
            size = max(each.stop for each in rows.values()), inputs[next(iter(rows))]
            if (a.shape, b.shape) != ((len(a), size[1]), (size[0], len(a))) or not len(a):
                raise OnnxTrainError(
                    f"{self.path}: {names[0]} has the matrices {a.shape} and {b.shape}, "
                    f"and that layer is {size}. Give the model that the adapter is for."
                )
            scale = self._scale(names[0], len(a))
            for part, own in rows.items():
                # A stack of separate adapters has zeros beside each, and comes apart again.
                used = b[own].any(0) if len(rows) > 1 and b.any() else np.ones(len(a), bool)
                if used.any():
                    start = a[used], np.ascontiguousarray(b[own][:, used])
                    adapters[part.name] = Adapter(part, size[1], len(start[0]), scale, start)
        if matrices or not adapters:
            raise OnnxTrainError(
                f"{self.path} adapts {listing(matrices, 3) or 'nothing'}, and the model has no "
                "such linear layer. Give the model that the adapter is for."
            )
        return adapters

    def start_others(self, parameters: dict[str, Array], labels: Sequence[str]) -> None:
        """Give the whole weights that a bundle trained beside its adapters their values."""
        if self._config.labels not in ([], list(labels)):
            raise OnnxTrainError(
                f"{self.path} has a head for {listing(self._config.labels)}. "
                "Give rows of those labels."
            )
        stored = self._tensors() if self._config.others else {}
        for name in self._config.others:
            if (
                name not in stored.keys() & parameters
                or parameters[name].shape != stored[name].shape
            ):
                raise OnnxTrainError(
                    f"{self.path} holds the weight {name}, which this run does not train in that "
                    "shape. Pass the bundle's --train."
                )
            parameters[name] = stored[name]

    def _scale(self, module: str, rank: int) -> float:
        config = self._config
        try:
            alpha = _for_module(module, config.alpha_pattern or {}, config.lora_alpha)
        except re.error as error:
            raise OnnxTrainError(f"{self.path}: alpha_pattern is broken ({error}).") from None
        return alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _matrices(self) -> dict[str, dict[str, Array]]:
        """By module, and by A or B."""
        matrices: dict[str, dict[str, Array]] = {}
        for name, array in self._tensors().items():
            if (found := _MATRIX.fullmatch(name.removeprefix(PREFIX))) and array.ndim == 2:
                matrices.setdefault(found[1], {})[found[2]] = array
            elif name not in self._config.others:
                raise self._not_lora(name)
        return matrices

    def _tensors(self) -> dict[str, Array]:
        """The library's loader for NumPy lacks bfloat16."""
        path, arrays = self.path / WEIGHTS, {}
        try:
            tensors = dict(safetensors.deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise OnnxTrainError(f"{path} is damaged ({error}). Restore the file.") from None
        for name, tensor in sorted(tensors.items()):
            if tensor["dtype"] not in _TYPES:
                raise self._not_lora(name)
            array = np.frombuffer(tensor["data"], ir.DataType[_TYPES[tensor["dtype"]]].numpy())
            arrays[name] = array.astype("f4").reshape(tensor["shape"])
        return arrays

    def _not_lora(self, name: str) -> OnnxTrainError:
        return OnnxTrainError(
            f"{self.path / WEIGHTS} holds {name}, which is not a LoRA matrix of a linear layer. "
            "Merge the adapter into its model with PEFT, and train that."
        )


def _for_module(module: str, patterns: Mapping[str, float], default: float) -> float:
    found = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def _require_plain_lora(config: Mapping[str, Any], path: Path) -> None:
    unusual = [key for key in _VARIANTS if config.get(key)]
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        unusual.append(str(kind))
    if (start := str(config.get("init_lora_weights"))).startswith(_CHANGE_THE_BASE):
        unusual.append(start)
    if unusual:
        raise OnnxTrainError(
            f"{path} is not plain LoRA on the model's own weights: it uses {listing(unusual)}. "
            "Merge it into its model with PEFT, and train that."
        )
