"""Walks a graph backwards, applying rules and adding up gradients."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.registry import Rule, UnsupportedError, is_flat, rule_for
from onnxtrain.autodiff.sequences import total
from onnxtrain.errors import GradientError, listing
from onnxtrain.graph.control import steps_of
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.inference import is_unknown_to_runtime
from onnxtrain.graph.traits import description_of
from onnxtrain.graph.walk import bodies, captured, label_of, nodes_for, operator_of, reads

_COUNTS = ("SequenceLength", "OptionalHasElement")


@dataclass(frozen=True)
class Blocker:
    """A node that a gradient reaches and cannot cross."""

    node: ir.Node
    reason: str
    holder: ir.Node | None = None
    """The outermost branch or loop that has the node in its body."""


class BlockedInside(UnsupportedError):
    """Raised by a rule whose node has blockers in its body."""

    def __init__(self, blockers: Sequence[Blocker]) -> None:
        super().__init__(blockers[0].reason)
        self.blockers = blockers


class Reached(Node):
    """A node that a gradient has reached, with the values that it must pass it on to."""

    def __init__(self, builder: Builder, source: ir.Node, wanted: list[ir.Value]) -> None:
        super().__init__(builder, source)
        self.wanted = wanted


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def seedable(outputs: Iterable[ir.Value], live: Collection[ir.Value]) -> list[ir.Value]:
    """The outputs that a caller can give a gradient."""
    tensors = (value for value in outputs if isinstance(value.type, ir.TensorType))
    return list(dict.fromkeys(value for value in tensors if is_float(value) and value in live))


def require_tensors(values: Iterable[ir.Value]) -> None:
    for value in values:
        if not isinstance(value.type, ir.TensorType):
            raise GradientError(
                f'"{value.name}" is not a tensor. Gradients start and end at those.'
            )


def varying(nodes: Iterable[ir.Node], wrt: Iterable[ir.Value]) -> set[ir.Value]:
    """The values whose derivative with respect to `wrt` may be other than zero."""
    found = set(wrt)
    for node in nodes:
        sources = found.intersection(reads(node))
        operator = operator_of(node)
        if not sources or is_flat(node) or operator in _COUNTS:
            continue
        if operator in ("If", "Loop", "Scan"):
            inside = varying_inside(node, sources)
            found.update(output for output, inner in _results(node) if inner in inside)
        else:
            # Integers from an operator without a rule may be quantized numbers. Following them
            # turns a cut gradient into an error.
            quantized = rule_for(node) is None or not all(map(is_float, sources))
            found.update(value for value in node.outputs if quantized or is_float(value))
    return found


def varying_inside(node: ir.Node, sources: Collection[ir.Value]) -> set[ir.Value]:
    """The values in the node's bodies that vary, in any step, if the outer `sources` do."""
    if (steps := steps_of(node)) is None:
        return varying([inner for body in bodies(node) for inner in body], sources)
    found = {*sources, *(stack.part for stack in steps.read if stack.whole in sources)}
    found.update(state.before for state in steps.states if state.initial in sources)
    while True:
        found = varying(steps.body, found)
        carried = {state.before for state in steps.states if state.after in found}
        if carried <= found:
            return found
        found |= carried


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

    def add(partials: Iterable[tuple[ir.Value, Tensor]]) -> None:
        for value, partial in partials:
            if value in live:
                gradients[value] = (
                    total(gradients[value], partial) if value in gradients else partial
                )

    add(seeds)
    for node in reversed(nodes):
        arrived = {v: gradients.pop(v) for v in node.outputs if v in gradients}
        if not arrived:
            continue
        wanted = [value for value in reads(node) if value in live]
        try:
            add(_pull_back(Reached(builder, node, wanted), arrived))
        except UnsupportedError as error:
            if isinstance(error, BlockedInside):
                blockers += (replace(inner, holder=node) for inner in reversed(error.blockers))
            else:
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
        # Sizes and comparisons are mostly side branches.
        ends.sort(
            key=lambda n: (n.op_type in ("Shape", "Size"), n.outputs[0].dtype == ir.DataType.BOOL)
        )
        lines.append(
            f"  {value.name}: cut off by {ends[0].op_type} ({label_of(ends[0])}), whose "
            "derivative is zero"
            if ends
            else f"  {value.name}: no floating-point output depends on it"
        )
    heading = f"No gradient reaches {listing(str(value.name) for value in values)}."
    remedy = 'Leave these out of what you train. "!PATTERN" leaves out weights, after "all".'
    return GradientError("\n".join([heading, *lines, remedy]))


def _results(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Each output of a branch or a loop, beside an inner value that it varies with."""
    if (steps := steps_of(node)) is None:
        return [pair for b in bodies(node) for pair in zip(node.outputs, b.outputs, strict=False)]
    finals = [(state.final, state.before) for state in steps.states if state.final is not None]
    return finals + [(stack.whole, stack.part) for stack in steps.written]


def _is_quantized(value: ir.Value) -> bool:
    """Indices and sizes are wider than this."""
    return value.dtype is not None and value.dtype.is_integer() and value.dtype.bitwidth <= 16


def _pull_back(node: Reached, arrived: Mapping[ir.Value, Tensor]) -> list[tuple[ir.Value, Tensor]]:
    rule, wanted = rule_for(node.source), node.wanted
    if rule is None:
        unknown = is_unknown_to_runtime(node.source)
        raise UnsupportedError("is unknown to onnxruntime" if unknown else "has no gradient rule")
    dys = [arrived.get(output) for output in node.source.outputs]
    # A formula also covers the settings, such as scales, that a faster rule leaves out.
    indices = description_of(node.source).settings
    settings = [v for index, v in enumerate(node.source.inputs) if index in indices]
    if rule.gradient is None or (rule.keep_kernel and any(v in wanted for v in settings)):
        return _through_formula(node, rule, dys, wanted)
    if not rule.all_outputs and any(dys[1:]):
        raise UnsupportedError("has a gradient rule for its first output only")
    result = rule.gradient(node, dys if rule.all_outputs else dys[0])
    results = dict(enumerate([result] if isinstance(result, Tensor) else result))
    partials = []
    # The rule of a node with bodies also answers for what they capture, after the inputs. It has
    # walked them, so a partial gradient that it leaves out is zero.
    for index, value in enumerate([*node.source.inputs, *captured(node.source)]):
        if value is None or value not in wanted:
            continue
        if partial := results.get(index):
            partial = sum_to(partial, node.input(index)) if rule.broadcasts else partial
            if value.shape is not None:
                partial.value.shape = value.shape
            partials.append((value, partial))
        elif (is_float(value) or _is_quantized(value)) and not bodies(node.source):
            raise UnsupportedError(f"has no gradient for its input {index}")
    return partials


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
