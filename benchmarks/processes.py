"""Running each contender in a process of its own, and describing the machine.

On Linux a child's peak memory starts at its parent's. So whatever imports this module must stay
small, and leave NumPy and all that is heavier to its children.
"""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("onnxruntime", "torch", "transformers", "peft", "bitsandbytes")


class RunError(Exception):
    """A process failed. The message is its cause, in one line."""


def run(command, log):
    """The command's standard output, and its peak resident bytes as the kernel counts them."""
    with tempfile.TemporaryFile("w+") as output, log.open("w") as errors:
        try:
            process = subprocess.Popen([*map(str, command)], stdout=output, stderr=errors, cwd=ROOT)
        except OSError as error:
            raise RunError(str(error)) from error
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = code = os.waitstatus_to_exitcode(status)
        if code:
            raise RunError(f"{_cause(code, log)} (logs/{log.name})")
        output.seek(0)
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cause(code, log):
    if code < 0:
        return f"killed by signal {-code}"
    lines = [line.strip(" │╭╮╰╯─") for line in log.read_text(errors="replace").splitlines()]
    lines = [line for line in lines if line]
    errors = [line for line in lines if "error:" in line.lower()]
    return (errors or lines or [f"exit status {code}"])[-1][:300]


def records(output):
    """The JSON lines of an output, without what libraries print between them."""
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"')]


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    cpu = names[0] if names else platform.processor()
    return f"{cpu}, {psutil.cpu_count()} logical cores, {platform.system()}; {versions}"


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
