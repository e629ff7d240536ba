"""The one way from a prepared model to a program that trains."""

from collections.abc import Collection, Container, Mapping

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.autodiff.registry import has_replaced_rule
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.losses.heads import isolate_heads
from onnxtrain.passes import modes
from onnxtrain.passes.kernel_fusion import fuse_for_kernels
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.program import Program


class Mode:
    """Takes over a prepared `model`, in which the `parameters` and `buffers` are inputs.

    `wrt` names the inputs that get a gradient. In `training`, dropout is on, and the running
    statistics among the buffers follow each batch.
    """

    def __init__(
        self,
        model: ir.Model,
        parameters: Container[str | None],
        buffers: Collection[str],
        wrt: Container[str | None],
        compute: Compute,
        *,
        training: bool,
    ) -> None:
        self.model, graph = model, model.graph
        self.inputs = [
            v for v in graph.inputs if v.name not in parameters and v.name not in buffers
        ]
        self.output_names = list(map(name_of, graph.outputs))
        self.dropouts, self.updates = modes.for_training(model, {*buffers}) if training else (0, {})
        """How many seeds a call needs, and the output that holds each buffer's next value."""
        self.wrt = [value for value in graph.inputs if value.name in wrt]
        fed = [v for v in graph.inputs if v.name not in parameters or v.name in buffers]
        graph.outputs.extend(self.updates.values())
        if compute.fuses and not has_replaced_rule(graph):
            fuse_for_kernels(model, self.wrt)
        notices = isolate_heads(model, fed)
        self.program = Program(model, fed, list(graph.outputs), self.wrt, compute, notices)
        del graph.outputs[len(self.output_names) :]

    def feeds(self, inputs: Feeds, buffers: Mapping[str, Array], random: np.random.PCG64) -> Feeds:
        """All that the program reads, but for the parameters."""
        # Copies, so that this pass's backward is not touched by a later pass's update.
        feeds = inputs | {name: array.copy() for name, array in buffers.items()}
        if self.dropouts:
            feeds[modes.SEEDS] = random.random_raw(self.dropouts).astype(np.int32)
        return feeds

    def take_statistics(self, outputs: dict[str, Array], buffers: Mapping[str, Array]) -> None:
        """Move the running statistics out of the outputs, into those buffers that are given."""
        following = {name: outputs.pop(name_of(value)) for name, value in self.updates.items()}
        # NaN shows in the outputs. In a statistic it would stay for ever.
        if all(np.isfinite(each).all() for each in following.values()):
            for name in following.keys() & buffers.keys():
                buffers[name][...] = following[name]
