"""Sequences and optionals. An optional's gradient is that of what it holds."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.autodiff.sequences import Elements, zeros
from onnxtrain.graph.body import Body
from onnxtrain.graph.expression import INT64, Node, Tensor


@gradient("SequenceConstruct")
def construct(node: Node, dy: Tensor) -> Gradients:
    return [dy.op("SequenceAt", node.builder.constant(i, INT64)) for i in range(len(node.inputs))]


@gradient("SequenceAt")
def at(node: Node, dy: Tensor) -> Gradients:
    sequence = node.input(0)
    position = _from_start(node.input(1), sequence.op("SequenceLength"))
    return _insert(zeros(sequence).op("SequenceErase", position), dy, position)


@gradient("SequenceInsert")
def insert(node: Node, dy: Tensor) -> Gradients:
    last = dy.op("SequenceLength") - 1
    position = _from_start(given, last) if (given := node.optional(2)) else last
    return Elements(dy.op("SequenceErase", position)), dy.op("SequenceAt", position)


@gradient("SequenceErase")
def erase(node: Node, dy: Tensor) -> Gradients:
    sequence, last = node.input(0), dy.op("SequenceLength")
    position = _from_start(given, last + 1) if (given := node.optional(1)) else last
    return _insert(dy, sequence.op("SequenceAt", position).zeros_like(), position)


@gradient("SplitToSequence")
def split(node: Node, dy: Tensor) -> Gradients:
    dropped = node.optional(1) is None and not node.attribute("keepdims", 1)
    return dy.op("ConcatFromSequence", axis=node.attribute("axis", 0), new_axis=int(dropped))


@gradient("ConcatFromSequence")
def concatenate(node: Node, dy: Tensor) -> Gradients:
    sequence, axis = node.input(0), node.attribute("axis")
    if node.attribute("new_axis"):
        return Elements(dy.op("SplitToSequence", axis=axis, keepdims=0))
    body = Body(node.builder.opset)
    step, going = body.loop_inputs()
    size = body.sizes(body.read(sequence).op("SequenceAt", step).size(axis))
    graph = body.finish([step, going], [going, size])
    count, true = sequence.op("SequenceLength"), node.builder.constant(True)
    sizes = count.op("Loop", true, body=graph).reshape(-1)
    return Elements(dy.op("SplitToSequence", sizes, axis=axis))


@gradient("Optional", "OptionalGetElement")
def optional(node: Node, dy: Tensor) -> Gradients:
    return dy


def _from_start(position: Tensor, length: Tensor) -> Tensor:
    position = position.cast(INT64).reshape()
    return (position < 0).where(position + length, position)


def _insert(sequence: Tensor, tensor: Tensor, position: Tensor) -> Tensor:
    return Elements(sequence.op("SequenceInsert", tensor, position))
