"""How much memory a program needs for a batch of token rows, read off its graphs."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.derivative import Pass
from onnxtrain.graph.dims import Dims
from onnxtrain.graph.mapping import mapped_bytes
from onnxtrain.graph.sizes import Sizes
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import free_values, made_by, operator_of, reads
from onnxtrain.ops import attention_blocks
from onnxtrain.ops.registry import OPERATORS, view_of
from onnxtrain.runtime.program import Program
from onnxtrain.runtime.stage import Stage, Template


class Extent(NamedTuple):
    rows: float
    length: int
    tokens: int
    """Not counting padding."""


_PROBES = ([20, 2], [60, 60, 32, 2])
"""Two batches' rows. From one to the other, each part of the extent grows by its own prime."""
_EXTENTS = [Extent(len(lengths), max(lengths), sum(lengths)) for lengths in _PROBES]
_POWERS = np.array(list(itertools.product((0, 1), (0, 1, 2), (0, 1))))
_LARGE_ATTENTION = (1, 32, 1, 128)
"""Stands in for a shape that is not known."""
_SAME_MEMORY = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def _terms(extent: Extent) -> Array:
    """Any size is a sum of multiples of these products of the rows, the length and the tokens."""
    return np.asarray((np.array(extent, float) ** _POWERS).prod(1))


_SMALL, _LARGE = map(_terms, _EXTENTS)


class _Moments(NamedTuple):
    """What a pass holds as each of its nodes runs."""

    sizes: Array
    attention: dict[int, tuple[int, int, int]]
    """The heads, key heads and width of the nodes that loop over blocks of scores."""

    def peak(self, extent: Extent) -> float:
        held = self.sizes @ _terms(extent)
        for index, heads in self.attention.items():
            held[index] += attention_blocks.working_bytes(extent.rows, extent.length, *heads)
        return float(held.max())


class Footprint:
    """`feeds` gives the program's inputs for rows of given lengths that share no tokens.

    `between` is what the caller needs between the two passes, for a slice of so many tokens out of
    the `most` that a plan allows.
    """

    def __init__(
        self,
        program: Program,
        feeds: Callable[[Sequence[int]], Mapping[str, Array]],
        between: Callable[[int, int], float] = lambda tokens, most: 0,
    ) -> None:
        self._between, self._stages, self._in_flight = between, program.stages, 1
        samples = [feeds(lengths) for lengths in _PROBES]
        self._axes = [_axis_of(samples, sizes) for sizes in zip(*_EXTENTS, strict=True)]
        self._sizes = [
            Sizes(
                {v: sample[name_of(v)] for v in program.inputs if v.name in sample}, program.opset
            )
            for sample in samples
        ]
        for sizes, stage in itertools.product(self._sizes, self._stages):
            sizes.follow(stage.graph.nodes)
        self._measure()

    def part(self, stages: list[Stage], in_flight: int, *, is_last: bool) -> "Footprint":
        """Of these stages alone, when that many slices await their backward pass at once."""
        part = copy.copy(self)
        part._stages, part._in_flight = stages, in_flight
        if not is_last:
            part._between = lambda tokens, most: 0
        part._measure()
        return part

    def size(self, values: Iterable[ir.Value], extent: Extent) -> float:
        return float(self._total(values) @ _terms(extent))

    def kept(self, extent: Extent) -> float:
        """The bytes that the forward pass keeps when nothing is recomputed."""
        return float((self._inputs + self._saves.sum(0)) @ _terms(extent))

    def peaks(self, extent: Extent, most: int = 0) -> Array:
        """The bytes that both passes need when none, one, two... of the stages are recomputed."""
        terms = _terms(extent)
        working = {t: max(m.peak(extent) for m in passes) for t, passes in self._moments.items()}
        saves = dict(zip(self._stages, self._saves @ terms, strict=True))
        kept = self.kept(extent) - np.cumsum([0, *(saves[stage] for stage in self.optional)])
        kept *= self._in_flight
        busiest = max([*working.values(), self._between(extent.tokens, most)])
        # By the time a stage is recomputed, the later ones have let go of what they saved.
        again = max((saves[s] + working[s.template] for s in self.optional), default=0) + kept[-1]
        return np.asarray(np.maximum(kept + busiest, again))

    def extent_of(self, inputs: Mapping[str, Array]) -> Extent:
        rows, length, tokens = (
            inputs[axis[0]].shape[axis[1]] if axis else 0 for axis in self._axes
        )
        rows, length = rows or _EXTENTS[1].rows, length or _EXTENTS[1].length
        return Extent(rows, length, tokens or int(rows * length))

    def _measure(self) -> None:
        templates = dict.fromkeys(stage.template for stage in self._stages)
        self._moments = {template: self._working(template) for template in templates}
        saved = {template: self._saved(template) for template in templates}
        self._saves = np.reshape([saved[s.template] for s in self._stages], (-1, len(_POWERS)))
        self._inputs = self._total(v for s in self._stages if s.reached for v in s.graph.inputs)
        self.optional = [stage for stage in self._stages if stage.reached and stage.repeatable]
        """The stages that can be recomputed, in the order in which they are chosen."""
        weights = [_mapped(stage) for stage in self._stages]
        self.mapped = {tensor: size for each in weights for tensor, size in each.items()}
        self.largest_stage = max((sum(each.values()) for each in weights), default=0)
        """In bytes of mapped weights."""

    def _saved(self, template: Template) -> Array:
        passed = {*template.graph.inputs, *template.graph.outputs}
        return self._total(value for value in template.saved if value not in passed)

    def _working(self, template: Template) -> list[_Moments]:
        """What the stage holds in each pass, beyond what it saves."""
        seeds = template.derivative.seeds
        for sizes, (value, seed) in itertools.product(self._sizes, seeds.items()):
            sizes.alike(seed, value)
        saved = set(map(name_of, template.saved))
        passes = [self._held(template.forward.graph, template.graph.inputs, saved)]
        if template.scoring is not template.forward:
            passes.append(self._held(template.scoring.graph, template.graph.inputs, set()))
        if backward := template.backward():
            passes.append(self._held(backward.loaded.graph, seeds.values(), set()))
        return passes

    def _held(self, graph: Pass, given: Iterable[ir.Value], counted: set[str]) -> _Moments:
        for sizes in self._sizes:
            sizes.follow(graph.nodes)
        end, returned = len(graph.nodes), set(map(name_of, graph.outputs))
        owner: dict[str, str] = {}
        last_use: dict[str, int] = {}
        for index, node in enumerate(graph.nodes):
            sources = [owner.get(name, name) for name in map(name_of, reads(node))]
            last_use |= dict.fromkeys(sources, index)
            if node.op_type in _SAME_MEMORY and node.outputs[0].name not in returned:
                owner[name_of(node.outputs[0])] = sources[0]
        changes = np.zeros((end + 1, len(_POWERS)))
        for index, node in enumerate(graph.nodes):
            if named := OPERATORS.get(operator_of(node)):
                source, factor = named.scratch(view_of(node))
                scratch = factor * self._total([view_of(node).input(source).value])
                changes[index] += scratch
                changes[index + 1] -= scratch
            for value in made_by([node]):
                if (name := name_of(value)) not in owner and name not in counted:
                    size = self._total([value])
                    changes[index] += size
                    changes[end if name in returned else last_use.get(name, index) + 1] -= size
        loops = {
            index: self._heads(*dims)
            for index, node in enumerate(graph.nodes)
            if (dims := attention_blocks.sizes_of(node))
        }
        return _Moments(changes.cumsum(0) + self._total(given), loops)

    def _heads(self, queries: Dims | None, keys: Dims | None) -> tuple[int, int, int]:
        q, k = (self._sizes[0].resolve(dims) or _LARGE_ATTENTION for dims in (queries, keys))
        return q[1], k[1], q[3]

    def _total(self, values: Iterable[ir.Value]) -> Array:
        total = np.zeros(len(_POWERS))
        for value in set(values):
            small, large = (max(sizes.bytes(value), 1) for sizes in self._sizes)
            term = np.abs(np.log(_LARGE / _SMALL * small / large)).argmin()
            total[term] += large / _LARGE[term]
        return total


def _axis_of(
    samples: Sequence[Mapping[str, Array]], sizes: Sequence[int]
) -> tuple[str, int] | None:
    """An input, and its axis that has these sizes in the samples."""
    for name in samples[0]:
        for axis, found in enumerate(zip(*(each[name].shape for each in samples), strict=True)):
            if found == sizes:
                return name, axis
    return None


def _mapped(stage: Stage) -> dict[ir.Value, int]:
    weights = free_values(stage.graph.nodes)
    return {value: mapped_bytes(value.const_value) for value in weights if value.const_value}
