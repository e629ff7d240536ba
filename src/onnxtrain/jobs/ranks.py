"""The strategy that `--parallel` asks for."""

import contextlib
import importlib.util
from contextlib import AbstractContextManager

from onnxtrain import machine, versions
from onnxtrain.choices import Parallel
from onnxtrain.errors import OnnxTrainError
from onnxtrain.training.step import Strategy

_LAUNCH = "torchrun --nproc-per-node 2 -m onnxtrain finetune"


def strategy_for(mode: Parallel | None, device: str) -> AbstractContextManager[Strategy]:
    ranks = machine.launched_ranks()
    if mode is None:
        if ranks > 1:
            raise OnnxTrainError(
                f"This is one of {ranks} ranks, and each would train alone. "
                "Pass --parallel data, zero3 or pipeline."
            )
        return contextlib.nullcontext(Strategy())
    if importlib.util.find_spec("torch") is None:
        raise OnnxTrainError(
            "--parallel needs PyTorch. Install the `distributed` extra (onnxtrain[distributed])."
        )
    versions.require("torch")
    if not ranks:
        raise OnnxTrainError(f"--parallel needs a launcher. Start it as: {_LAUNCH} ...")
    from onnxtrain.distributed.launch import joined

    return joined(mode, on_cuda=device.lower() == "cuda")
