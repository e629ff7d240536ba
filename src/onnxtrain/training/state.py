"""What a checkpoint holds of a run. It is stored whole, however the ranks divide it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping

from onnxtrain.graph import mapping
from onnxtrain.graph.storage import Array
from onnxtrain.training import checkpoints
from onnxtrain.training.checkpoints import Checkpoint
from onnxtrain.training.optimizers import AdamW, state_of
from onnxtrain.training.run_folder import RunFolder
from onnxtrain.training.step import Strategy

_OWNERS: dict[str, Callable[[str], str]] = {
    "parameters": lambda key: key,
    "optimizer": lambda key: key.rpartition("/")[0],
    "remembered": lambda key: "",
}
"""From an array's key to the parameter that it belongs to."""


class State:
    def __init__(self, strategy: Strategy, optimizer: AdamW) -> None:
        self._strategy, self._optimizer = strategy, optimizer

    @property
    def bytes(self) -> int:
        """This rank's weights, gradients and optimizer state."""
        held = sum(array.nbytes for group in self._groups().values() for array in group.values())
        return held + self._strategy.stores[1].nbytes

    def save(self, folder: RunFolder, step: int, spared: int | None) -> None:
        groups = {kind: self._gathered(kind, parts) for kind, parts in self._groups().items()}
        if self._strategy.leads:
            checkpoints.save(folder.checkpoints, step, folder.settle_log(), groups, spared)
        else:
            for group in groups.values():
                deque(group, maxlen=0)

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Only the leader has the checkpoint."""
        strategy, groups = self._strategy, self._groups()
        for kind, parts in groups.items():
            owner, stored = _OWNERS[kind], getattr(checkpoint, kind, None)
            if stored is not None:
                shapes = {key: strategy.shape(owner(key), part) for key, part in parts.items()}
                checkpoints.require_shapes(stored, shapes)
            for key, part in parts.items():
                strategy.scatter(owner(key), part, None if stored is None else stored[key])
                mapping.release()
        self._optimizer.load_state_dict(groups["optimizer"])

    def _groups(self) -> dict[str, dict[str, Array]]:
        parameters = self._strategy.parameters | self._strategy.network.buffers
        groups = {"parameters": parameters, "optimizer": state_of(self._optimizer)}
        remembered = self._strategy.learner.remembered
        return groups | ({"remembered": remembered} if remembered else {})

    def _gathered(self, kind: str, parts: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        return ((key, self._strategy.gather(_OWNERS[kind](key), a)) for key, a in parts.items())
