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


def show_bytes(size: float) -> str:
    return (
        f"{size / 1e6:.0f}MB" if size < 1e9 else f"{size / 1e9:.2f}".rstrip("0").rstrip(".") + "GB"
    )


def show_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
