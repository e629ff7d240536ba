"""Scripts in processes that start with the heavy packages imported, which saves seconds for each.

They end without shutting Python down, so a test of that needs a real process.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        *(f"onnxtrain.{name}" for name in ("cli.main", "jobs.finetuning", "transformers")),
        *(f"onnxtrain.distributed.{name}" for name in ("launch", "data", "pipeline", "zero3")),
        *("peft", "torch.onnx._internal.exporter._compat", "transformers.trainer"),
    ]
)


class Fork:
    """The part of `subprocess.Popen` that tests use, with piped text."""

    def __init__(self, script, arguments, variables):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("out", "err")]
        for file in self._files:
            file.touch()
        self.args = [str(script), *arguments]
        self._process = _SERVER.Process(target=_run, args=(self.args, variables, self._files))
        self._process.start()
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self._process.is_alive():
            raise subprocess.TimeoutExpired(self.args, timeout)
        return tuple(file.read_text() for file in self._files)


def _run(arguments, variables, files):
    gc.freeze()
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
