"""Whether the expansions that are being written are for a GPU.

A CPU wants blocks that stay in its cache, and skips work by looking at the data. A GPU wants few
large kernels, and stalls whenever the host waits for a size that it has computed.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_FOR_GPU = contextvars.ContextVar("for_gpu", default=False)


def for_gpu() -> bool:
    return _FOR_GPU.get()


@contextlib.contextmanager
def written_for(*, gpu: bool) -> Iterator[None]:
    token = _FOR_GPU.set(gpu)
    try:
        yield
    finally:
        _FOR_GPU.reset(token)
