"""A stage as a function of PyTorch's autograd."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnxruntime import OrtValue
from torch import Tensor
from torch.autograd.function import once_differentiable

from onnxtrain.arrays import Rows
from onnxtrain.graph.storage import Array
from onnxtrain.runtime.devices import Device, Resident, on_host
from onnxtrain.runtime.stage import Stage
from onnxtrain.torch.meta_copy import widened


@dataclass
class Pass:
    """One step of one call."""

    step: Stage
    constants: dict[str, Array]
    """The inputs that need no gradient."""
    differentiable: list[str]
    """The outputs that may get one."""
    results: Collection[str]
    """The outputs that the user is given, and may write to."""
    tied: Collection[str]
    """The parameters that several stages read. Autograd adds a later gradient to the first."""
    recomputes: bool

    def run(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """`tensors` are the other inputs, and the parameters. The other outputs are set aside."""
        self.names, self.plain = list(tensors), dict[str, Array]()
        if self.differentiable:
            return tuple(_Function.apply(self, *tensors.values()))
        given = _values(tensors, self.step.device)
        outputs, _ = self.step.forward(self.constants | given, save=False)
        self.plain = {name: on_host(value) for name, value in outputs.items()}
        return ()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        step = run.step
        given = _values(dict(zip(run.names, tensors, strict=True)), step.device)
        outputs, saved = step.forward(run.constants | given, save=not run.recomputes)
        # Results lie where PyTorch has the stage's operands.
        staying = run.differentiable if any(isinstance(v, Resident) for v in given.values()) else ()
        outputs = {n: v if n in staying else on_host(v) for n, v in outputs.items()}
        # No view of a tensor is kept, since a sharded one moves between the two passes.
        places = {id(array): name for name, array in given.items()}
        context.borrowed = {key: places[id(a)] for key, a in saved.items() if id(a) in places}
        context.saved = {key: a for key, a in saved.items() if key not in context.borrowed}
        context.step, context.names, context.outputs = step, run.names, run.differentiable
        context.tied = run.tied
        context.constants = run.constants if run.recomputes else None
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)  # An unused output then costs nothing.
        kept = set(map(id, saved.values()))
        shared = {name for name in run.results if name in outputs and id(outputs[name]) in kept}
        made = {name: _tensor_of(outputs.pop(name)) for name in run.differentiable}
        run.plain = {name: a.copy() if name in shared else a for name, a in outputs.items()}
        return tuple(each.clone() if name in shared else each for name, each in made.items())

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        step, tensors = context.step, dict(zip(context.names, context.saved_tensors, strict=True))
        arrived = {n: g for n, g in zip(context.outputs, gradients, strict=True) if g is not None}
        given, found = _values(tensors, step.device), {}
        saved = context.saved | {key: given[name] for key, name in context.borrowed.items()}
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        if arrived:
            if context.constants is not None:
                saved = step.forward(context.constants | given, save=True)[1]
            found = step.backward(given, saved, _values(arrived, step.device), again=not is_last)
        if is_last:
            context.saved = context.constants = None  # The loss keeps this context alive.
        return None, *(
            _gradient(found.pop(name), tensor, name in context.tied)
            if needed and name in found
            else None
            for (name, tensor), needed in zip(
                tensors.items(), context.needs_input_grad[1:], strict=True
            )
        )


def array_of(tensor: Tensor) -> Array:
    """Not `Tensor.numpy`, which pins a storage that FSDP2 must be able to free."""
    return np.from_dlpack(tensor.detach().to("cpu", widened(tensor.dtype)).contiguous())


def _values(tensors: Mapping[str, Tensor], device: Device) -> dict[str, Any]:
    """Those that lie on the stage's GPU are lent to it through DLPack. The others are arrays."""
    lent = {
        name: tensor.detach().to(widened(tensor.dtype)).contiguous()
        for name, tensor in tensors.items()
        if _lies_on(tensor, device) and tensor.is_floating_point() and tensor.numel()
    }
    if any(tensor.is_cuda for tensor in lent.values()):
        torch.cuda.current_stream(device.index).synchronize()  # The runtime has its own streams.
    return {
        name: Resident(OrtValue.from_dlpack(lent[name]), device) if name in lent else array_of(each)
        for name, each in tensors.items()
    }


def _lies_on(tensor: Tensor, device: Device) -> bool:
    is_there = (tensor.device.type, tensor.device.index or 0) == (device.memory, device.index)
    return is_there and hasattr(OrtValue, "from_dlpack")  # Older runtimes get copies.


def _tensor_of(value: Any) -> Tensor:
    is_there = isinstance(value, Resident)
    return torch.from_dlpack(value.value) if is_there else torch.from_numpy(value)


def _gradient(partial: Array | Rows, like: Tensor, is_tied: bool) -> Tensor:
    whole = partial.dense(like.shape, frugal=is_tied) if isinstance(partial, Rows) else partial
    is_lent = isinstance(whole, Resident) and _lies_on(like, whole.device)
    return _tensor_of(whole if is_lent else on_host(whole)).to(like.device, like.dtype)
