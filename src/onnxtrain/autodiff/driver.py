"""Walks a graph backwards, applying rules and adding up gradients."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.registry import PIECEWISE_CONSTANT, Rule, UnsupportedError, rule_for
from onnxtrain.errors import GradientError, listing
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.inference import is_unknown_to_runtime
from onnxtrain.graph.walk import label_of, nodes_for, operator_of, reads


@dataclass(frozen=True)
class Blocker:
    """A node that a gradient reaches and cannot cross."""

    node: ir.Node
    reason: str


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def varying(nodes: Iterable[ir.Node], wrt: Iterable[ir.Value]) -> set[ir.Value]:
    """The values whose derivative with respect to `wrt` may be other than zero."""
    found = set(wrt)
    for node in nodes:
        sources = found.intersection(reads(node))
        if sources and operator_of(node) not in PIECEWISE_CONSTANT:
            # Integers from an operator without a rule may be quantized numbers. Following them
            # turns a cut gradient into an error.
            quantized = rule_for(node) is None or not all(map(is_float, sources))
            found.update(value for value in node.outputs if quantized or is_float(value))
    return found


def backpropagate(
    builder: Builder,
    nodes: Sequence[ir.Node],
    seeds: Iterable[tuple[ir.Value, Tensor]],
    wrt: Collection[ir.Value],
) -> tuple[dict[ir.Value, Tensor], list[Blocker]]:
    """Build the gradient of each value in `wrt` that the seeded gradients reach.

    If there are blockers, the gradients are meaningless.
    """
    live = varying(nodes, wrt)
    gradients: dict[ir.Value, Tensor] = {}
    blockers: list[Blocker] = []

    def add(shares: Iterable[tuple[ir.Value, Tensor]]) -> None:
        for value, share in shares:
            if value in live:
                gradients[value] = gradients[value] + share if value in gradients else share

    add(seeds)
    for node in reversed(nodes):
        arrived = {v: gradients.pop(v) for v in node.outputs if v in gradients}
        if not arrived:
            continue
        wanted = [value for value in reads(node) if value in live]
        try:
            add(_pull_back(Node(builder, node), arrived, wanted))
        except UnsupportedError as error:
            blockers.append(Blocker(node, str(error)))
            # Stand-ins carry the walk on, so that one error can list every blocker.
            add((value, Tensor(builder, value)) for value in wanted)
    return gradients, blockers[::-1]


def blocked(blockers: Iterable[Blocker], origin: object = None) -> GradientError:
    """One error for all the blockers."""
    groups: dict[str, list[str]] = {}
    for blocker in blockers:
        what = f"{operator_of(blocker.node)} {blocker.reason}"
        groups.setdefault(what, []).append(label_of(blocker.node))
    lines = [f"  {what}: {listing(dict.fromkeys(where), 2)}" for what, where in groups.items()]
    return GradientError(
        "\n".join(
            [
                f"{origin or 'The model'}: the gradient cannot cross these operators.",
                *lines,
                "Train only weights that come after them, or export the model without them.",
            ]
        )
    )


def cut_off(nodes: Sequence[ir.Node], values: Sequence[ir.Value]) -> GradientError:
    """The error for values that no gradient reaches, with the place where each path ends."""
    lines = []
    for value in values[:5]:
        live = varying(nodes, [value])
        ends = [n for n in nodes if live.intersection(reads(n)) and live.isdisjoint(n.outputs)]
        ends.sort(key=lambda node: node.op_type in ("Shape", "Size"))
        lines.append(
            f"  {value.name}: cut off by {ends[0].op_type} ({label_of(ends[0])}), whose "
            "derivative is zero"
            if ends
            else f"  {value.name}: no floating-point output depends on it"
        )
    heading = f"No gradient reaches {listing(str(value.name) for value in values)}."
    return GradientError("\n".join([heading, *lines, "Leave these out of what you train."]))


def _pull_back(
    node: Node, arrived: Mapping[ir.Value, Tensor], wanted: list[ir.Value]
) -> list[tuple[ir.Value, Tensor]]:
    rule = rule_for(node.source)
    if rule is None:
        unknown = is_unknown_to_runtime(node.source)
        raise UnsupportedError("is unknown to onnxruntime" if unknown else "has no gradient rule")
    dys = [arrived.get(output) for output in node.source.outputs]
    if rule.gradient is None:
        return _through_formula(node, rule, dys, wanted)
    if not rule.all_outputs and any(dys[1:]):
        raise UnsupportedError("has a gradient rule for its first output only")
    result = rule.gradient(node, dys if rule.all_outputs else dys[0])
    results = dict(enumerate([result] if isinstance(result, Tensor) else result))
    shares = []
    for index, value in enumerate(node.source.inputs):
        if value is None or value not in wanted:
            continue
        if share := results.get(index):
            share = sum_to(share, node.input(index)) if rule.broadcasts else share
            if value.shape is not None:
                share.value.shape = value.shape
            shares.append((value, share))
        elif is_float(value):
            raise UnsupportedError(f"has no gradient for its input {index}")
    return shares


def _through_formula(
    node: Node, rule: Rule, dys: list[Tensor | None], wanted: list[ir.Value]
) -> list[tuple[ir.Value, Tensor]]:
    assert rule.formula is not None
    outputs = dict(enumerate(rule.formula(node)))
    seeds = []
    for index, dy in enumerate(dys):
        if dy and (output := outputs.get(index)):
            seeds.append((output.value, dy))
        elif dy:
            raise UnsupportedError(f"has no gradient through its output {index}")
    # Sizes may be read off values from before the node, so the walk stops at all of those.
    fresh = set(node.builder.nodes)
    outside = {v for new in fresh for v in reads(new) if v.producer() not in fresh}
    nodes = nodes_for([output for output, _ in seeds], outside.union(reads(node.source)))
    gradients, blockers = backpropagate(node.builder, nodes, seeds, wanted)
    if blockers:
        inner = blockers[0]
        raise UnsupportedError(f"relies on {inner.node.op_type}, which {inner.reason}")
    return list(gradients.items())
