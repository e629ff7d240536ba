"""Which precision a run computes in."""

from collections.abc import Callable

from onnxtrain.runtime.compute import Compute, Precision
from onnxtrain.tasks.settings import Settings


def choose(
    settings: Settings, earlier: Settings | None, is_quantized: bool, notify: Callable[[str], None]
) -> tuple[Precision, Precision]:
    """The run's own precision, and the one that it goes on in here. `earlier` is being resumed."""
    if settings.precision is not None:
        return settings.precision, settings.precision
    because = Compute.named(settings.device, "fp32").int8_obstacle
    if earlier is None:
        usual: Precision = "int8" if is_quantized and not because else "fp32"
        return usual, usual
    own = earlier.precision or "fp32"
    if own == "int8" and because:
        notify(f"The run began in int8, and goes on in fp32: {because}.")
        return own, "fp32"
    return own, own
