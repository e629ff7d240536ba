"""Sizes and times, as people write and read them."""

import re

from onnxtrain.errors import OnnxTrainError

_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?)b?", text.strip().lower())
    if not found or not (size := int(float(found[1]) * _UNITS[found[2] + "b"])):
        raise OnnxTrainError(f'--max-memory "{text}" is not a size. Write it like 500MB or 2.5GB.')
    return size


def parse_limits(text: str) -> int | dict[str, int]:
    """One size, or a list such as `cuda=6GB,cpu=8GB`. In that, a size alone is the CPU's."""
    if "=" not in text:
        return parse_bytes(text)
    pairs = [part.rpartition("=")[::2] for part in text.split(",")]
    limits = {device_key(name or "cpu"): parse_bytes(size) for name, size in pairs}
    if len(limits) < len(pairs):
        raise OnnxTrainError(f'--max-memory "{text}" names a device twice. Give each one size.')
    return limits


def device_key(name: object) -> str:
    return str(name).strip().lower().replace("cpu:0", "cpu")


def show_limits(limits: int | dict[str, int]) -> str:
    if isinstance(limits, dict):
        return ",".join(f"{name}={show_bytes(size)}" for name, size in limits.items())
    return show_bytes(limits)


def show_bytes(size: float) -> str:
    return (
        f"{size / 1e6:.0f}MB" if size < 1e9 else f"{size / 1e9:.2f}".rstrip("0").rstrip(".") + "GB"
    )


def show_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
