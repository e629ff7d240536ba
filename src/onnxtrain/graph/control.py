"""How the values of a `Loop` or a `Scan` line up with those of its body."""

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.graph.walk import bodies, operator_of


@dataclass(frozen=True)
class State:
    """A value that each step hands to the next."""

    initial: ir.Value
    before: ir.Value
    after: ir.Value
    final: ir.Value | None


@dataclass(frozen=True)
class Stack:
    """An outer value that has one part for each step, along an axis."""

    whole: ir.Value
    part: ir.Value
    axis: int
    backwards: bool


@dataclass(frozen=True)
class Steps:
    body: ir.Graph
    states: list[State]
    read: list[Stack]
    written: list[Stack]


def steps_of(node: ir.Node) -> Steps | None:
    """None for any other operator."""
    if operator_of(node) not in ("Loop", "Scan"):
        return None
    (body,) = bodies(node)
    is_loop = node.op_type == "Loop"
    # A loop's first inputs are its count and its condition.
    inputs = [value for value in node.inputs[2 * is_loop :] if value is not None]
    befores, afters = list(body.inputs)[2 * is_loop :], list(body.outputs)[is_loop:]
    count = len(inputs) - node.attributes.get_int("num_scan_inputs", 0)
    finals = itertools.chain(node.outputs, itertools.repeat(None))
    states = itertools.starmap(State, zip(inputs[:count], befores, afters, finals, strict=False))

    def stacks(kind: str, wholes: list[ir.Value], parts: list[ir.Value]) -> list[Stack]:
        axes = node.attributes.get_ints(f"scan_{kind}_axes") or [0] * len(parts)
        directions = node.attributes.get_ints(f"scan_{kind}_directions") or [0] * len(parts)
        return list(map(Stack, wholes, parts, axes, map(bool, directions)))

    return Steps(
        body,
        list(states),
        stacks("input", inputs[count:], befores[count:]),
        stacks("output", list(node.outputs[count:]), afters[count:]),
    )
