"""The memory and cores that this process has, container limits included."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

PROC, CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_MEMORY_FILES = {
    "memory.max": ("memory.current", ("active_file", "inactive_file")),
    "memory.high": ("memory.current", ("active_file", "inactive_file")),
    "memory.limit_in_bytes": (
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
"""For each version of control groups: the limit, the use, and the part of that which is cache."""


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    """The most that has been resident so far."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In bytes, unlike Linux's.
    # On Linux, getrusage starts from the peak of the parent process.
    found = re.search(r"VmHWM:\s*(\d+)", _text(PROC / "status"))
    return int(found[1]) * 1024 if found else resident_bytes()


def trim_heap() -> None:
    """Give back what has been freed. Only glibc keeps it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes() -> int:
    """How much more this process can take without swapping or being killed.

    Ranks on one machine divide it.
    """
    free = [psutil.virtual_memory().available]
    for group in _control_groups("memory"):
        for limit, (use, caches) in _MEMORY_FILES.items():
            with contextlib.suppress(ValueError):  # The file is missing, or says "max".
                stats = dict(line.split() for line in _text(group / "memory.stat").splitlines())
                held = int(_text(group / use)) - sum(int(stats.get(key, 0)) for key in caches)
                free.append(int(_text(group / limit)) - held)
    return max(0, int(min(free))) // _local_ranks()


@functools.cache
def cores() -> int:
    """The threads worth running: physical cores, within affinity, quota and OMP_NUM_THREADS.

    Ranks on one machine divide them.
    """
    limits = [_fast_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups("cpu"):
        old = (_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        with contextlib.suppress(ValueError):
            quota, period = map(int, _text(group / "cpu.max").split() or old)
            limits += [math.ceil(quota / period)] if quota > 0 else []
    asked, ranks = _count("OMP_NUM_THREADS"), _local_ranks()
    # torchrun sets it to 1 when it starts several ranks, so that value says nothing.
    return asked if asked > (1 if ranks > 1 else 0) else max(1, min(limits) // ranks)


def _fast_cores() -> int:
    """On a Mac with two kinds. Work is split evenly, so the others would hold each step up."""
    count = ctypes.c_int(0)
    if sys.platform == "darwin":
        size, ask = ctypes.c_size_t(ctypes.sizeof(count)), ctypes.CDLL(None).sysctlbyname
        ask(
            b"hw.perflevel0.physicalcpu",
            ctypes.byref(count),
            ctypes.byref(size),
            None,
            ctypes.c_size_t(0),
        )
    return count.value


def launched_ranks() -> int:
    """How many processes torchrun or its like started. It is 0 without one."""
    return _count("WORLD_SIZE") if "RANK" in os.environ else 0


def _local_ranks() -> int:
    return _count("LOCAL_WORLD_SIZE") or 1


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and those above it, each of which may set a limit."""
    for line in _text(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / group for group in (own, *own.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
