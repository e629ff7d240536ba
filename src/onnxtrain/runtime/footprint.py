"""How much memory a program needs for a micro-batch."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.graph.mapping import mapped_bytes
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import free_values
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.ruler import Extent, Ruler, terms_of
from onnxtrain.runtime.stage import Stage, held_by


class Footprint:
    """`sample` gives the program's inputs for rows of given lengths that share no tokens."""

    def __init__(self, program: Program, sample: Callable[[Sequence[int]], Feeds]) -> None:
        self.ruler, self._in_flight = Ruler(program.inputs, program.opset, sample), 1
        for stage in program.stages:
            self.ruler.follow(stage.graph.nodes)
        kinds = {stage.template: stage for stage in program.stages}
        self._memory = {template: stage.memory(self.ruler) for template, stage in kinds.items()}
        self._measure(program.stages)

    def part(self, stages: list[Stage], in_flight: int | None = None) -> "Footprint":
        """Of these stages alone, when that many micro-batches await their backward pass."""
        part = copy.copy(self)
        part._in_flight = in_flight or self._in_flight
        part._measure(stages)
        return part

    def kept(self, extent: Extent) -> float:
        """The bytes that the forward pass keeps when nothing is recomputed."""
        return float(self._kept @ terms_of(extent))

    def peaks(self, extent: Extent, most_tokens: int = 0) -> Array:
        """The bytes that both passes need when none, one, two... of the stages are recomputed."""
        working = {each: self._memory[each].working(extent, most_tokens) for each in self._kinds}
        saves = [self._memory[s.template].saved @ terms_of(extent) for s in self.optional]
        kept = (self.kept(extent) - np.cumsum([0, *saves])) * self._in_flight
        # By the time a stage is recomputed, the later ones have let go of what they saved.
        again = [size + working[s.template] for s, size in zip(self.optional, saves, strict=True)]
        busiest = max(working.values(), default=0)
        return np.asarray(np.maximum(kept + busiest, max(again, default=0) + kept[-1]))

    def _measure(self, stages: list[Stage]) -> None:
        self.stages = stages
        self._kinds = {stage.template for stage in stages}
        self._kept = self.ruler.total(v for s in stages if s.reached for v in s.graph.inputs)
        self._kept += sum(self._memory[stage.template].saved for stage in stages)
        self.optional = [stage for stage in stages if stage.reached and stage.repeatable]
        """The stages that can be recomputed, in the order in which they are chosen."""
        weights = list(map(_mapped, stages))
        self.mapped = sum({v: size for each in weights for v, size in each.items()}.values())
        self.largest_stage = max(sum(each.values()) for each in weights) if stages else 0
        """These two are bytes of weights that lie in mapped files."""
        held = {value: size for stage in stages for value, size in held_by(stage.graph).items()}
        self.held = sum(held.values())
        """The bytes that these stages keep on a GPU from step to step."""
        self.largest_trained = max((n for v, n in held.items() if not v.const_value), default=0)


def _mapped(stage: Stage) -> dict[ir.Value, int]:
    weights = free_values(stage.graph.nodes)
    return {value: mapped_bytes(value.const_value) for value in weights if value.const_value}
