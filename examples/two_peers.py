"""Two processes train a model's two stages, over a transport of their own.

    python examples/two_peers.py second stages/stage-1/model.onnx batches.safetensors 1.onnx &
    python examples/two_peers.py first stages/stage-0/model.onnx batches.safetensors 0.onnx
    onnxtrain join 0.onnx 1.onnx --output tuned.onnx

Each peer has only its own stage, and reads only its own tensors of the batches. The transport is
a plain socket, neither encrypted nor authenticated.
"""

import argparse
import socket
import time

import numpy as np
import safetensors.numpy

import onnxtrain

IN_FLIGHT = 2
"""Batches that go forward before any comes back. They make one update."""


class Link:
    """Sends dictionaries of arrays, each as a length and a safetensors file."""

    def __init__(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader = connection, connection.makefile("rb")

    def send(self, arrays):
        data = safetensors.numpy.save({n: np.require(a, None, "C") for n, a in arrays.items()})
        self._connection.sendall(len(data).to_bytes(8, "little") + data)

    def receive(self):
        return safetensors.numpy.load(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, count):
        if len(data := self._reader.read(count)) < count:
            raise SystemExit("The other peer has gone.")
        return data


def connect(address, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise SystemExit(f"No second peer listens at {address}.") from None
            time.sleep(0.1)


def first_half(module, link, batches):
    waiting = []
    for batch in batches:
        outputs, saved = module.forward({name: batch[name] for name in module.input_names})
        link.send(outputs)
        waiting.append(saved)
    for saved in waiting:
        module.backward(saved, link.receive())


def second_half(module, link, batches):
    # Every batch is read before any is answered, or both peers could wait to write.
    passes = []
    for batch in batches:
        values = batch | link.receive()
        passes.append(module.forward({name: values[name] for name in module.input_names}))
    for _, saved in passes:
        link.send(module.backward(saved, {"loss": 1 / len(batches)}))
    print(f"{np.mean([outputs['loss'] for outputs, _ in passes]):.9g}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["first", "second"])
    parser.add_argument("stage", help="this peer's model.onnx")
    parser.add_argument("batches", help="inputs and labels, with the batches along a first axis")
    parser.add_argument("output", help="where to write the trained stage")
    parser.add_argument("--host", default="127.0.0.1", help="where the second peer listens")
    parser.add_argument("--port", type=int, default=29600)
    parser.add_argument("--lr", type=float, default=1e-2)
    options = parser.parse_args()

    address = options.host, options.port
    if options.role == "first":
        module, half = onnxtrain.Module(options.stage), first_half
        connection = connect(address)
    else:
        module, half = onnxtrain.Module(options.stage, loss=onnxtrain.CrossEntropy()), second_half
        with socket.create_server(address) as server:
            connection, _ = server.accept()
    stacked = safetensors.numpy.load_file(options.batches)
    batches = [
        dict(zip(stacked, each, strict=True)) for each in zip(*stacked.values(), strict=True)
    ]
    optimizer = onnxtrain.AdamW(module, options.lr)
    with connection:
        link = Link(connection)
        for start in range(0, len(batches), IN_FLIGHT):
            half(module, link, batches[start : start + IN_FLIGHT])
            optimizer.step()
            module.zero_grad()
    module.export(options.output)


if __name__ == "__main__":
    main()
