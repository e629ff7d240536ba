"""A model's forward and backward passes as two ONNX files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.autodiff.driver import require_tensors
from onnxtrain.files import StrPath, write_json
from onnxtrain.graph import storage
from onnxtrain.graph.normalise import lift_constants
from onnxtrain.graph.storage import ModelLike
from onnxtrain.passes.prepare import prepare
from onnxtrain.runtime.checks import Names, as_names, differentiable, look_up
from onnxtrain.runtime.standalone import Passes, standalone

MANIFEST_VERSION = 1


class Differentiated:
    """The graphs that `differentiate` made."""

    def __init__(self, forward: ir.Model, backward: ir.Model, manifest: dict[str, Any]) -> None:
        self._forward, self._backward, self._manifest = forward, backward, manifest

    def save(self, folder: StrPath) -> None:
        """Write `forward.onnx`, `backward.onnx` and `manifest.json`."""
        storage.save(self._forward, Path(folder, "forward.onnx"))
        storage.save(self._backward, Path(folder, "backward.onnx"))
        write_json(Path(folder, "manifest.json"), self._manifest)


@explained
def differentiate(model: ModelLike, wrt: Names, *, outputs: Names | None = None) -> Differentiated:
    """Build the backward pass from the gradients of `outputs` to those of `wrt`.

    `wrt` names inputs or initializers. By default every output that depends on them takes a
    gradient.
    """
    source = storage.load(model)
    prepared, variables = prepare_for(source, as_names(wrt))
    graph = prepared.graph
    defaults = {n: v.const_value for n, v in source.graph.initializers.items() if v.const_value}
    inputs = [value for value in graph.inputs if value.name not in defaults]
    chosen = (
        graph.outputs if outputs is None else look_up(as_names(outputs), graph.outputs, "output")
    )
    require_tensors([*variables, *(() if outputs is None else chosen)])
    passes = Passes(prepared, inputs, graph.outputs, chosen, variables)
    weights = [value for value in graph.inputs if value.name in defaults]
    read = [value for value in weights if value in passes.read_by_backward]
    backward_inputs = [*passes.saved, *passes.seeds.values(), *read]
    manifest = {
        "format_version": MANIFEST_VERSION,
        "inputs": [value.name for value in inputs],
        "parameters": [value.name for value in weights],
        "outputs": [value.name for value in graph.outputs],
        "saved": [value.name for value in passes.saved],
        "output_gradients": {v.name: seed.name for v, seed in passes.seeds.items()},
        "gradients": {v.name: gradient.name for v, gradient in passes.gradients.items()},
    }
    return Differentiated(
        standalone(
            "forward", passes.forward, [*inputs, *weights], defaults, prepared.opset_imports
        ),
        standalone("backward", passes.backward, backward_inputs, defaults, prepared.opset_imports),
        manifest,
    )


def prepare_for(
    source: ir.Model, wrt: Sequence[str], overridden: Collection[str] = ()
) -> tuple[ir.Model, list[ir.Value]]:
    """A prepared copy in which the named initializers are inputs, and `wrt` as its values."""
    lift_constants(source)
    candidates = [*source.graph.inputs, *source.graph.initializers.values()]
    differentiable(wrt, candidates, "input or initializer")
    prepared = prepare(source, {*wrt, *overridden})
    return prepared, look_up(wrt, prepared.graph.inputs, "input")
