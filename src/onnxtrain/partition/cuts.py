"""Where to cut a model so that its parts cost alike, and little crosses between them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float, varying
from onnxtrain.errors import OnnxTrainError, listing, suggestion
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.editing import opset_of
from onnxtrain.graph.normalise import normalise
from onnxtrain.graph.sizes import Sizes
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.traits import Trait, has, per_call
from onnxtrain.graph.walk import made_by, reads
from onnxtrain.partition.stages import StageGraph, weights_read
from onnxtrain.passes.prepare import prepare
from onnxtrain.quantization.integers import layer_weights

_NOMINAL_SIZE = 128
"""Stands for each open size of an input but the batch."""
_ELEMENT_COST = 10
"""A pass over an element takes as long as this many multiplications in a matmul."""
_IMBALANCE = 1.15
"""Narrower cuts are worth a slowest part that is this much slower."""


class Cuts:
    """A model's `steps` are its nodes that depend on its inputs. A cut is an index into them."""

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self._origin = model.meta.get("origin") or "The model"
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        self.changing = per_call(list(graph), inputs)
        self.steps = [node for node in graph if not self.changing.isdisjoint(node.outputs)]
        self._normal, prepared = normalise(model), prepare(model).graph
        self.typed = {name_of(v): v for v in [*prepared.inputs, *made_by(prepared)]}
        """The values that training keeps. The others lie inside what it treats as one operator."""
        weights = {name_of(weight.value) for weight in layer_weights(graph)}
        sources = [v for name, v in prepared.initializers.items() if name in weights]
        live = varying(prepared, [*sources, *filter(is_float, prepared.inputs)])
        self.carrying = set(map(name_of, live))
        """The values that may have a gradient."""
        self._first: dict[ir.Value, int] = {}
        self._last: dict[ir.Value, int] = {}
        for index, node in enumerate(self.steps):
            self._last |= dict.fromkeys(self.changing.intersection(reads(node)), index)
            for value in [*reads(node), *node.outputs]:
                self._first.setdefault(value, index)

    def crossing(self, cut: int) -> list[ir.Value]:
        """An input enters where it is first read, and from there crosses like any other value."""
        found = [value for value, last in self._last.items() if self._first[value] < cut <= last]
        return sorted(found, key=lambda value: (self._first[value], name_of(value)))

    def after(self, names: Sequence[str]) -> list[int]:
        places = {name_of(v): i + 1 for i, node in enumerate(self.steps) for v in made_by([node])}
        cuts: dict[int, str] = {}
        for name in names:
            if name not in places:
                raise OnnxTrainError(
                    f'{self._origin} computes no tensor "{name}" from its inputs. '
                    f"{suggestion(name, places)}"
                )
            cut = places[name]
            if cut in cuts or cut == len(self.steps):
                what = f'where "{cuts[cut]}" does' if cut in cuts else "at the model's end"
                raise OnnxTrainError(f'"{name}" cuts {what}, which leaves a stage empty. Drop it.')
            if barred := self._barred(cut):
                later = (c for c in range(cut, len(self.steps)) if not self._barred(c))
                nearby = [
                    name_of(next(made_by(self.steps[c - 1 :]))) for c in itertools.islice(later, 1)
                ]
                raise OnnxTrainError(
                    f'A cut after "{name}" would part {listing(barred, 3)} from the quantized or '
                    "fused operator that its gradient needs. "
                    + (f'Cut at "{nearby[0]}" instead.' if nearby else "Cut earlier.")
                )
            cuts[cut] = name
        return sorted(cuts)

    def balanced(self, count: int) -> list[int]:
        sizes = self._nominal_sizes()
        normal = ir.convenience.create_value_mapping(self._normal.graph)
        changing = per_call(list(self._normal.graph), self._normal.graph.inputs)
        makers = [normal.get(name_of(next(made_by([node])))) for node in self.steps]
        costs = [_cost(value, sizes, changing) if value else 0 for value in makers]
        before = np.cumsum([0, *costs], dtype=float)
        widths = {}
        for cut in range(1, len(self.steps)):
            if not self._barred(cut):
                names = self.carrying.intersection(map(name_of, self.crossing(cut)))
                widths[cut] = sum(sizes.bytes(normal[name]) for name in names if name in normal)
        # Before the first weight nothing has a gradient, and a stage would have nothing to do.
        widths = {cut: width for cut, width in widths.items() if width} or widths
        if len(widths) < count - 1:
            raise OnnxTrainError(
                f"{self._origin} has room for at most {len(widths) + 1} stages. Ask for fewer."
            )
        best = _slowest(before, even_cuts(before, list(widths), count))
        for most in sorted(set(widths.values())):
            narrow = [cut for cut, width in widths.items() if width <= most]
            if len(narrow) >= count - 1:
                cuts = even_cuts(before, narrow, count)
                if _slowest(before, cuts) <= _IMBALANCE * best:
                    break
        return cuts

    def _barred(self, cut: int) -> list[str]:
        def can_cross(name: str) -> bool:
            value = self.typed.get(name)
            if value is None or not isinstance(value.type, ir.TensorType):
                return False
            return is_float(value) or name not in self.carrying

        return [name for name in map(name_of, self.crossing(cut)) if not can_cross(name)]

    def _nominal_sizes(self) -> Sizes:
        inputs = {}
        for value in self._normal.graph.inputs:
            usual = 0 if name_of(value).startswith("past") else _NOMINAL_SIZE
            dims = enumerate(dims_of(value) or ())
            shape = [dim if isinstance(dim, int) else usual if axis else 1 for axis, dim in dims]
            if isinstance(value.type, ir.TensorType):
                inputs[value] = np.broadcast_to(np.ones((), value.type.dtype.numpy()), shape)
        sizes = Sizes(inputs, opset_of(self._normal))
        sizes.follow(self._normal.graph)
        return sizes


def even_cuts(
    before: Sequence[float] | np.ndarray, allowed: Sequence[int], count: int
) -> list[int]:
    """The allowed cuts that make `count` parts most alike. `before[i]` is the cost up to cut i."""
    places = [0, *allowed, len(before) - 1]
    costs = np.asarray(before, float)[places]
    squares = (costs[None, :] - costs[:, None]) ** 2
    squares[np.tril_indices(len(places))] = math.inf
    least, choices = squares[0], []
    for _ in range(count - 1):
        totals = least[:, None] + squares
        least = totals.min(0)
        choices.append(totals.argmin(0))
    cuts, index = [], len(places) - 1
    for choice in reversed(choices):
        index = int(choice[index])
        cuts.append(places[index])
    return cuts[::-1]


def _slowest(before: np.ndarray, cuts: Sequence[int]) -> float:
    return float(np.diff(before[[0, *cuts, -1]]).max())


def stage_cost(stage: StageGraph, sizes: Sizes) -> float:
    """`sizes` must have followed the stages before this one."""
    sizes.follow(stage.nodes)
    changing = per_call(stage.nodes, stage.inputs)
    return sum(
        _cost(n.outputs[0], sizes, changing) for n in stage.nodes if n.outputs[0] in changing
    )


def _cost(result: ir.Value, sizes: Sizes, changing: set[ir.Value]) -> float:
    """Roughly the multiplications that it takes to make the value."""
    node, shape = result.producer(), sizes.shape(result) or ()
    elements = math.prod(shape)
    if node is None or not shape or not has(node, Trait.MATMUL):
        return _ELEMENT_COST * elements
    if weights := weights_read(node, changing):
        channels = shape[1 if has(node, Trait.CONVOLUTION) else -1]
        return weights * elements / max(1, channels)
    first = sizes.shape(reads(node)[0]) or (1,)
    return elements * (2 * _NOMINAL_SIZE if has(node, Trait.ATTENTION) else first[-1])
