"""One stage of a program, and its two passes."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import onnx_ir as ir

from onnxtrain.arrays import Rows
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.traits import is_random
from onnxtrain.graph.walk import INTERNAL, MICROSOFT, free_values
from onnxtrain.partition.stages import StageGraph
from onnxtrain.runtime.devices import on_host
from onnxtrain.runtime.ruler import Ruler, StageMemory
from onnxtrain.runtime.target import Target
from onnxtrain.runtime.template import Template, fed_to, signature_of
from onnxtrain.runtime.weights import Weight

_DOMAINS = ("", "ai.onnx.ml", MICROSOFT, INTERNAL)


class Stage:
    """A template, with this stage's own weights and its own names for what enters and leaves."""

    def __init__(
        self,
        graph: StageGraph,
        seeded: Collection[ir.Value],
        live: Collection[ir.Value],
        target: Target,
        templates: dict[Hashable, Template],
    ) -> None:
        fed = fed_to(graph)
        seeds = [value for value in graph.outputs if value in seeded]
        wrt = [value for value in fed if value in live]
        key = target.device, signature_of(graph, seeds, wrt)
        if key not in templates:
            templates[key] = Template(graph, seeds, wrt, target)
        self.template = template = templates[key]
        theirs, ours = [*template.fed, *template.graph.outputs], [*fed, *graph.outputs]
        self.own = dict(zip(theirs, ours, strict=True))
        """For each of the template's values, this stage's."""
        self._variables = {
            name_of(their): name_of(our)
            for their, our in zip(template.fed, fed, strict=True)
            if our.const_value is None
        }
        self._weights = {
            name_of(their): Weight.of(our.const_value)
            for their, our in zip(template.fed, fed, strict=True)
            if our.const_value is not None
        }
        self.input_names = [name_of(value) for value in graph.inputs]
        self.output_names = [name_of(value) for value in graph.outputs]
        self.parameter_names = [n for n in self._variables.values() if n not in self.input_names]
        self.reached = [self.own[value] for value in template.derivative.reached]
        self.blocked = bool(template.derivative.blockers)
        self.graph, self.device = graph, target.device
        self.repeatable = not any(is_random(n) or n.domain not in _DOMAINS for n in graph.nodes)
        """Whether a second forward pass gives what the first did. A user's operator may not."""
        self.most_tokens = sys.maxsize
        """The memory plan's limit, for a stage that can take its tokens in chunks."""
        self._label = self.output_names[-1]

    def load(self) -> Counter[str]:
        """Create the sessions now, so that a fault shows early. Returns what the CPU must run."""
        backward = self.template.backward()
        left = self.template.forward.left_to_cpu()
        return left + backward.loaded.left_to_cpu() if backward else left

    def memory(self, ruler: Ruler) -> StageMemory:
        return self.template.memory(ruler)

    def forward(
        self, values: Mapping[str, Array], *, save: bool, exact: bool = False
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The outputs, and what `backward` needs. `values` has the inputs and the parameters.

        An `exact` pass rounds nothing to int8, and cannot save.
        What either pass returns may lie on the device: see `on_host`.
        """
        loaded = self.template.scoring if exact else self.template.forward
        session, feeds = loaded.session, self._feeds(values)
        names = session.output_names[: len(self.output_names)]
        wanted = session.output_names if save else names
        results = session.run(feeds, wanted, stay=wanted, counted_as=(self._label, "forward"))
        outputs = {our: results[their] for our, their in zip(self.output_names, names, strict=True)}
        results |= feeds
        kept = map(name_of, self.template.saved if save else [])
        return outputs, {name: results[name] for name in kept}

    def backward(
        self,
        parameters: Mapping[str, Array],
        saved: Mapping[str, Array],
        gradients: Mapping[str, Array],
        *,
        again: bool = False,
    ) -> dict[str, Array | Rows]:
        """The gradients of inputs and parameters, from those of any of the outputs.

        Unless it is to run `again`, the pass may write over what was saved.
        """
        seeds = self.template.derivative.seeds
        dys = {v: gradients[name] for v in seeds if (name := name_of(self.own[v])) in gradients}
        backward = self.template.backward(dys)
        if backward is None:
            return {}
        feeds = self._feeds(parameters) | dict(saved)
        feeds |= {name_of(seeds[value]): dy for value, dy in dys.items()}
        session = backward.loaded.session
        found = session.run(feeds, stay=session.output_names, counted_as=(self._label, "backward"))
        results = iter(found.values())
        return {
            name_of(self.own[value]): (
                Rows(on_host(next(results)), on_host(next(results))) if sparse else next(results)
            )
            for value, sparse in zip(backward.reached, backward.sparse, strict=True)
        }

    def _feeds(self, values: Mapping[str, Array]) -> dict[str, Any]:
        variables = self._variables.items()
        return self._weights | {their: values[our] for their, our in variables if our in values}


def held_by(graph: StageGraph) -> dict[ir.Value, int]:
    """The bytes that a GPU keeps for each weight. A trained one has a gradient and two moments."""
    held = {}
    for value in free_values(graph.nodes):
        if value.const_value is not None:
            held[value] = value.const_value.nbytes
        elif value not in graph.inputs and value.shape is not None and value.shape.is_static():
            held[value] = 16 * math.prod(value.shape.numpy())
    return held
