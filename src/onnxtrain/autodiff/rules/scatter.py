"""Operators that write some elements of a tensor."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.autodiff.rules.indexing import moved_back, numbered
from onnxtrain.graph.expression import INT64, Node, Tensor, concat
from onnxtrain.graph.traits import Trait


@gradient("ScatterElements", traits=Trait.ALONG_AXIS)
@gradient("ScatterND")
def scatter(node: Node, dy: Tensor) -> Gradients:
    data, indices, updates = node.inputs
    reduction = node.attribute("reduction", "none")

    def pick(x: Tensor) -> Tensor:
        if node.source.op_type == "ScatterND":
            return x.op("GatherND", indices)
        return x.op("GatherElements", indices, axis=node.attribute("axis", 0))

    if reduction == "add":
        return dy, None, pick(dy)
    targets = pick(numbered(data)).flat()

    def combine(start: Tensor, values: Tensor, how: str) -> Tensor:
        return start.flat().scatter(targets, values.flat(), how=how).reshape(data.shape)

    if reduction == "none":
        # Of several updates to one element, the last stays.
        last = combine(node.builder.full(data.shape, -1, INT64), numbered(updates), "max")
        return (
            (last < 0).where(dy, 0),
            None,
            pick(last).equals(numbered(updates)).where(pick(dy), 0),
        )
    if reduction == "mul":
        zero = updates.equals(0).cast(dy.dtype)
        nonzero = updates + zero
        no_other_zero = pick(combine(data.zeros_like(), zero, "add")).equals(zero)
        others = pick(combine(dy * data, nonzero, "mul")) / nonzero
        return combine(dy, updates, "mul"), None, no_other_zero.where(others, 0)
    # The largest or smallest: those that tie share the gradient equally.
    stayed = data.equals(node.output).cast(dy.dtype)
    won = updates.equals(pick(node.output)).cast(dy.dtype)
    split = dy / combine(stayed, won, "add")
    return split * stayed, None, pick(split) * won


@gradient("TensorScatter")
def tensor_scatter(node: Node, dy: Tensor) -> Gradients:
    past, update = node.inputs[:2]
    lengths = [past.flat().shape, update.flat().shape]

    def move(numbers: Tensor) -> Tensor:
        old, new = numbers.split(lengths, 0)
        written = new.reshape(update.shape), node.optional(2)
        return old.reshape(past.shape).op("TensorScatter", *written, **node.attributes)

    dpast, dupdate = moved_back(concat([past.flat(), update.flat()], 0), dy, move).split(lengths, 0)
    return dpast.reshape(past.shape), dupdate.reshape(update.shape)
