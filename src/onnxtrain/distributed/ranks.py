"""What every parallel strategy does alike."""

import datetime
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.storage import Array
from onnxtrain.training.step import Json, Learner, Strategy

PATIENCE = datetime.timedelta(days=1)
"""A slow rank may keep the others waiting for long. It is the watchdog that finds a dead one."""


class Ranks(Strategy):
    """Weights and gradients travel through `device`. Bookkeeping stays on the CPU."""

    exchanges = True

    def __init__(self, device: torch.device) -> None:
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device

    def adopt(self, learner: Learner) -> None:
        if buffers := learner.network.buffers:
            raise OnnxTrainError(
                f"The model has running statistics ({listing(buffers, 2)}), which would "
                "differ from rank to rank. Train it in one process."
            )
        super().adopt(learner)

    def from_all(self, numbers: Sequence[float] | Array) -> Array:
        own = torch.from_numpy(np.array(numbers, np.float64))
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own)
        return torch.stack(rows).numpy()

    def from_leader(self, work: Callable[[], Json]) -> Json:
        # As JSON, because PyTorch's way to send objects is pickle.
        outcome: dict[str, Any] = {}
        if self.leads:
            try:
                outcome["result"] = work()
            except OnnxTrainError as error:
                outcome["error"] = str(error)
        text = json.dumps(outcome).encode()
        message = np.resize(np.frombuffer(text, np.uint8), int(self.from_all([len(text)])[0, 0]))
        dist.broadcast(torch.from_numpy(message), 0)
        outcome = json.loads(message.tobytes())
        if "error" in outcome:
            raise OnnxTrainError(outcome["error"])
        result: Json = outcome["result"]
        return result

    def scatter(self, name: str, part: Array, whole: Array | None) -> None:
        part[...] = self._broadcast(whole, part.shape, part.dtype)

    def _broadcast(self, whole: Array | None, shape: tuple[int, ...], dtype: Any) -> Array:
        array = np.empty(shape, dtype) if whole is None else np.array(whole)
        dist.broadcast(torch.from_dlpack(array), 0)
        return array

    def _add_up(self, array: Array, group: dist.ProcessGroup | None = None) -> None:
        host = torch.from_dlpack(array)
        travelling = host.to(self.device)
        dist.all_reduce(travelling, group=group)
        host.copy_(travelling)


def divide(rows: Sequence[Any], count: int) -> list[list[Any]]:
    """Groups of rows of like length, with about as many tokens each. Some may be empty."""
    ordered = sorted(rows, key=lambda row: len(row.ids))
    lengths = np.array([len(row.ids) for row in ordered])
    middles = (lengths.cumsum() - lengths / 2) / lengths.sum()
    groups: list[list[Any]] = [[] for _ in range(count)]
    for row, middle in zip(ordered, middles, strict=True):
        groups[min(count - 1, int(middle * count))].append(row)
    return groups
