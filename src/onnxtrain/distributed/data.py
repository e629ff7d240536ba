"""Each rank has the whole model, and computes some of the rows."""

from collections.abc import Sequence
from typing import Any

from onnxtrain.arrays import flat_runs
from onnxtrain.distributed.ranks import Ranks, divide
from onnxtrain.runtime.store import Store
from onnxtrain.training.step import Pass


class DataParallel(Ranks):
    def _counted(self) -> Store:
        return Store(self.gradients if self.leads else {})

    def _run(self, rows: Sequence[Any], work: Pass) -> None:
        super()._run(divide(rows, self.size)[self.rank], work)
        if work.weight is not None:
            # A sum and not a mean: the weight is already that of the whole batch.
            for run in flat_runs(self.gradients.values()):
                self._add_up(run)
