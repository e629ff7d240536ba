"""Branches and loops.

A body keeps nothing in the forward pass, so its backward body computes again what it needs. A
loop first runs once more to record the state at each step, and then takes its steps in reverse.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import (
    BlockedInside,
    Blocker,
    Reached,
    backpropagate,
    is_float,
    varying_inside,
)
from onnxtrain.autodiff.registry import Gradients, UnsupportedError, gradient
from onnxtrain.autodiff.sequences import total, zeros
from onnxtrain.graph.body import Body, empty_sequence
from onnxtrain.graph.control import Stack, State, Steps, steps_of
from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.expression import END, Tensor
from onnxtrain.graph.traits import is_random
from onnxtrain.graph.walk import bodies, captured, free_values

Partials = dict[ir.Value, Tensor]


@gradient("If", all_outputs=True)
def branch(node: Reached, dys: list[Tensor | None]) -> Gradients:
    pulled: dict[str, tuple[Body, Partials]] = {}
    blockers: list[Blocker] = []
    for name in ("then_branch", "else_branch"):
        source = node.attribute(name)
        body = Body(node.builder.opset, source)
        seeds = [
            (y, _entered(body, dy, y)) for y, dy in zip(source.outputs, dys, strict=True) if dy
        ]
        partials, found = backpropagate(body, list(source), seeds, node.wanted)
        pulled[name] = body, partials
        blockers += found
    if blockers:
        raise BlockedInside(blockers)
    outer = captured(node.source)
    reached = [
        value for value in outer if any(value in partials for _, partials in pulled.values())
    ]
    _require_floats(reached)
    branches = {}
    for name, (body, partials) in pulled.items():
        results = [partials.get(value) or zeros(body.read(value)) for value in reached]
        _require_repeatable(body.nodes_for(results))
        branches[name] = body.finish([], results)
    results = node.builder.emit("If", node.inputs, len(reached), **branches) if reached else []
    return [None, *map(dict(zip(reached, results, strict=True)).get, outer)]


@gradient("Loop", "Scan", all_outputs=True)
def loop(node: Reached, dys: list[Tensor | None]) -> Gradients:
    steps = steps_of(node.source)
    assert steps is not None
    builder, outer = node.builder, captured(node.source)
    arrived = {y: dy for y, dy in zip(node.source.outputs, dys, strict=True) if dy}
    back = _pull_step(node, steps, arrived)
    body, partials = back.body, back.partials
    summed = [value for value in outer if value in partials]
    stacked = [stack for stack in steps.read if stack.part in partials]
    _require_floats([*summed, *(s.before for s in back.carried), *(s.part for s in stacked)])
    sums = [body.parameter(value.type, value.shape) for value in summed]
    results = [
        *(partials.get(state.before) or zeros(body.read(state.before)) for state in back.carried),
        *(total(so_far, partials[value]) for so_far, value in zip(sums, summed, strict=True)),
        *(partials[stack.part] for stack in stacked),
    ]
    if not results:
        return []
    nodes = body.nodes_for(results)
    _require_repeatable(nodes)
    record = _replay(node, steps, set(free_values(nodes, [result.value for result in results])))

    count = body.read(record.count)
    turn, going = body.loop_inputs()
    step = count - 1 - turn
    bound = {value: _look_up(body.read(tape), step) for value, tape in record.tapes.items()}
    bound |= {s.part: _part(body.read(s.whole), s, step, count) for s in steps.read}
    for stack, dy in back.written.items():
        bound[dy.value] = _part(body.read(arrived[stack.whole]), stack, step, count)
    graph = body.finish([turn, going, *back.carried.values(), *sums], [going, *results], bound)
    starts = [
        *((s.final and arrived.get(s.final)) or zeros(record.ends[s]) for s in back.carried),
        *(zeros(Tensor(builder, value)) for value in summed),
    ]
    inputs = [record.count, builder.constant(True), *starts]
    ends = iter(builder.emit("Loop", inputs, len(results), body=graph))

    initials = {state: next(ends) for state in back.carried}
    totals = {value: next(ends) for value in summed}
    wholes = {stack: _restacked(next(ends), stack, record.count) for stack in stacked}
    own = [*map(initials.get, steps.states), *map(wholes.get, steps.read)]
    return [*[None] * (len(node.source.inputs) - len(own)), *own, *map(totals.get, outer)]


@dataclass(frozen=True)
class _StepBack:
    """The gradients that enter one step from its results, and those that leave it."""

    body: Body
    carried: dict[State, Tensor]
    written: dict[Stack, Tensor]
    partials: Partials


def _pull_step(node: Reached, steps: Steps, arrived: Mapping[ir.Value, Tensor]) -> _StepBack:
    live = varying_inside(node.source, node.wanted)
    wrt = [value for value in [*steps.body.inputs, *captured(node.source)] if value in live]
    states = [state for state in steps.states if state.final in arrived]
    while True:  # A state that gets a gradient in one step brings it into the step before.
        body = Body(node.builder.opset, steps.body)
        carried = {s: body.parameter(s.after.type, s.after.shape) for s in states}
        written = {
            s: body.parameter(s.part.type, s.part.shape)
            for s in steps.written
            if s.whole in arrived
        }
        seeds = [(s.after, dy) for s, dy in carried.items()]
        seeds += [(s.part, dy) for s, dy in written.items()]
        partials, blockers = backpropagate(body, list(steps.body), seeds, wrt)
        if more := [s for s in steps.states if s.before in partials and s not in carried]:
            states += more
        elif blockers:
            raise BlockedInside(blockers)
        else:
            return _StepBack(body, carried, written, partials)


@dataclass(frozen=True)
class _Record:
    count: Tensor
    """How many steps ran."""
    tapes: Partials
    """What each step was given, by the body's input."""
    ends: dict[State, Tensor]
    """A value in the shape that each state ends with."""


def _replay(node: Reached, steps: Steps, needed: Collection[ir.Value]) -> _Record:
    """Run the loop again. States that may change shape go in sequences, and others in stacks."""
    builder, source = node.builder, steps.body
    is_loop = node.source.op_type == "Loop"
    steady = {s.before for s in steps.states if not is_loop or _keeps_shape(s)}
    if is_loop:
        steady.add(source.inputs[0])
    parts = {stack.part for stack in steps.read}
    taped = [value for value in source.inputs if value in needed and value not in parts]
    if not all(isinstance(value.type, ir.TensorType) for value in taped):
        raise UnsupportedError("has no gradient where a step reads a sequence that it carries")
    listed, stacked = ([v for v in taped if (v in steady) == kind] for kind in (False, True))

    body = Body(builder.opset, source)
    bound: Partials = {}
    if is_loop:
        limit, condition = node.optional(0), node.optional(1)
        step, going, goes_on = map(body.read, [*source.inputs[:2], source.outputs[0]])
    else:
        first = steps.read[0]
        limit = builder.sizes(Tensor(builder, first.whole).size(first.axis)).reshape()
        condition = None
        step, going = body.loop_inputs()
        goes_on = going
        bound = {s.part: _part(body.read(s.whole), s, step, body.read(limit)) for s in steps.read}
    counter = body.parameter(step.value.type, ir.Shape([]))
    lists = [body.parameter(ir.SequenceType(value.type)) for value in listed if value.type]
    results = [
        counter + 1,
        *(body.read(state.after) for state in steps.states),
        *(
            so_far.op("SequenceInsert", body.read(v))
            for so_far, v in zip(lists, listed, strict=True)
        ),
        *map(body.read, stacked),
    ]
    _require_repeatable(body.nodes_for([goes_on, *results]))
    befores = [body.read(state.before) for state in steps.states]
    graph = body.finish([step, going, counter, *befores, *lists], [goes_on, *results], bound)
    initials = [Tensor(builder, state.initial) for state in steps.states]
    empties = [empty_sequence(builder, so_far.dtype) for so_far in lists]
    inputs = [limit, condition, builder.constant(0, counter.dtype), *initials, *empties]
    count, *outputs = builder.emit("Loop", inputs, len(results), body=graph)
    ends = {
        state: initial if state.before in steady else final
        for state, initial, final in zip(steps.states, initials, outputs, strict=False)
    }
    tapes = dict(zip([*listed, *stacked], outputs[len(initials) :], strict=True))
    return _Record(count if is_loop or limit is None else limit, tapes, ends)


def _keeps_shape(state: State) -> bool:
    dims = dims_of(state.initial)
    return dims is not None and dims == dims_of(state.before) == dims_of(state.after)


def _look_up(tape: Tensor, step: Tensor) -> Tensor:
    return tape.op("SequenceAt" if isinstance(tape.value.type, ir.SequenceType) else "Gather", step)


def _part(whole: Tensor, stack: Stack, step: Tensor, count: Tensor) -> Tensor:
    return whole.op("Gather", count - 1 - step if stack.backwards else step, axis=stack.axis)


def _restacked(parts: Tensor, stack: Stack, count: Tensor) -> Tensor:
    """Gradients that are stacked from the last step to the first, laid out like `stack.whole`."""
    whole = Tensor(parts.builder, stack.whole)
    if not stack.backwards:
        parts = parts.op("Slice", *map(parts.builder.sizes, (-1, -END, 0, -1)))
    if stack.axis:
        before = whole.span(None, stack.axis).reduce("ReduceProd", 0)
        after = 1 if stack.axis == -1 else whole.span(stack.axis + 1, None).reduce("ReduceProd", 0)
        parts = parts.reshape(count.unsqueeze(0), before, after).transpose(1, 0, 2)
    return parts.reshape(whole.shape)


def _entered(body: Body, dy: Tensor, output: ir.Value) -> Tensor:
    """A branch's own copy of a gradient, since what it learns of the shape holds only there."""
    copy = body.read(dy).op("Identity")
    copy.value.shape = output.shape
    return copy


def _require_floats(values: Sequence[ir.Value]) -> None:
    for value in values:
        if not is_float(value) or isinstance(value.type, ir.OptionalType):
            raise UnsupportedError(f'has no gradient for "{value.name}", which is {value.type}')


def _require_repeatable(nodes: Sequence[ir.Node]) -> None:
    reason = "would draw other random numbers when the backward pass runs its body again"
    for node in nodes:
        for body in bodies(node):
            _require_repeatable(list(body))
        if node.op_type == "Dropout":
            training = node.inputs[2] if len(node.inputs) > 2 else None
            if training is None or ((mode := known(training)) is not None and not mode):
                continue
        if is_random(node) and not bodies(node):
            raise BlockedInside([Blocker(node, reason)])
