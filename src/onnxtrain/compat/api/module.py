"""The old `Module`, whose call runs both passes, with the two passes apart as well."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnxruntime

from onnxtrain.arrays import Feeds, clear, flat_zeros
from onnxtrain.compat.api.programs import compile_for, deployed
from onnxtrain.compat.api.source import read_source
from onnxtrain.compat.api.state import CheckpointState, Store, store_of
from onnxtrain.compat.graphs import STAMP, describe_outputs
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.graph import storage
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.runtime.checks import Names, as_names, checked_inputs, differentiable
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.mode import Mode
from onnxtrain.runtime.program import Keep
from onnxtrain.runtime.saved import Saved


class Module:
    """`session_options` is accepted and not used, since each stage has options of its own.

    Attributes:
        input_gradients: From the last call in training mode, for the inputs that were named in
            `requires_grad` or here.
    """

    def __init__(
        self,
        train_model_uri: StrPath,
        state: CheckpointState,
        eval_model_uri: StrPath | None = None,
        device: str = "cpu",
        session_options: onnxruntime.SessionOptions | None = None,
        *,
        input_gradients: Names = (),
    ) -> None:
        self._compute, self._store = Compute.named(device, "fp32"), store_of(state)
        eval_path = None if eval_model_uri is None else Path(eval_model_uri)
        self._source = source = read_source(Path(train_model_uri), eval_path)
        self._fit_state(Path(train_model_uri))
        arrays, graph = self._store.arrays, source.model.graph
        given = [value for value in graph.inputs if value.const_value is None]
        self._inputs = [name_of(value) for value in given if value.name not in arrays]
        self._order = [name_of(value) for value in given if value.name in arrays]
        self._outputs = list(map(name_of, graph.outputs))
        asked = [*as_names(input_gradients), *(n for n in source.differentiated if n not in arrays)]
        ours = [value for value in given if value.name not in arrays]
        self._upstream = list(dict.fromkeys(map(name_of, differentiable(asked, ours, "input"))))
        self._compiled: dict[object, tuple[Mode, dict[str, Array]]] = {}
        self._revision, self._resets = self._store.revision, False
        optimizer = self._store.contents.optimizer
        self._random = np.random.PCG64(optimizer.step if optimizer else 0)
        self.input_gradients: dict[str, Array] = {}
        self.training = True
        for notice in self._compile(self._outputs)[0].program.notices:
            warnings.warn(notice, stacklevel=2)

    def __call__(self, *user_inputs: Any) -> Any:
        """The outputs. In training mode the gradients of the first are added up too."""
        if len(user_inputs) != len(self._inputs):
            raise OnnxTrainError(
                f"The module takes {len(self._inputs)} inputs ({listing(self._inputs)}), and was "
                f"given {len(user_inputs)}."
            )
        if self.training:
            outputs, saved = self.forward(*user_inputs)
            self.input_gradients = self.backward(saved)
        else:
            mode, statistics = self._compile(self._outputs)
            feeds = self._feeds(mode, statistics, user_inputs)
            outputs, _ = mode.program.forward(feeds, self._store.arrays, Keep.NOTHING)
        results: list[Any] = [outputs[name] for name in self._outputs]
        if user_inputs and all(isinstance(each, onnxruntime.OrtValue) for each in user_inputs):
            results = list(map(_owned, results))
        return results[0] if len(results) == 1 else tuple(results)

    def forward(self, *inputs: Any, outputs: Names | None = None) -> tuple[dict[str, Array], Saved]:
        """Any tensors of the graph by name, and the saved values for one call of `backward`.

        Inputs at the end that these do not depend on, such as the labels, may be left out.
        """
        mode, statistics = self._compile(self._outputs if outputs is None else as_names(outputs))
        saved = Saved(mode.program, self._feeds(mode, statistics, inputs), self._store.arrays)
        results = saved.take_outputs()
        frozen = self._store.contents.frozen
        mode.take_statistics(results, {n: a for n, a in statistics.items() if n in frozen})
        return results, saved

    def backward(
        self, saved: Saved, output_gradients: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """Add to the parameters' gradients, and return the inputs'.

        The default is a gradient of 1 for the first output.
        """
        owner = (mode for mode, _ in self._compiled.values() if mode.program is saved.program)
        if not isinstance(saved, Saved) or (mode := next(owner, None)) is None:
            raise OnnxTrainError("Pass the saved values that this module's forward returned.")
        if output_gradients is None:
            first = saved.program.output_names[0]
            output_gradients = {first: saved.zeros(first) + 1}
        if self._resets:
            clear(self._store.gradients.values())
            self._resets = False
        found = saved.backward(output_gradients, self._store.arrays, self._store.gradients)
        read = [name_of(value) for value in mode.inputs if value.name in self._upstream]
        return saved.gradients_of(read, found)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """The next backward pass starts the gradients from zero."""
        self._resets = True

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        return sum(array.size for array in self._floats(trainable_only).values())

    def get_contiguous_parameters(self, trainable_only: bool = False) -> onnxruntime.OrtValue:
        """A copy of the float parameters, one after another in the order of the graph's inputs."""
        self._store.require_filled()
        parts = [array.reshape(-1) for array in self._floats(trainable_only).values()]
        flat = np.concatenate([np.zeros(0), *parts], dtype=np.float32)
        return _owned(flat)

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        flat = np.asarray(buffer.numpy() if hasattr(buffer, "numpy") else buffer).reshape(-1)
        if flat.size != (size := self.get_parameters_size(trainable_only)):
            raise OnnxTrainError(
                f"The buffer has {flat.size:,} numbers, and the parameters {size:,}. Check that "
                "`trainable_only` is as it was when the buffer was made: the defaults differ."
            )
        start = 0
        for name, array in self._floats(trainable_only).items():
            self._store.assign(name, flat[start : start + array.size].reshape(array.shape))
            start += array.size

    def export_model_for_inferencing(
        self, inference_model_uri: StrPath, graph_output_names: Names
    ) -> None:
        self._store.require_filled()
        model = deployed(self._source, self._store, as_names(graph_output_names))
        model.metadata_props.pop(STAMP, None)
        describe_outputs(model)
        storage.save(model, inference_model_uri)

    def input_names(self) -> list[str]:
        return list(self._inputs)

    def output_names(self) -> list[str]:
        return list(self._outputs)

    def _fit_state(self, path: Path) -> None:
        """Check the state against the graph, and give a nominal one its shapes."""
        store, graph = self._store, self._source.model.graph
        shapes = {name_of(value): dims_of(value) for value in graph.inputs}
        trainable, differentiated = store.contents.trainable, self._source.differentiated
        if strangers := [name for name in trainable if name not in differentiated]:
            raise OnnxTrainError(
                f"{store.path} trains {listing(strangers, 3)}, and {path} does not. "
                "Use the checkpoint that was made with this model."
            )
        for group in (trainable, store.contents.frozen):
            for name, array in group.items():
                dims = shapes.get(name, array.shape)
                if name in store.unfilled:
                    group[name] = np.zeros([int(dim) for dim in dims or ()], array.dtype)
                elif dims is not None and tuple(dims) != array.shape:
                    raise OnnxTrainError(
                        f'"{name}" has shape {array.shape} in {store.path}, and {tuple(dims)} in '
                        f"{path}. Use the checkpoint that was made with this model."
                    )
        if not store.gradients:
            store.gradients.update(flat_zeros(trainable))

    def _floats(self, trainable_only: bool) -> dict[str, Array]:
        arrays = self._store.contents.trainable if trainable_only else self._store.arrays
        return {n: arrays[n] for n in self._order if n in arrays and arrays[n].dtype.kind == "f"}

    def _compile(self, outputs: Sequence[str]) -> tuple[Mode, dict[str, Array]]:
        if self._revision != self._store.revision:
            self._revision = self._store.revision
            self._compiled.clear()
        if (key := (self.training, *outputs)) not in self._compiled:
            self._compiled[key] = compile_for(
                self._source, self._store, outputs, self._upstream, self.training, self._compute
            )
        return self._compiled[key]

    def _feeds(self, mode: Mode, statistics: Feeds, inputs: Sequence[Any]) -> Feeds:
        self._store.require_filled()
        if len(inputs) > len(self._inputs):
            raise OnnxTrainError(f"The module takes only these inputs: {listing(self._inputs)}.")
        read = set(map(name_of, mode.inputs))
        given = {
            name: each.numpy() if isinstance(each, onnxruntime.OrtValue) else each
            for name, each in zip(self._inputs, inputs, strict=False)
            if name in read
        }
        return mode.feeds(checked_inputs(given, mode.inputs), statistics, self._random)


def _owned(array: Array) -> onnxruntime.OrtValue:
    """A value that only borrowed the array would leave its own `numpy()` pointing at nothing."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(array)
    return value


def store_behind(module: Module) -> Store:
    if not isinstance(module, Module):
        raise OnnxTrainError(f"Pass an onnxtrain.compat.api.Module, not {type(module)}.")
    return module._store
