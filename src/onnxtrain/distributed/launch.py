"""Joining the other ranks, and leaving them."""

import contextlib
import datetime
import hashlib
import importlib
import os
import time
import uuid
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
        store = _fresh_part_of(store, rank, size)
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


def _fresh_part_of(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Keys that no earlier start has used, once all ranks have come.

    torchrun keeps its store when it restarts the ranks, and each agent counts restarts for itself.
    So the prefix is made from a new name for each rank, and is agreed when all have seen the same.
    """
    names = [f"name/{each}" for each in range(size)]
    store.set(names[rank], uuid.uuid4().hex)
    store.wait(names, _GATHERING)
    deadline = time.monotonic() + _GATHERING.total_seconds()
    while time.monotonic() < deadline:
        part = dist.PrefixStore(hashlib.sha256(b"".join(store.multi_get(names))).hexdigest(), store)
        part.set(names[rank], "")
        if part.check(names):
            return part
        time.sleep(0.05)
    raise RuntimeError("some did not come back after a restart")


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
