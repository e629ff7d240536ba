"""Cases for short convolutions, linear attention and three-axis rotary positions."""

import numpy as np
import torch
from graphs import MICROSOFT

from onnxtrain.passes.unpadding import map_tokens
from rule_cases.case import Case, Const, ints, normal, positive, random

_CONV, _ATTENTION = f"{MICROSOFT}.CausalConvWithState", f"{MICROSOFT}.LinearAttention"
_ROWS = [ints(1, 2, 3, 4), ints(1, 2, 5), ints(6, 2)]
_SLOTS, _OWNERS, *_ = map_tokens(_ROWS, share_prefixes=True).feeds.values()
_TOKENS = _OWNERS.shape[1]
_HEADS = {"key_heads": 1, "value_heads": 2}


def _pick(x, places):
    return x[places[..., 0], places[..., 1]]


def _convolve(x, taps, bias, slots, owners):
    rows = torch.nn.functional.pad(_pick(x, slots).mT, (len(taps) - 1, 0))
    return _pick(torch.conv1d(rows, taps.T[:, None], bias, groups=len(bias)).mT, owners)


def _recur(q, k, v, decay, beta, slots, owners):
    q, k, v, decay, beta = (_pick(x, slots) for x in (q, k, v, decay, beta))
    q, k, v = q[:, :, None, None], k[:, :, None, None], v.unflatten(2, (2, 1, -1))
    state, outputs = torch.zeros(len(q), 2, q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * decay[:, t, :, None, None].exp()
        state = state + k[:, t].mT * beta[:, t, :, None, None] * (v[:, t] - k[:, t] @ state)
        outputs.append((q[:, t] @ state).flatten(1))
    return _pick(torch.stack(outputs, 1), owners)


def _operands(rows, length, key_heads, heads):
    q, k = (normal(rows, length, key_heads * 3) / 2 for _ in "qk")
    gates = -positive(rows, length, heads) / 8, positive(rows, length, heads) / 3
    return [q, k, normal(rows, length, heads * 2), *gates]


def _attention(rows, length, key_heads, heads, past=False, **attributes):
    q, k, v, decay, beta = _operands(rows, length, key_heads, heads)
    decay = None if attributes.get("update_rule") == "delta" else decay
    inputs = [q, k, v, normal(rows, heads, 3, 2) if past else None, decay, beta]
    attributes |= {"q_num_heads": key_heads, "kv_num_heads": heads}
    return Case(_ATTENTION, inputs, attributes, "y,state", declarations=("static",))


def _rotary(shape, half, **attributes):
    angles = 3 * normal(9, half)
    tables = Const(np.cos(angles)), Const(np.sin(angles))
    inputs = [normal(*shape), random.integers(0, 9, (3, 2, 3)), *tables]
    return Case(f"{MICROSOFT}.MRotaryEmbedding", inputs, attributes)


CASES = [
    Case(
        _CONV,
        [normal(2, 3, 5), normal(3, 1, 3), normal(3), normal(2, 3, 2)],
        {"activation": "silu"},
        "y,state",
    ),
    Case(_CONV, [normal(2, 3, 2), normal(3, 1, 4)], outputs="y,state", note="a short row"),
    Case(_CONV, [normal(1, 2, 7), normal(2, 1, 3), None, normal(1, 2, 4)], {"dilation": 2}, "y,s"),
    Case(
        _CONV,
        [normal(2, 5, 3), normal(3, 1, 2), None, normal(2, 1, 3)],
        {"channels_last": 1},
        "y,state",
        declarations=("static", "dynamic"),
    ),
    Case(
        "onnxtrain.CausalConv",
        [normal(1, _TOKENS, 4), normal(3, 4), normal(4), _SLOTS, _OWNERS],
        reference=_convolve,
    ),
    _attention(2, 4, 2, 4, past=True),
    _attention(1, 37, 1, 1, scale=0.7),
    _attention(1, 3, 2, 2, past=True, update_rule="delta"),
    Case(
        "onnxtrain.DeltaRule",
        [*_operands(1, _TOKENS, 1, 2), None, _SLOTS, _OWNERS],
        _HEADS,
        reference=_recur,
        declarations=("static",),
    ),
    Case(
        f"{MICROSOFT}.LinearAttentionGate",
        [normal(2, 3, 4), normal(4), -positive(4), normal(2, 3, 4)],
        outputs="y,beta",
    ),
    *(
        Case(f"{MICROSOFT}.GatedRMSNorm", [2 * normal(2, 3, 8), normal(4), normal(2, 3, 8)], each)
        for each in ({}, {"activation": "sigmoid", "epsilon": 0.1})
    ),
    _rotary((2, 3, 16), 4, num_heads=2, mrope_section=[2, 1, 1]),
    _rotary(
        (2, 2, 3, 16),
        6,
        num_heads=2,
        rotary_embedding_dim=12,
        mrope_section=[2, 2, 2],
        mrope_layout=1,
        interleaved=1,
        scale=1.5,
    ),
]
