"""Cases for dropout that differences can judge. test_modes.py has those with a random mask."""

import numpy as np
import torch

from rule_cases.case import Case, Const, normal


def _murmur3(key):
    def times(x, factor, rotation=0):
        x = x * factor % 2**32
        return (x << rotation | x >> 32 - rotation) % 2**32

    mixed = (times(times(key, 0xCC9E2D51, 15), 0x1B873593, 13) * 5 + 0xE6546B64) % 2**32 ^ 4
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        mixed = times(mixed ^ mixed >> shift, factor)
    return mixed


def _seeded(x, seed):
    signed = np.uint32([_murmur3(place ^ int(seed)) for place in range(x.numel())]).view(np.int32)
    return x * torch.tensor(signed >= -(2**30)).reshape(x.shape) / 0.75


CASES = [
    Case(
        "onnxtrain.SeededDropout", [normal(3, 7), np.int32([5])], {"ratio": 0.25}, reference=_seeded
    ),
    Case("Dropout", [normal(3, 4)]),
    Case("Dropout", [normal(3, 4)], {"ratio": 0.3}, opset=10),
    Case("Dropout", [normal(3, 4), Const(np.float32(0.3)), np.array(False)], note="switched off"),
]
