"""Cases for our own operators, which the stock runtime cannot judge."""

import numpy as np
import torch

from onnxtrain.losses import cross_entropy  # noqa: F401
from onnxtrain.passes.unpadding import map_tokens
from rule_cases.case import Case, Const, ints, normal


def _cross_entropy(smoothing):
    weights = np.float32([[1, 0, 2], [0.5, 1, 1]])

    def reference(logits, labels):
        each = torch.nn.functional.cross_entropy(
            logits.movedim(-1, 1), labels, reduction="none", label_smoothing=smoothing
        )
        return (each * torch.from_numpy(weights)).sum()

    inputs = [normal(2, 3, 7), ints([0, 6, 2], [2, 2, 5]), Const(weights)]
    inputs += [Const(np.float32(smoothing))] if smoothing else []
    return Case("onnxtrain.CrossEntropy", inputs, note=str(smoothing), reference=reference)


def _pick(x, places, *_):
    return x[places[..., 0], places[..., 1]]


_MAPS = list(
    map_tokens([ints(1, 2, 3), ints(1, 2, 4), ints(1, 5, 3)], share_prefixes=True).feeds.values()
)


def _attention(q, k, v, slots, owners):
    q, k, v = (_pick(x, slots).unflatten(2, (-1, 4)).transpose(1, 2) for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return _pick(y.transpose(1, 2).flatten(2), owners)


def _dense_attention(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(_BIAS)).transpose(
        1, 2
    )


_BIAS = np.linspace(-2, 2, 10, dtype=np.float32).reshape(2, 1, 1, 5)

CASES = [
    Case(
        "onnxtrain.DenseAttention",
        [*(normal(2, 5, 3, 4) for _ in "qkv"), Const(_BIAS)],
        {"scale": 0.5},
        reference=_dense_attention,
        declarations=("static", "dynamic"),
    ),
    Case(
        "onnxtrain.Activation",
        [normal(2, 3, 5), normal(2, 3, 5)],
        {"curve": 0, "alpha": 1.0},
        reference=lambda x, factor: torch.nn.functional.silu(x) * factor,
    ),
    Case(
        "onnxtrain.CausalAttention",
        [normal(1, 6, 16), normal(1, 6, 8), normal(1, 6, 8), *_MAPS[:2]],
        {"num_heads": 4, "kv_num_heads": 2, "scale": 0.5},
        reference=_attention,
        declarations=("static",),  # It is made only where a head's width is known.
    ),
    _cross_entropy(0.0),
    _cross_entropy(0.2),
    Case("onnxtrain.Spread", [normal(1, 6, 4), *_MAPS], reference=_pick),
    Case("onnxtrain.Collect", [normal(3, 3, 4), _MAPS[1]], reference=_pick),
]
