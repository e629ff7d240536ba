"""Cutting a graph into stages, at places where few activations cross."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.traits import description_of, per_call
from onnxtrain.graph.walk import (
    OWN_STAGE,
    captured,
    downstream,
    free_values,
    made_by,
    nodes_for,
    reads,
)

STAGE_WEIGHTS = 1_500_000
"""A stage holds at least this many weights: about a layer of a small transformer."""

_LOOKAHEAD = 8
"""How many more layers a stage may take in to reach a narrower cut."""
_THIN = 32
"""A node with this many times fewer weights than its stage, such as an adapter, is no layer."""
_Width = tuple[float, int]
_UNCUTTABLE: _Width = (math.inf, 0)


@dataclass(frozen=True)
class StageGraph:
    """`nodes` has its own copy of whatever it derives from weights alone."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def cut(
    nodes: Sequence[ir.Node],
    inputs: Collection[ir.Value],
    outputs: Sequence[ir.Value],
    least_weights: int = STAGE_WEIGHTS,
) -> list[StageGraph]:
    changing = per_call(nodes, inputs)
    steps = [node for node in nodes if not changing.isdisjoint(node.outputs)]
    # Outputs that no step makes leave with the last stage.
    unmade = [value for value in outputs if value not in changing or value in inputs]
    ends: list[int] = []
    for own, run in itertools.groupby(steps, lambda node: node.meta.get(OWN_STAGE)):
        group, start = list(run), max(ends, default=0)
        weights = [weights_read(node, changing) for node in group]
        inner = [] if own else _ends(weights, _widths(group, weights), least_weights)
        ends += [start + end for end in [*inner, len(group)]]
    if not steps or (unmade and OWN_STAGE in steps[-1].meta):
        ends.append(len(steps))
    stages: list[StageGraph] = []
    wanted = set(outputs)
    for start, end in reversed(list(zip([0, *ends], ends, strict=False))):
        made = set(made_by(steps[start:end]))
        results = [value for value in made_by(steps[start:end]) if value in wanted]
        results += [] if stages else unmade
        members = nodes_for(results, changing - made, pace=steps[start:end])
        entering = [value for value in free_values(members, results) if value in changing]
        stages.append(StageGraph(members, entering, list(dict.fromkeys(results))))
        wanted.update(entering)
    return stages[::-1]


def weight_count(stage: StageGraph) -> int:
    changing = per_call(stage.nodes, stage.inputs)
    return sum(weights_read(n, changing) for n in stage.nodes if not changing.isdisjoint(n.outputs))


def weights_read(node: ir.Node, changing: set[ir.Value]) -> int:
    if node.op_type == "MatMulNBits":
        return node.attributes["N"].as_int() * node.attributes["K"].as_int()
    settings = description_of(node).settings  # Such as rotary tables, which every layer reads.
    stored = [v for index, v in enumerate(node.inputs) if v and index not in settings]
    shapes = [dims_of(v) or () for v in [*stored, *captured(node)] if v not in changing]
    sizes = [[d for d in dims if isinstance(d, int)] for dims in shapes if len(dims) > 1]
    return sum(map(math.prod, sizes))


def _widths(steps: Sequence[ir.Node], weights: Sequence[int]) -> list[_Width]:
    """How many activations cross after each step, and how large. Masks pass freely."""
    weighted = [node for node, count in zip(steps, weights, strict=True) if count]
    activations = downstream(steps, made_by(weighted))
    last_use = {value: index for index, node in enumerate(steps) for value in reads(node)}
    alive: set[ir.Value] = set()
    widths: list[_Width] = []
    for index, node in enumerate(steps):
        alive.update(value for value in node.outputs if value in activations and is_float(value))
        alive.update(filter(_is_container, node.outputs))
        alive = {value for value in alive if last_use.get(value, -1) > index}
        width = len(alive), sum(map(_rough_size, alive))
        widths.append(_UNCUTTABLE if any(map(_is_container, alive)) else width)
    return widths


def _rough_size(value: ir.Value) -> int:
    return math.prod(dim if isinstance(dim, int) else 64 for dim in dims_of(value) or ())


def _is_container(value: ir.Value) -> bool:
    """Sequences and optionals stay inside a stage."""
    return isinstance(value.type, ir.SequenceType | ir.OptionalType)


def _ends(weights: Sequence[int], widths: Sequence[_Width], least: int) -> list[int]:
    weighted = [index for index, count in enumerate(weights) if count]
    ends, start, held = [], 0, 0
    for position, index in enumerate(weighted[:-1]):
        held += weights[index] if index >= start else 0
        if held >= least:
            layers = [each for each in weighted[position + 1 :] if weights[each] * _THIN >= held]
            horizon = layers[_LOOKAHEAD - 1] if len(layers) >= _LOOKAHEAD else weighted[-1]
            narrowest = min(range(index, horizon), key=widths.__getitem__)
            if widths[narrowest] < _UNCUTTABLE:
                start, held = narrowest + 1, 0
                ends.append(start)
    return ends
