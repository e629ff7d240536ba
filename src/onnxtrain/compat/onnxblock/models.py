"""Blocks that finish a model, and the checkpoint of their parameters."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxtrain.compat import graphs, odtc
from onnxtrain.compat.onnxblock.blocks import Block
from onnxtrain.compat.onnxblock.context import current
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.runtime.checks import as_names

Parameters = tuple[Sequence[onnx.TensorProto], Sequence[onnx.TensorProto]]
"""The trainable ones, and the frozen ones."""

_UNBUILT = "The block has no model yet. Call it first, inside `with onnxblock.base(model)`."


class ForwardBlock(Block):
    """What `build` returns becomes the model's outputs."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().__call__(*arguments, **keywords)
        outputs = self.base.graph.output
        if [value.name for value in outputs] != as_names(result):
            described = list(map(current().described, as_names(result)))
            del outputs[:]
            outputs.extend(described)
        self._model = copy.deepcopy(self.base)
        return result

    def to_model_proto(self) -> onnx.ModelProto:
        if self._model is None:
            raise OnnxTrainError(_UNBUILT)
        return self._model


class TrainingBlock(Block):
    """The first name that `build` returns is the loss."""

    _artifacts: graphs.Artifacts | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """For a weight or an input. A weight that is never named stays a constant of the graphs."""
        vars(self).setdefault("_trains", {})[argument_name] = value

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().__call__(*arguments, **keywords)
        named = vars(self).get("_trains", {})
        trained, frozen = ([n for n in named if bool(named[n]) is each] for each in (True, False))
        self._artifacts = graphs.derive(current().loaded(), as_names(result), trained, frozen)
        return result

    def parameters(self) -> Parameters:
        built = artifacts_of(self)
        trainable, frozen = (
            [onnx.numpy_helper.from_array(array, name) for name, array in group.items()]
            for group in (built.trainable, built.frozen)
        )
        return trainable, frozen

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training graph and the evaluation graph."""
        built = artifacts_of(self)
        return ir.serde.serialize_model(built.training), ir.serde.serialize_model(built.evaluation)


def artifacts_of(block: TrainingBlock) -> graphs.Artifacts:
    if block._artifacts is None:
        raise OnnxTrainError(_UNBUILT)
    return block._artifacts


def save_checkpoint(
    parameters: Parameters, path_to_checkpoint: StrPath, nominal_checkpoint: bool = False
) -> None:
    trainable, frozen = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in group}
        for group in parameters
    )
    contents = odtc.Contents(trainable, frozen, is_nominal=nominal_checkpoint)
    odtc.write(Path(path_to_checkpoint), contents)


def load_checkpoint_to_model(path_to_checkpoint: StrPath, model: onnx.ModelProto) -> None:
    """Put the checkpoint's values into the model's initializers of the same names."""
    contents = odtc.read(Path(path_to_checkpoint))
    arrays = contents.trainable | contents.frozen
    matched = [tensor for tensor in model.graph.initializer if tensor.name in arrays]
    if misfits := [t.name for t in matched if tuple(t.dims) != arrays[t.name].shape]:
        raise OnnxTrainError(f"{path_to_checkpoint} has other shapes for {listing(misfits, 3)}.")
    if not matched:
        raise OnnxTrainError(
            f"The model has none of the weights of {path_to_checkpoint}, such as "
            f"{listing(arrays, 2)}. Pass the model that the artifacts were made from."
        )
    for tensor in matched:
        stored = arrays[tensor.name].astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        tensor.CopyFrom(onnx.numpy_helper.from_array(stored, tensor.name))
