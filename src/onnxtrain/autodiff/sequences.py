"""Sums and zeros for any gradient. A sequence's gradient is a sequence of the same shapes."""

from collections.abc import Callable

import onnx_ir as ir

from onnxtrain.autodiff.registry import UnsupportedError
from onnxtrain.graph.body import Body, empty_sequence
from onnxtrain.graph.expression import Operand, Tensor


class Elements(Tensor):
    """A sequence that can be added to another and scaled, like any other gradient."""

    def __init__(self, sequence: Tensor) -> None:
        super().__init__(sequence.builder, sequence.value)

    def __add__(self, other: Operand) -> Tensor:
        return _each(Tensor.__add__, self, self.like(other))

    def __mul__(self, other: Operand) -> Tensor:
        return _each(lambda element: element * other, self)


def total(a: Tensor, b: Tensor) -> Tensor:
    return (Elements(a) if isinstance(a.value.type, ir.SequenceType) else a) + b


def zeros(like: Tensor) -> Tensor:
    if isinstance(like.value.type, ir.OptionalType):
        raise UnsupportedError("has no gradient for an optional value")
    is_sequence = isinstance(like.value.type, ir.SequenceType)
    return _each(Tensor.zeros_like, like) if is_sequence else like.zeros_like()


def _each(function: Callable[..., Tensor], *sequences: Tensor) -> Tensor:
    first = sequences[0]
    body = Body(first.builder.opset)
    step, going = body.loop_inputs()
    done = body.parameter(first.value.type)
    result = function(*(body.read(sequence).op("SequenceAt", step) for sequence in sequences))
    graph = body.finish([step, going, done], [going, done.op("SequenceInsert", result)])
    start = empty_sequence(first.builder, first.dtype)
    return first.op("SequenceLength").op("Loop", None, start, body=graph)
