"""Running each contender in a process of its own, and describing the machine."""

import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def run_python(*arguments):
    """The command's standard output, and its peak resident bytes as the kernel counts them."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = ("onnxruntime", "torch", "transformers", "peft")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cpu = names[0] if names else platform.processor()
    return f"{cpu}, {psutil.cpu_count(logical=False)} cores; {versions}"
