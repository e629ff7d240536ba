"""Ranks as processes on loopback. Run as a script, this is one rank of the command."""

import contextlib
import json
import os
import socket
import subprocess
import sys

from forks import Fork

SMALL = {
    "partition.stages.STAGE_WEIGHTS": 10_000,
    "runtime.plan._MICRO_BATCH_TOKENS": [48],
    "training.checkpoints.FILE_BYTES": 100_000,
}
"""So that a tiny model has several stages, micro-batches and checkpoint files."""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def started(commands, patches=SMALL, hosts=None):
    """A rank for each command. `hosts` give each a prefix for its command, and its variables."""
    return _ranks(__file__, [[json.dumps(patches), *each] for each in commands], hosts)


@contextlib.contextmanager
def _ranks(script, commands, hosts=None):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": len(commands), "LOCAL_WORLD_SIZE": len(commands)}
    processes = []
    try:
        for rank, command in enumerate(commands):
            prefix, own = hosts[rank] if hosts else ([], {})
            own = shared | {"RANK": rank, "LOCAL_RANK": rank} | own
            variables = os.environ | {name: str(value) for name, value in own.items()}
            processes.append(_start(prefix, script, list(map(str, command)), variables))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def _start(prefix, script, arguments, variables):
    if not prefix:
        return Fork(script, arguments, variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*prefix, sys.executable, script, *arguments], env=variables, **pipes)


def run_script(script, *arguments):
    """On two ranks, with the variables that torchrun would give them."""
    with _ranks(script, [arguments] * 2, [([], {"DS_ACCELERATOR": "cpu"})] * 2) as processes:
        for process in processes:
            _, said = process.communicate(timeout=900)
            assert process.returncode == 0, said[-6000:]


def run(count, *arguments, **options):
    """The leader's JSON result. The other ranks must print nothing."""
    with started([[*arguments, "--json"]] * count, **options) as processes:
        outputs = [process.communicate(timeout=180) for process in processes]
    assert [process.returncode for process in processes] == [0] * count, outputs
    assert not any(out or "step" in err for out, err in outputs[1:])
    return json.loads(outputs[0][0])


if __name__ == "__main__":
    import importlib

    from onnxtrain.cli.main import main

    for target, value in json.loads(sys.argv.pop(1)).items():
        module, _, name = target.rpartition(".")
        setattr(importlib.import_module(f"onnxtrain.{module}"), name, value)
    main()
