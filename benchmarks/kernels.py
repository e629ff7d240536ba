"""Each kernel's speed at SmolLM2-135M's sizes, as a share of the processor's measured peak.

Usage: python -m benchmarks.kernels
"""

import ctypes
import functools
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir

import hatch_build
from benchmarks.processes import machine
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.machine import cores
from onnxtrain.ops import library
from onnxtrain.ops.attention import ATTENTION, ATTENTION_GRADIENT
from onnxtrain.ops.cross_entropy import LINEAR_CROSS_ENTROPY
from onnxtrain.ops.delta_rule import DELTA_RULE
from onnxtrain.ops.expert_linear import EXPERT_LINEAR
from onnxtrain.ops.linear import LINEAR
from onnxtrain.passes.unpadding import map_tokens
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import CPU

ROWS, LENGTH, WIDTH, INNER, VOCABULARY, RANK = 2, 256, 576, 1536, 49152, 16
HEADS, KEY_HEADS = 9, 3
TOKENS = ROWS * LENGTH
_REPEATS = 30

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def quantized(rows, columns, bits=4):
    codes = random.integers(0, 256, (rows, columns * bits // 8), np.uint8)
    attributes = {"N": rows, "K": columns, "bits": bits, "block_size": 32}
    return [codes, 0.01 * normal(rows, columns // 32)], attributes


def cases():
    """Each one's title, whether it is in int8, its multiply-adds, and its node."""
    x, dy, low = normal(TOKENS, WIDTH), normal(TOKENS, INNER), normal(TOKENS, RANK)
    layer = TOKENS * WIDTH * INNER
    for bits in (4, 8):
        weights, sizes = quantized(INNER, WIDTH, bits)
        yield f"{bits}-bit matmul", True, layer, (LINEAR, [x, *weights], 1, sizes | {"transB": 1})
        yield f"{bits}-bit input gradient", True, layer, (LINEAR, [dy, *weights], 1, sizes)
    matrix = normal(WIDTH, INNER)
    yield "Float weight: matmul", True, layer, (LINEAR, [x, matrix], 1, {})
    yield "Float weight: input gradient", True, layer, (LINEAR, [dy, matrix], 1, {"transB": 1})
    yield "Float weight: its gradient", True, layer, (LINEAR, [x, dy], 1, {"transA": 1})
    weights, sizes = quantized(VOCABULARY, WIDTH)
    head = [x, *weights, None, None, random.integers(0, VOCABULARY, TOKENS)]
    node = LINEAR_CROSS_ENTROPY, head, 2, sizes | {"transB": 1}
    yield "Head, loss and gradient", True, 2 * TOKENS * WIDTH * VOCABULARY, node
    thin = TOKENS * INNER * RANK
    yield "LoRA's A", False, thin, (LINEAR, [dy, normal(RANK, INNER)], 1, {"transB": 1})
    yield "LoRA: the gradient of A", False, thin, (LINEAR, [low, dy], 1, {"transA": 1})
    yield "LoRA: the gradient of B", False, thin, (LINEAR, [dy, low], 1, {"transA": 1})
    maps = list(map_tokens([np.arange(LENGTH)] * ROWS, share_prefixes=False).feeds.values())[:2]
    fused = normal(1, TOKENS, WIDTH // HEADS * (HEADS + 2 * KEY_HEADS))
    inputs = [fused, None, None, *maps, normal(LENGTH, 32), normal(LENGTH, 32)]
    heads = {"num_heads": HEADS, "kv_num_heads": KEY_HEADS, "scale": 0.125}
    causal_half = TOKENS * LENGTH * WIDTH // 2
    yield "Attention", False, 2 * causal_half, (ATTENTION, inputs, 1, heads)
    node = ATTENTION_GRADIENT, [*inputs, None, x[None]], 1, heads
    yield "Attention's gradient", False, 5 * causal_half, node
    yield from newer_cases()


def newer_cases():
    """Experts that get 64 tokens each, and Qwen3.5-0.8B's recurrence."""
    experts, rows, columns = 16, 1024, 2048
    (codes, scales), sizes = quantized(experts * rows, columns)
    stack = [codes.reshape(experts, rows, -1), scales, None, None]
    chosen, work = random.integers(0, experts, (TOKENS, 2)), 2 * TOKENS * rows * columns
    node = EXPERT_LINEAR, [normal(TOKENS, columns), *stack, chosen], 1, sizes | {"transB": 1}
    yield "Experts", True, work, node
    node = EXPERT_LINEAR, [normal(TOKENS, 2, rows), *stack, chosen], 1, sizes | {"sums": 1}
    yield "Experts' input gradient", True, work, node
    heads, width = 16, 128
    q, k, v = (normal(ROWS, LENGTH, heads * width) / width**0.5 for _ in "qkv")
    gate, counts = (
        np.abs(normal(ROWS, LENGTH, heads)) / 4,
        {"key_heads": heads, "value_heads": heads},
    )
    inputs, passes = [q, k, v, -gate, gate], TOKENS * heads * width * width
    yield "The delta rule", False, 3 * passes, (DELTA_RULE, inputs, 1, counts)
    node = f"{DELTA_RULE}Gradient", [*inputs, None, None, None, v], 5, counts
    yield "The delta rule's gradient", False, 9 * passes, node


def runner(int8, operator, arrays, outputs, attributes):
    compute, builder = Compute.named("cpu", "int8" if int8 else "fp32"), Builder(21)
    target = compute.target({"": 21, "com.microsoft": 1}, CPU)
    feeds = {f"x{index}": array for index, array in enumerate(arrays) if array is not None}
    values = {n: ir.val(n, ir.DataType.from_numpy(a.dtype), a.shape) for n, a in feeds.items()}
    inputs = [values.get(f"x{index}") for index in range(len(arrays))]
    made = builder.emit(operator, [v and Tensor(builder, v) for v in inputs], outputs, **attributes)
    results = [tensor.value for tensor in made]
    session, _ = target.load(target.lower(builder.nodes), list(values.values()), results)
    return functools.partial(session.run, feeds)


def peak_runners(name):
    """Functions that keep every core busy, and the operations in a call: floats, then integers."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "peak.so")
        hatch_build.compile_library([Path(__file__).with_name("peak.cpp")], name, path)
        loops, pool, rounds = ctypes.CDLL(path), ThreadPoolExecutor(), 500_000
    for loop in (loops.floats, loops.integers):
        loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_int64

        def run(loop=loop):
            return sum(pool.map(loop, [rounds] * cores()))

        yield run, run()


def main():
    name = library.kernels().name
    timed = [("", False, count, run) for run, count in peak_runners(name)]
    timed += [(title, int8, 2 * n, runner(int8, *node)) for title, int8, n, node in cases()]
    # They take turns, so that a slow spell of the machine falls on all alike.
    rounds = [
        [min(timeit.repeat(e[3], number=1, repeat=2)) for e in timed] for _ in range(_REPEATS)
    ]
    rates = [
        each[2] / seconds / 1e9 for each, seconds in zip(timed, np.min(rounds, 0), strict=True)
    ]
    print(f"{machine()}; {name} kernels on {cores()} threads")
    print(f"Peaks: {rates[1]:.0f} GOP/s in int8, and {rates[0]:.0f} in float32.\n")
    print("| Kernel | Arithmetic | GOP/s | Share of its peak |\n|---|---|---|---|")
    for (title, int8, _, _), rate in list(zip(timed, rates, strict=True))[2:]:
        kind = "int8" if int8 else "float32"
        print(f"| {title} | {kind} | {rate:.0f} | {rate / rates[int8]:.0%} |")


if __name__ == "__main__":
    main()
