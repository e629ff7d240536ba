"""Checking an export against PyTorch, on the call that it is about to serve."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from onnxtrain import machine
from onnxtrain.errors import OnnxTrainError
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.session import shrink_arena
from onnxtrain.torch import borrowing, trees
from onnxtrain.torch.eager import unnoticed
from onnxtrain.torch.execution import execute
from onnxtrain.torch.export import Call, Export
from onnxtrain.torch.meta_copy import copy_of, widened
from onnxtrain.torch.state import State
from onnxtrain.torch.steadiness import Steady, steady_graph
from onnxtrain.torch.steps import Steps

_TOLERANCE, _FLOOR = 5e-4, 1e-5
"""Of a tensor's own size, and of the size of the largest gradient."""
_JITTER = 1e-5
"""What rounding can do is judged from weights and inputs that are changed by this much."""
_MOST_WEIGHTS = 10**9
_SMALL = 1 << 18
"""Up to this many weights and input elements, whole batches are checked, in several shapes."""
_SHAPES, _ROWS, _TOKENS = 8, 3, 32
_FOLD = 4093
"""A gradient is compared as sums of every so many elements, so that none has to be kept."""


def obstacle(module: Module) -> str | None:
    if borrowing.is_sharded(module):
        return "the model is sharded"
    is_large = sum(each.numel() for each in module.parameters()) > _MOST_WEIGHTS
    return "the model has over a billion weights" if is_large else None


@dataclass
class _Outcome:
    structure: trees.Skeleton
    values: dict[str, Tensor]
    gradients: dict[str, Tensor]


class Verifier:
    """Both sides run in float32 on the CPU, on stand-ins for the module that share its weights."""

    def __init__(self, module: Module, call: Call, export: Export, given: trees.Skeleton) -> None:
        self._module, self._call, self._export, self._given = module, call, export, given
        self._weights = sum(each.numel() for each in module.parameters())
        self._checked: dict[object, set[object]] = {}
        self._steps: dict[object, Steps] = {}

    def verify(self, tensors: Sequence[Tensor], steps: Steps) -> None:
        """Raises an error that names the first difference. What has passed is not run again."""
        shapes = self._checked.setdefault((steps.wanted, torch.is_grad_enabled()), set())
        is_small = self._weights + sum(each.numel() for each in tensors) <= _SMALL
        shape = tuple(each.shape for each in tensors)
        if shapes and (shape in shapes or not is_small or len(shapes) >= _SHAPES):
            return
        with unnoticed(), torch.autocast("cpu", enabled=False):
            part, expected = self._expected([] if is_small else _parts_of(tensors), tensors)
            self._require_same(part, expected, self._steady_steps(steps, keep=is_small))
        shapes.add(shape)
        if not is_small:  # Training would not reuse all that the two sides have freed.
            gc.collect()
            shrink_arena()
            machine.trim_heap()

    def _expected(
        self, parts: list[list[Tensor]], whole: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], _Outcome]:
        """On the first part of the batch that makes sense to the module."""
        for part in filter(self._export.fits, parts):
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                outcome = self._outcome(self._eagerly, part)
                if not any(each.isnan().any() for each in outcome.values.values()):
                    return part, outcome
        return whole, self._outcome(self._eagerly, whole)

    def _require_same(self, tensors: Sequence[Tensor], expected: _Outcome, steps: Steps) -> None:
        def on_runtime(module: Module, given: list[Tensor]) -> Any:
            return trees.rebuild(self._export.skeleton, execute(module, self._export, steps, given))

        found = self._outcome(on_runtime, tensors)
        if found.structure != expected.structure:
            raise OnnxTrainError("the export's result differs from PyTorch's in its Python values")
        if doubtful := list(_differences(found, expected, expected)):
            # PyTorch's own sums can be the rougher ones, as over a large vocabulary.
            try:
                nearby = self._outcome(self._eagerly, tensors, doubtful, torch.float64)
            except (RuntimeError, TypeError):  # The code makes float32 tensors of its own.
                nearby = self._outcome(self._eagerly, tensors, doubtful)
            if name := next(_differences(found, expected, nearby), None):
                raise OnnxTrainError(f"the export differs from PyTorch in {name}")

    def _steady_steps(self, steps: Steps, *, keep: bool) -> Steps:
        if steps.wanted in self._steps:
            return self._steps[steps.wanted]
        steady, plain = steady_graph(self._export.model), Compute()
        if steady or steps.compute != plain:
            export = dataclasses.replace(self._export, model=steady or self._export.model)
            steps = Steps(export, steps.wanted, 1, plain)
        if keep:
            self._steps[steps.wanted] = steps
        return steps

    def _eagerly(self, module: Module, tensors: list[Tensor]) -> Any:
        arguments, keywords = trees.rebuild(self._given, tensors)
        with Steady():
            return self._call(module, *arguments, **keywords)

    def _outcome(
        self,
        run: Callable[[Module, list[Tensor]], Any],
        tensors: Sequence[Tensor],
        doubtful: Collection[str] = (),
        floats: torch.dtype = torch.float32,
    ) -> _Outcome:
        """With `doubtful` names, it is jittered and finds only their gradients."""
        random = torch.Generator().manual_seed(0)

        def leaf(original: Tensor, is_parameter: bool = False) -> Tensor:
            dtype = widened(original.dtype)
            is_shared = is_parameter and self._weights > _SMALL and not doubtful
            dtype = floats if dtype == torch.float32 else dtype
            copy = original.detach().to("cpu", dtype, copy=not is_shared)
            if doubtful and copy.is_floating_point():
                copy *= torch.empty(copy.shape).normal_(1, _JITTER, generator=random)
            wanted = original.requires_grad and copy.is_floating_point()
            return Parameter(copy, wanted) if is_parameter else copy.requires_grad_(wanted)

        module, given = copy_of(self._module, leaf), list(map(leaf, tensors))
        gradients: dict[str, Tensor] = {}
        inputs = ((f"input {index}", each) for index, each in enumerate(given))
        leaves = {
            f"the gradient of {name}": each
            for name, each in [*inputs, *module.named_parameters()]
            if each.requires_grad
        }
        leaves = {name: leaves[name] for name in doubtful or leaves if name in leaves}
        for name, each in leaves.items():
            take = functools.partial(_take_gradient, gradients, name)
            each.register_post_accumulate_grad_hook(take)
        before = State(module, by_contents=False, undoable=True)
        try:
            results, structure = trees.flatten(run(module, given))
            # Rebuilding may put an object's attributes in another order.
            structure = trees.flatten(trees.rebuild(structure, results))[1]
            _pull_back(results, list(leaves.values()))
            if changed := before.first_change(State(module, by_contents=False)):
                raise OnnxTrainError(f"a call changes {changed}, which is not a buffer")
            values = {f"result {index}": each.detach() for index, each in enumerate(results)}
            values |= {name: buffer.detach() for name, buffer in module.named_buffers()}
        finally:
            before.restore()
        return _Outcome(structure, values, gradients)


def _parts_of(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """A few rows of a few tokens, and a few whole rows."""
    first = next((each for each in tensors if each.dim()), torch.empty(0))

    def cut(given: Sequence[Tensor], axis: int, most: int) -> list[Tensor]:
        size = first.shape[axis]
        return [
            each.narrow(axis, 0, min(size, most)) if each.shape[axis:][:1] == (size,) else each
            for each in given
        ]

    rows = cut(tensors, 0, _ROWS)
    holds_tokens = first.dim() == 2 and not first.is_floating_point()
    return [cut(rows, 1, _TOKENS), rows] if holds_tokens else [rows]


def _pull_back(results: Sequence[Tensor], leaves: list[Tensor]) -> None:
    """Each result's gradient follows from its place alone, so that both sides get the same."""
    seeds = {
        each: torch.randn(each.shape, generator=torch.Generator().manual_seed(index)).to(each.dtype)
        for index, each in enumerate(results)
        if each.requires_grad
    }
    if seeds and leaves and torch.is_grad_enabled():
        torch.autograd.backward(list(seeds), list(seeds.values()), inputs=leaves)


def _take_gradient(gradients: dict[str, Tensor], name: str, leaf: Tensor) -> None:
    if leaf.grad is None:  # The runtime read it, but only past a `detach`.
        return
    flat, leaf.grad = leaf.grad.flatten(), None
    whole = len(flat) - len(flat) % _FOLD
    folded = flat[:whole].view(-1, _FOLD).sum(0)
    folded += functional.pad(flat[whole:], (0, _FOLD - len(flat) % _FOLD))
    gradients[name] = gradients.get(name, 0) + folded[: len(flat)]


def _differences(found: _Outcome, expected: _Outcome, jittered: _Outcome) -> Iterator[str]:
    for name, right in expected.values.items():
        if not _is_close(found.values[name], right, jittered.values.get(name, right), 0):
            yield name
    # Some true gradients are zero, such as that of a bias before a norm, and come out as noise.
    sizes = (_size(each.nan_to_num(0, 0, 0)) for each in expected.gradients.values())
    floor = _FLOOR * max(sizes, default=0)
    for name, some in (expected.gradients | found.gradients).items():
        ours, right = (
            each.gradients.get(name, torch.zeros_like(some)) for each in (found, expected)
        )
        if not _is_close(ours, right, jittered.gradients.get(name, right), floor):
            yield name


def _is_close(found: Tensor, right: Tensor, near: Tensor, floor: float) -> bool:
    if (found.shape, found.dtype) != (right.shape, right.dtype):
        return False
    if not right.is_floating_point():
        return torch.equal(found, right) or not torch.equal(near, right)
    # Where PyTorch has NaN, anything will do. A mask's huge numbers would hide all other errors.
    huge, near = right.abs() > 1e30, near if near.shape == right.shape else right
    if not torch.equal(found[huge].clamp(-1e30, 1e30), right[huge].clamp(-1e30, 1e30)):
        return False
    found, near, right = (
        each.masked_fill(huge | right.isnan(), 0) for each in (found, near, right)
    )
    allowed = _TOLERANCE * _size(right) + 3 * _size((near - right).nan_to_num(0)) + floor
    return _size(found - right) <= allowed + 1e-7


def _size(tensor: Tensor) -> float:
    """The root of the mean square."""
    norm = torch.linalg.vector_norm(tensor, dtype=torch.float64)
    return float(norm / max(1, tensor.numel()) ** 0.5)
