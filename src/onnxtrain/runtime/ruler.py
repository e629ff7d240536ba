"""How large a graph's values are for any batch of token rows, read off the graph."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxtrain.arrays import Feeds
from onnxtrain.autodiff.derivative import Pass
from onnxtrain.graph.dims import Dims
from onnxtrain.graph.sizes import Sizes
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import made_by, operator_of, reads
from onnxtrain.ops import attention_blocks
from onnxtrain.ops.registry import OPERATORS, view_of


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


def terms_of(extent: Extent) -> Array:
    """Any size is a sum of multiples of these monomials in the rows, the length and the tokens."""
    return np.asarray((np.array(extent, float) ** _POWERS).prod(1))


_SMALL, _LARGE = map(terms_of, _EXTENTS)


class Moments(NamedTuple):
    """What a pass holds as each of its nodes runs."""

    sizes: Array
    attention: dict[int, tuple[int, int, int, int]]
    """The heads, key heads, width and block size of the nodes that loop over blocks of scores."""

    def peak(self, extent: Extent) -> float:
        held = self.sizes @ terms_of(extent)
        for index, heads in self.attention.items():
            held[index] += attention_blocks.working_bytes(extent.rows, extent.length, *heads)
        return float(held.max())


class StageMemory(NamedTuple):
    saved: Array
    """What the stage keeps between its passes, as multiples of `terms_of`."""
    working: Callable[[Extent, int], float]
    """The most that a pass holds besides, for a micro-batch and the plan's limit on tokens."""


class Ruler:
    """`sample` gives the inputs for rows of given lengths that share no tokens."""

    def __init__(
        self, inputs: Iterable[ir.Value], opset: int, sample: Callable[[Sequence[int]], Feeds]
    ) -> None:
        samples = [sample(lengths) for lengths in _PROBES]
        self._axes = [_axis_of(samples, sizes) for sizes in zip(*_EXTENTS, strict=True)]
        self._sizes = [Sizes.of(inputs, feeds, opset) for feeds in samples]

    def follow(self, nodes: Sequence[ir.Node]) -> None:
        for sizes in self._sizes:
            sizes.follow(nodes)

    def alike(self, value: ir.Value, other: ir.Value) -> None:
        for sizes in self._sizes:
            sizes.alike(value, other)

    def extent_of(self, inputs: Mapping[str, Array]) -> Extent:
        rows, length, tokens = (
            inputs[axis[0]].shape[axis[1]] if axis else 0 for axis in self._axes
        )
        rows, length = rows or _EXTENTS[1].rows, length or _EXTENTS[1].length
        return Extent(rows, length, tokens or int(rows * length))

    def held(self, graph: Pass, given: Iterable[ir.Value], counted: set[str]) -> Moments:
        """What the pass holds, but for the values that are `counted` elsewhere."""
        self.follow(graph.nodes)
        end, returned = len(graph.nodes), set(map(name_of, graph.outputs))
        owner: dict[str, str] = {}
        last_use: dict[str, int] = {}
        for index, node in enumerate(graph.nodes):
            sources = [owner.get(name, name) for name in map(name_of, reads(node))]
            last_use |= dict.fromkeys(sources, index)
            if has(node, Trait.VIEW) and node.outputs[0].name not in returned:
                owner[name_of(node.outputs[0])] = sources[0]
        changes = np.zeros((end + 1, len(_POWERS)))
        for index, node in enumerate(graph.nodes):
            if named := OPERATORS.get(operator_of(node)):
                source, factor = named.scratch(view_of(node))
                scratch = factor * self.total([view_of(node).input(source).value])
                changes[index] += scratch
                changes[index + 1] -= scratch
            for value in made_by([node]):
                if (name := name_of(value)) not in owner and name not in counted:
                    size = self.total([value])
                    changes[index] += size
                    changes[end if name in returned else last_use.get(name, index) + 1] -= size
        loops = {
            index: self._heads(*dims)
            for index, node in enumerate(graph.nodes)
            if (dims := attention_blocks.sizes_of(node))
        }
        return Moments(changes.cumsum(0) + self.total(given), loops)

    def _heads(
        self, queries: Dims | None, keys: Dims | None, block: int
    ) -> tuple[int, int, int, int]:
        q, k = (self._sizes[0].resolve(dims) or _LARGE_ATTENTION for dims in (queries, keys))
        return q[1], k[1], q[3], block

    def total(self, values: Iterable[ir.Value]) -> Array:
        """The values' bytes, as multiples of `terms_of`."""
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
