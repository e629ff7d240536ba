"""Joining the other ranks, and leaving them."""

import contextlib
import datetime
import importlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from onnxtrain import machine
from onnxtrain.choices import Parallel
from onnxtrain.distributed.ranks import PATIENCE
from onnxtrain.distributed.watchdog import LOST, Watchdog
from onnxtrain.errors import OnnxTrainError
from onnxtrain.training.step import Strategy

_CLASSES = {"data": "DataParallel", "zero3": "Zero3", "pipeline": "Pipeline"}
"""Each is imported only when used, since PyTorch's engines take time and memory to load."""
_GATHERING = datetime.timedelta(minutes=10)


@contextlib.contextmanager
def joined(mode: Parallel, *, on_cuda: bool = False) -> Iterator[Strategy]:
    kind = getattr(importlib.import_module(f"onnxtrain.distributed.{mode}"), _CLASSES[mode])
    torch.set_num_threads(machine.cores())
    device = torch.device("cpu")
    if on_cuda:
        if not dist.is_nccl_available():
            raise OnnxTrainError("This PyTorch has no NCCL. Install a CUDA build of it.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_GATHERING))
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        store.set(f"came/{rank}", "")
        store.wait([f"came/{each}" for each in range(size)], _GATHERING)
    except (ValueError, RuntimeError) as error:
        raise OnnxTrainError(
            f"The ranks did not all meet: {_first_line(error)}\n"
            "Check torchrun's --nnodes and address, and that every machine has started."
        ) from error
    with Watchdog(store, rank, size), _faults_explained(rank):
        backend = "cpu:gloo,cuda:nccl" if on_cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
        yield kind(device)
        # No rank leaves while another may still need it. Nor is the last collective one with
        # tensors: gloo's threads abort the process if they free one while Python shuts down.
        dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def _faults_explained(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, OnnxTrainError | MemoryError):  # A schedule wraps them.
            raise error.__cause__ from None
        # Gloo's own errors have no class.
        if not any(
            isinstance(each, dist.DistError) or "gloo" in str(each).lower()
            for each in (error, error.__cause__)
        ):
            raise
        raise OnnxTrainError(LOST.format(own=rank, other="another rank")) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
