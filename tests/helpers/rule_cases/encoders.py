"""Cases for the operators that the runtime's transformer optimizer fuses."""

import numpy as np
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal, positive, random


class FirstOutputCase(Case):
    """For a node that must name an integer output, which takes no gradient."""

    def model(self, shapes="static"):
        model = super().model(shapes)
        del model.graph.output[1:]
        return model


def int32(*values):
    return ints(*values, dtype=np.int32)


def attention(note, mask=None, *, past=0, bias=None, widths=(4, 4, 4), fed=False, **attributes):
    if len(set(widths)) > 1:
        attributes["qkv_hidden_sizes"] = widths
    # The runtime infers a width of 0 from a bias of symbolic size, so most cases store theirs.
    shift = normal(sum(widths))
    projection = [normal(5, sum(widths)) / 3, shift if fed else Const(shift)]
    return Case(
        f"{MICROSOFT}.Attention",
        [normal(2, 3, 5), *projection, mask, normal(2, 2, 2, past, 2) if past else None, bias],
        {"num_heads": 2, **attributes},
        outputs="y,present" if past else "y",
        note=note,
        declarations=("static", "unknown" if fed else "dynamic"),
    )


def embedding(note, *, segments=True, positions=None):
    ids, kinds = int32([0, 4, 4], [2, 1, 0]), int32([0, 0, 1], [0, 1, 1]) if segments else None
    tables = [normal(5, 6), normal(4, 6), normal(2, 6) if segments else None]
    return Case(
        f"{MICROSOFT}.EmbedLayerNormalization",
        [ids, kinds, *tables, normal(6), normal(6), int32([1, 1, 1], [1, 1, 0]), positions],
        {"epsilon": 0.1},
        outputs="y,,sum",
        note=note,
    )


def quantized_embedding():
    stored = [
        Const(random.integers(0, 4, shape, np.uint8)) for shape in ((5, 6), (4, 6), (2, 6), 6, 6)
    ]
    ids, kinds = int32([0, 4, 4], [2, 1, 0]), int32([0, 0, 1], [0, 1, 1])
    grid = [*(positive() for _ in stored), *(Const(np.uint8(zero)) for zero in (1, 2, 0, 3, 1))]
    return FirstOutputCase(
        f"{MICROSOFT}.QEmbedLayerNormalization",
        [ids, kinds, *stored, None, *grid],
        {"epsilon": 0.1},
        outputs="y,lengths",
    )


_KEYS = int32([1, 1, 0], [1, 0, 1])

CASES = [
    attention("plain", fed=True),
    attention("fed bias and past", past=1, fed=True),
    attention("lengths", int32(3, 2)),
    attention("ends and starts", int32(3, 2, 1, 0)),
    attention("key mask", _KEYS),
    attention("weak mask", _KEYS, mask_filter_value=-1.0, scale=0.4),
    attention("full mask", np.stack([_KEYS, _KEYS[::-1], _KEYS], 1)),
    attention("wider values", widths=(4, 4, 6)),
    attention("attention bias", _KEYS, bias=normal(1, 2, 3, 3)),
    attention("causal", _KEYS, unidirectional=1),
    attention("past", past=2, unidirectional=1),
    attention("masked past", int32([0, 1, 1, 1], [1, 1, 1, 0]), past=1, unidirectional=1),
    quantized_embedding(),
    embedding("segments"),
    embedding("no segments", segments=False),
    embedding("positions", positions=int32([3, 1, 1], [0, 2, 3])),
    embedding("shared positions", positions=int32([3, 1, 1])),
]
