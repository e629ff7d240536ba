"""Cases for mixtures of experts."""

import numpy as np
import torch
from graphs import MICROSOFT

from rule_cases.case import Case, Const, apart, ints, normal, positive, random

_SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
_SWIGLU |= {"activation_alpha": 1.3, "activation_beta": 0.5}
_FIXED = ("static",)  # The experts' sizes are read off their weights.


def _logits(tokens, experts):
    return np.stack([2 * apart(experts) for _ in range(tokens)])


def _moe(rows, **attributes):
    halves = 2 if attributes["activation_type"] == "swiglu" else 1
    up, down = normal(5, 3 * halves, 4) / 2, normal(5, 4, 3)
    bias = normal(5, 3 * halves) / 2
    if attributes["activation_type"] == "relu":  # Away from the kink.
        up, bias = up / 8, 2 * np.sign(bias)
    inputs = [normal(*rows, 4), _logits(np.prod(rows), 5), up, bias, down, normal(5, 4)]
    return Case(f"{MICROSOFT}.MoE", inputs, {"k": 2} | attributes, declarations=_FIXED)


def _qmoe(bits, block, zeros=False, **attributes):
    def layer(rows):
        codes = random.integers(0, 256, (3, rows, 32 * bits // 8), np.uint8)
        scales = normal(3, rows, *([32 // block] if block else [])) / 2 ** (bits + 1)
        return [Const(codes), Const(scales), Const(normal(3, rows))]

    points = [Const(random.integers(0, 256, (3, rows, 1), np.uint8)) for rows in (64, 32)]
    inputs = [normal(2, 32), _logits(2, 3), *layer(64), *layer(32)]
    inputs += [None] * 3 + points if zeros else []
    attributes |= _SWIGLU | {"k": 2, "expert_weight_bits": bits}
    attributes |= {"block_size": block} if block else {}
    return Case(f"{MICROSOFT}.QMoE", inputs, attributes, note=f"{bits} bits in {block}, {zeros=}")


_CHOSEN = ints([[2, 0], [0, 3], [2, 3]])


def _expert_linear(sums, flipped):
    def reference(x, matrix, *others):
        *bias, chosen = others
        matrices = (matrix.mT if flipped else matrix)[chosen]
        y = ((x if sums else x[..., None, :])[..., None, :] @ matrices)[..., 0, :]
        return y.sum(-2) if sums else y + bias[0][chosen]

    x = normal(1, 3, *[2] * sums, 4)
    matrix = normal(4, *(4, 5)[:: -1 if flipped else 1])
    inputs = [x, matrix, None, None, None if sums else normal(4, 5), _CHOSEN]
    attributes = {"sums": sums, "transB": flipped}
    return Case(
        "onnxtrain.ExpertLinear", inputs, attributes, reference=reference, declarations=_FIXED
    )


def _swiglu(x, factors):
    gate, linear = x[..., ::2].clamp(max=0.9), x[..., 1::2].clamp(-0.9, 0.9)
    return gate * torch.sigmoid(1.7 * gate) * (linear + 1) * factors[..., None]


CASES = [
    _moe((2, 3), normalize_routing_weights=1, **_SWIGLU),
    _moe((3,), normalize_routing_weights=0, **_SWIGLU),
    *(_moe((3,), activation_type=kind) for kind in ("relu", "gelu", "silu", "identity")),
    _qmoe(4, 16, normalize_routing_weights=1),
    _qmoe(4, 32, normalize_routing_weights=0),
    _qmoe(4, 16, zeros=True),
    _qmoe(4, 0),
    _qmoe(8, 0),
    *(_expert_linear(sums, flipped) for sums in (0, 1) for flipped in (0, 1)),
    Case(
        "onnxtrain.SwiGLU",
        [normal(2, 3, 10), positive(2, 3)],
        {"alpha": 1.7, "beta": 1.0, "limit": 0.9},
        reference=_swiglu,
        declarations=_FIXED,
    ),
    Case(f"{MICROSOFT}.GatedAdd", [normal(2, 3, 4), normal(2, 3, 4), normal(2, 3, 1)]),
]
