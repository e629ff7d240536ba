"""Cases for fused attention and rotary embedding."""

import numpy as np
import torch
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal

HEADS, SHARED, WIDTH = 4, 2, 16


def tables(half, *leading):
    angles = normal(*(leading or (12,)), half)
    return [Const(np.cos(angles)), Const(np.sin(angles))]


def grouped(note, *, lengths=(4, 4), new=4, past=None, packed=False, half=0, width=WIDTH, **extra):
    """`lengths` counts each row's cached and new tokens. `extra` holds inputs and attributes."""
    rows, total = len(lengths), max(*lengths, new)
    widths = [count * width for count in (HEADS, SHARED, SHARED)]
    qkv = [normal(rows, new, size) for size in widths]
    inputs = [np.concatenate(qkv, -1), None, None] if packed else qkv
    inputs += [None if past is None else normal(rows, SHARED, past, width) for _ in "kv"]
    inputs += [ints(*lengths, dtype=np.int32) - 1, np.array(total, np.int32)]
    inputs += tables(half) if half else [None, None]
    inputs += [extra.pop(name, None) for name in ("positions", "bias", "sink")]
    attributes = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": int(half > 0), **extra}
    return Case(f"{MICROSOFT}.GroupQueryAttention", inputs, attributes, "y,key,value", note)


def multi_head(note, *, keys=4, split_keys=False, past=None, **extra):
    shape = (2, 2, keys, 4) if split_keys else (2, keys, 8)
    inputs = [normal(2, extra.pop("queries", 3), 8), normal(*shape), normal(*shape)]
    inputs += [extra.pop(name, None) for name in ("bias", "mask", "attention_bias")]
    inputs += [None if past is None else normal(2, 2, past, 4) for _ in "kv"]
    outputs = "y" if past is None else "y,key,value"
    attributes = {"num_heads": 2, **extra}
    operator, ranked = f"{MICROSOFT}.MultiHeadAttention", ("static", "dynamic")
    return Case(operator, inputs, attributes, outputs, note, declarations=ranked)


def rotary(note, x, positions, half, **attributes):
    inputs = [x, positions, *tables(half)]
    return Case(f"{MICROSOFT}.RotaryEmbedding", inputs, attributes, note=note)


def _causal(q, k, v, last):
    y = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, torch.arange(k.shape[2]) <= last, scale=0.5, enable_gqa=True
    )
    return y.transpose(1, 2).flatten(2)


_HEADS = [normal(2, count, 3, 4) for count in (HEADS, SHARED, SHARED)]
_LAST = ints(0, 1, 2).reshape(1, 1, 3, 1)
_POSITIONS = ints([0, 1, 2], [5, 3, 4])
_KEYS = ints([1, 1, 1, 1], [1, 0, 1, 0], dtype=np.int32)

CASES = [
    grouped("separate"),
    grouped("packed", packed=True, scale=0.4),
    grouped("padded", lengths=(4, 2), half=8),
    grouped("interleaved rotary", half=8, rotary_interleaved=1, packed=True),
    grouped("partial rotary", half=8, width=32, lengths=(3,), new=3),
    grouped(
        "partial interleaved rotary", half=8, width=32, lengths=(3,), new=3, rotary_interleaved=1
    ),
    grouped("positions", half=8, positions=ints([2, 3, 4, 5], [0, 0, 1, 2])),
    grouped("window", local_window_size=2),
    grouped("window beyond the padding", lengths=(4, 1), local_window_size=2),
    grouped("padded window, smooth", lengths=(4, 1), local_window_size=2, smooth_softmax=1),
    grouped("softcap", softcap=1.5),
    grouped("sink", sink=normal(HEADS), lengths=(4, 3)),
    grouped("smooth softmax", smooth_softmax=1),
    grouped("bias", bias=normal(2, HEADS, 4, 4), softcap=1.5),
    grouped("shared bias", bias=normal(1, 1, 4, 4), lengths=(2, 4)),
    grouped("bidirectional", causal=0, lengths=(4, 3)),
    grouped("empty cache", past=0, half=8),
    grouped("next token", lengths=(4, 2), new=1, past=3, half=8, bias=normal(2, 1, 1, 4)),
    grouped(
        "next token, positions", lengths=(4, 2), new=1, past=3, half=8, positions=ints([7], [2])
    ),
    grouped("spare slots", lengths=(3, 2), new=1, past=5, bias=normal(1, HEADS, 1, 3)),
    grouped("later prompt", lengths=(5,), new=2, past=3, half=8, local_window_size=3),
    grouped(
        "everything",
        lengths=(4, 3),
        packed=True,
        half=8,
        local_window_size=3,
        softcap=2.0,
        sink=normal(HEADS),
        bias=normal(1, HEADS, 4, 4),
    ),
    multi_head("cross"),
    multi_head("causal", queries=4, unidirectional=1, scale=0.7),
    multi_head("input bias", bias=normal(24)),
    multi_head("split keys", split_keys=True, bias=Const(normal(24))),
    multi_head("key mask", mask=_KEYS),
    multi_head("weak mask", mask=_KEYS, mask_filter_value=-1.0),
    multi_head("lengths", mask=ints(4, 2, dtype=np.int32)),
    multi_head("full mask", mask=np.stack([_KEYS, _KEYS[::-1], _KEYS], 1)),
    multi_head("attention bias", attention_bias=normal(1, 2, 3, 4)),
    multi_head("cache", keys=3, past=2, unidirectional=1),
    Case("onnxtrain.Attend", [*_HEADS, _LAST], {"scale": 0.5}, reference=_causal),
    rotary("hidden", normal(2, 3, 16), _POSITIONS, 4),
    rotary("heads, interleaved", normal(2, 2, 3, 8), _POSITIONS, 4, interleaved=1),
    rotary("partial", normal(2, 3, 16), _POSITIONS, 2, rotary_embedding_dim=4, num_heads=2),
    rotary("offset", normal(2, 3, 16), ints(2), 4),
    Case("RotaryEmbedding", [normal(2, 2, 3, 8), *tables(4), _POSITIONS], opset=23),
    Case(
        "RotaryEmbedding",
        [normal(2, 3, 16), *tables(2, 2, 3)],
        {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1},
        opset=23,
    ),
]
