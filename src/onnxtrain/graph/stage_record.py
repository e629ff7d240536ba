"""What a stage that `split` made remembers of the whole model."""

import dataclasses
import json
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.files import require_version, typed

KEY = "onnxtrain.stage"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class StageRecord:
    """Stored as JSON in the model's metadata, so fields only get added."""

    split: str
    """The same for all the stages of one split."""
    index: int
    count: int
    received: dict[str, str]
    """The inputs that the stage before gives, each with its name in the whole model."""
    activations: list[str]
    """Those of them whose gradients go back."""
    sent: list[str]
    """The outputs that are the next stage's inputs."""
    copied: list[str]
    """The weights that another stage has too."""
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, list[str]]
    """The whole model's, in order: each stored name with its readable name and aliases."""
    layers: dict[str, list[str]]
    """The whole model's linear layers, with their aliases."""

    def store(self, model: ir.Model) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        model.metadata_props[KEY] = json.dumps(content)


def record_of(model: ir.Model) -> StageRecord | None:
    if KEY not in model.metadata_props:
        return None
    origin = model.meta.get("origin") or "The model"
    try:
        content = json.loads(model.metadata_props[KEY])
        require_version(content, FORMAT_VERSION, origin)
        return typed(content, StageRecord, origin)
    except (ValueError, TypeError, AttributeError) as error:
        raise OnnxTrainError(
            f'{origin}: its metadata "{KEY}" is damaged. Split the whole model again.'
        ) from error
