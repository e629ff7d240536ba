"""A loop over batches of arrays."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnxtrain.arguments import explained
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.runtime.module import Module
from onnxtrain.training.optimizers import SGD, AdamW, clip_grad_norm


@explained
def fit(
    module: Module,
    batches: Iterable[Mapping[str, Any] | Sequence[Any]],
    optimizer: AdamW | SGD,
    *,
    epochs: int = 1,
    max_grad_norm: float | None = None,
) -> list[float]:
    """Make an update for each batch, in the module's current mode. Returns each update's loss.

    A batch is a dictionary of arrays, or a tuple in the order of `module.input_names`.
    """
    if LOSS not in module.output_names:
        raise OnnxTrainError("`fit` needs a module with a `loss`, such as CrossEntropy().")
    if epochs > 1 and isinstance(batches, Iterator):
        raise OnnxTrainError("An iterator runs out after one epoch. Pass a list, or epochs=1.")
    losses, skipped = [], 0
    for _ in range(epochs):
        for batch in batches:
            module.zero_grad()
            outputs, saved = module.forward(_named(batch, module.input_names))
            module.backward(saved)
            if max_grad_norm is not None:
                clip_grad_norm(module, max_grad_norm)
            skipped += not optimizer.step()
            losses.append(float(outputs[LOSS].sum()))
    module.zero_grad()
    if skipped:
        warnings.warn(f"fp16 overflowed in {skipped} steps, which were skipped.", stacklevel=3)
    return losses


def _named(batch: Mapping[str, Any] | Sequence[Any], names: list[str]) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    if not isinstance(batch, tuple | list) or len(batch) != len(names):
        raise OnnxTrainError(f"A batch must be a dictionary, or a tuple of: {listing(names)}.")
    return dict(zip(names, batch, strict=True))
