"""Running an export's stages on a module's own tensors, inside autograd."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from onnxtrain.graph.storage import Array
from onnxtrain.passes.modes import SEEDS
from onnxtrain.torch import borrowing
from onnxtrain.torch.export import Export, path_of
from onnxtrain.torch.function import Pass, array_of
from onnxtrain.torch.meta_copy import HALF
from onnxtrain.torch.steps import Steps


def execute(
    module: Module,
    exported: Export,
    steps: Steps,
    tensors: Sequence[Tensor],
    *,
    recomputes: bool = False,
) -> list[Tensor]:
    learns = torch.is_grad_enabled()
    live: dict[str, Tensor] = {}
    plain: dict[str, Array] = {}
    for name, tensor in zip(exported.arguments, tensors, strict=True):
        if learns and tensor.requires_grad:
            live[name] = tensor
        else:  # A copy, since the caller may reuse its tensor before the backward pass.
            plain[name] = np.array(array_of(tensor))
    for name in exported.buffers:
        array = array_of(module.get_buffer(path_of(name)))
        plain[name] = array.copy() if path_of(name) in exported.updates else array
    if steps.dropouts:
        plain[SEEDS] = torch.randint(-(2**31), 2**31, [steps.dropouts], dtype=torch.int32).numpy()
    results = {*exported.results, *exported.updates.values()}
    last_reader = {name: step for step in steps.stages for name in step.input_names}
    for step in steps.stages:
        constants = {name: plain[name] for name in step.input_names if name in plain}
        outputs = [n for n in step.output_names if learns and n in steps.differentiable]
        run = Pass(step, constants, outputs, results, steps.tied, recomputes and step.repeatable)
        made = _run_step(module, run, {n: live[n] for n in step.input_names if n in live})
        for name in step.input_names:
            if last_reader[name] is step and name not in results:
                (live if name in live else plain).pop(name)
        live |= zip(outputs, made, strict=True)
        plain |= run.plain
    for path, name in exported.updates.items():
        with torch.no_grad():
            new = live[name] if name in live else torch.from_numpy(plain[name])
            module.get_buffer(path).copy_(new)
    like = next(iter([*module.parameters(), *tensors]), torch.empty(()))
    found = [live[n] if n in live else torch.from_numpy(plain[n]) for n in exported.results]
    return [_as_the_modules(tensor, like) for tensor in found]


def _run_step(module: Module, run: Pass, entering: dict[str, Tensor]) -> tuple[Tensor, ...]:
    paths = {name: path_of(name) for name in run.step.parameter_names}

    def work(*tensors: Tensor) -> tuple[Tensor, ...]:
        parameters = {name: module.get_parameter(path) for name, path in paths.items()}
        return run.run(dict(zip(entering, tensors, strict=True)) | parameters)

    lenders = borrowing.lenders(module, paths.values())
    return borrowing.through(lenders, work, *entering.values())


def _as_the_modules(result: Tensor, parameter: Tensor) -> Tensor:
    """On the module's device, and in its half precision unless it is a loss."""
    narrows = parameter.dtype in HALF and result.dtype == torch.float32 and result.dim()
    return result.to(parameter.device, parameter.dtype if narrows else result.dtype)
