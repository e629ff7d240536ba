"""Trial calls of a module in PyTorch itself, which leave no trace."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from onnxtrain.torch import borrowing, trees
from onnxtrain.torch.export import Call
from onnxtrain.torch.state import State, put_back


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """By the random generator, by checkpointing or offloading around the call, and by the user."""
    with (
        torch.random.fork_rng(devices=()),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def fill_caches(
    module: Module, call: Call, tensors: Sequence[Tensor], skeleton: trees.Skeleton
) -> bool:
    """Let a call make its writes, if a second call then makes none and has the same result.

    That is a table or a mask that is built on first use. Returns whether it was so.
    """
    if borrowing.is_sharded(module):
        return False
    before = State(module, by_contents=False, undoable=True)
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]

    def trial() -> tuple[list[Tensor], State]:
        arguments, keywords = trees.rebuild(skeleton, tensors)
        try:
            with unnoticed(), borrowing.replaced(module, _call_impl=module.forward):  # No hooks.
                results = trees.flatten(call(module, *arguments, **keywords))[0]
        finally:
            for buffer, contents in buffers:
                put_back(buffer, contents)
        return [each.detach() for each in results], State(module, by_contents=False)

    is_settled = False
    try:
        (first, filled), (second, later) = trial(), trial()
        is_same = len(first) == len(second) and all(map(torch.equal, first, second))
        is_settled = is_same and filled.first_change(later) is None
    finally:
        if not is_settled:
            before.restore()
    return is_settled
