"""Arithmetic on tensors that lie on a device, by small graphs that are built on first use."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import nodes_for
from onnxtrain.runtime.devices import Device, Resident
from onnxtrain.runtime.session import Session

Formula = Callable[..., Sequence[Tensor]]
"""Takes a list of the shared operands, then one group's own. It is a key, so never a closure."""
_GROUPS = 8
"""In one call. Results are new tensors, so this bounds how much exists twice."""


def mapped(
    formula: Formula, device: Device, groups: Iterable[Sequence[Any]], *shared: Any
) -> Iterator[list[Any]]:
    """The formula's results for each group. Operands may lie anywhere; results stay there."""
    remaining, shared = iter(groups), tuple(map(np.asarray, shared))
    while some := list(itertools.islice(remaining, _GROUPS)):
        types = tuple(tuple(map(_type_of, group)) for group in (shared, *some))
        session = _session(formula, device, types)
        feeds = dict(zip(session.input_names, itertools.chain(shared, *some), strict=True))
        results = list(session.run(feeds, stay=session.output_names, counted_as=None).values())
        each = len(results) // len(some)
        del feeds, some
        yield from (results[start : start + each] for start in range(0, len(results), each))


def added(first: Any, second: Any) -> Any:
    """Where either of them lies."""
    if (there := next((v for v in (first, second) if isinstance(v, Resident)), None)) is None:
        return first + second
    return next(mapped(_sum, there.device, [[first, second]]))[0]


def scaled(shared: Sequence[Tensor], x: Tensor) -> list[Tensor]:
    return [x * shared[0].cast(x.dtype)]


def scaled_sum(shared: Sequence[Tensor], total: Tensor, x: Tensor) -> list[Tensor]:
    return [total + scaled(shared, x)[0]]


def _sum(shared: Sequence[Tensor], first: Tensor, second: Tensor) -> list[Tensor]:
    return [first + second]


def _type_of(operand: Any) -> ir.DataType:
    return operand.dtype if isinstance(operand, Resident) else ir.DataType.from_numpy(operand.dtype)


@functools.cache
def _session(
    formula: Formula, device: Device, types: tuple[tuple[ir.DataType, ...], ...]
) -> Session:
    builder = Builder(OPSET)
    shared, *groups = (
        [Tensor(builder, ir.val(f"{i}/{j}", dtype)) for j, dtype in enumerate(group)]
        for i, group in enumerate(types)
    )
    outputs = [result.value for group in groups for result in formula(shared, *group)]
    inputs = [tensor.value for tensor in itertools.chain(shared, *groups)]
    assert len(set(map(name_of, outputs))) == len(outputs)
    return Session(to_proto(nodes_for(outputs), inputs, outputs, {"": OPSET}), device)
