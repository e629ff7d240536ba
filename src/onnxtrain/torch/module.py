"""A wrapper that runs a PyTorch module's passes on onnxruntime."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from onnxtrain.arguments import explained
from onnxtrain.errors import OnnxTrainError
from onnxtrain.torch.debugging import DebugOptions
from onnxtrain.torch.engine import Engine, Ran


class ORTModule(torch.nn.Module):
    """Exports `module` at the first call, and then runs it on the runtime, inside autograd.

    The parameters, the state dictionary, the mode and all attributes are the module's own.

    Args:
        recompute: Keep only each layer's inputs, and run it again in the backward pass.
        device: As for `onnxtrain.Module`. The default is where the parameters lie.
    """

    @explained
    def __init__(
        self,
        module: torch.nn.Module,
        debug_options: DebugOptions | None = None,
        *,
        recompute: bool = False,
        device: str | Sequence[str] | None = None,
    ) -> None:
        if not isinstance(module, torch.nn.Module) or isinstance(module, ORTModule):
            raise OnnxTrainError(f"ORTModule wraps a plain torch.nn.Module, not {type(module)}.")
        super().__init__()
        # Sharing these, rather than having the module as a child, keeps its parameters' names.
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(module)[name] for name in shared}, _wrapped=module)
        vars(self)["_engine"] = Engine(
            module, debug_options or DebugOptions(), recompute=recompute, device=device
        )
        del vars(self)["training"]

    @property
    def module(self) -> torch.nn.Module:
        """The original."""
        wrapped: torch.nn.Module = vars(self)["_wrapped"]
        return wrapped

    @property
    def engine(self) -> Ran | None:
        """What ran the last call: `"onnxruntime"` or `"pytorch"`."""
        ran: Ran | None = vars(self)["_engine"].ran
        return ran

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        with vars(self)["_engine"].installed():
            return self.module(*arguments, **keywords)

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.module._apply(fn, recurse)
        return self

    def __getattr__(self, name: str) -> Any:
        if "_wrapped" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A wrapper, such as Accelerate's, that replaces `forward` means this object's.
        is_own = name in vars(self) or hasattr(type(self), name) or "_wrapped" not in vars(self)
        if is_own or not hasattr(self.module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)
