"""Cases for convolution, pooling and the norms of images."""

import numpy as np
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal, off_zero, positive, random

RANKED = ("static", "dynamic")


def distinct(*shape):
    """Values too far apart for a step of the differences to change their order."""
    size = np.prod(shape)
    return (0.2 * (random.permutation(size) - size / 2)).reshape(shape).astype(np.float32)


def _conv(operator, x, w, bias=None, **attributes):
    inputs = [normal(*x), normal(*w), *([normal(bias)] if bias else [])]
    tells_rank = attributes.keys() & {"strides", "pads", "dilations", "kernel_shape"}
    declarations = (*RANKED, "unknown") if tells_rank else RANKED
    return Case(operator, inputs, attributes, declarations=declarations)


CONVOLUTIONS = [
    _conv("Conv", (2, 2, 5, 4), (3, 2, 3, 2), 3, pads=[1, 0, 2, 1]),
    _conv("Conv", (2, 3, 3, 2), (2, 3, 1, 1)),
    _conv("Conv", (2, 2, 8, 7), (3, 2, 3, 2), strides=[2, 3], dilations=[1, 2], pads=[0, 1, 0, 2]),
    _conv("Conv", (2, 4, 6, 5), (6, 2, 2, 3), 6, group=2, strides=[2, 1], dilations=[2, 1]),
    _conv("Conv", (2, 3, 4, 4), (3, 1, 3, 3), group=3, pads=[1, 1, 1, 1]),
    _conv("Conv", (2, 2, 6, 5), (4, 1, 3, 3), group=2, strides=[2, 2], auto_pad="SAME_UPPER"),
    _conv("Conv", (1, 2, 6, 5), (2, 2, 3, 2), strides=[2, 1], auto_pad="SAME_LOWER"),
    _conv("Conv", (1, 2, 8, 6), (2, 2, 1, 1), strides=[4, 2], auto_pad="SAME_UPPER"),
    _conv("Conv", (1, 2, 6, 5), (2, 2, 3, 2), strides=[2, 2], auto_pad="VALID"),
    _conv("Conv", (2, 2, 9), (3, 2, 3), 3, strides=[2], pads=[4, 1]),
    _conv("Conv", (2, 2, 3, 4, 3), (2, 2, 2, 3, 1), strides=[1, 2, 2], pads=[1, 0, 0, 0, 1, 0]),
    _conv("Conv", (2, 2, 3, 3, 3), (2, 1, 2, 2, 2), group=2),
    _conv("ConvTranspose", (2, 2, 3, 2), (2, 3, 2, 2), 3, strides=[2, 2]),
    _conv("ConvTranspose", (2, 4, 3, 2), (4, 3, 3, 2), 6, group=2, dilations=[2, 1]),
    _conv(
        "ConvTranspose",
        (1, 2, 3, 3),
        (2, 2, 3, 3),
        strides=[2, 3],
        pads=[1, 2, 0, 1],
        output_padding=[1, 2],
    ),
    _conv("ConvTranspose", (1, 2, 3, 3), (2, 2, 3, 3), strides=[3, 2], output_shape=[10, 7]),
    *(
        _conv("ConvTranspose", (1, 2, 3, 3), (2, 2, 3, 4), strides=[2, 2], auto_pad=mode)
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    _conv("ConvTranspose", (2, 2, 4), (2, 3, 3), strides=[2], pads=[1, 0]),
    _conv("ConvTranspose", (1, 2, 2, 3, 2), (2, 2, 2, 2, 3), strides=[2, 1, 2]),
    Case("Col2Im", [normal(2, 8, 6), Const(ints(3, 4)), Const(ints(2, 2))]),
    Case(
        "Col2Im",
        [normal(1, 6, 6), ints(4, 5), ints(2, 3)],
        {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]},
    ),
    Case(
        f"{MICROSOFT}.FusedConv",
        [normal(2, 2, 3, 3) / 3, normal(2, 2, 2, 2) / 3, normal(2), normal(2, 2, 3, 2)],
        {"activation": "Tanh", "pads": [1, 0, 0, 0]},
    ),
    Case(
        f"{MICROSOFT}.FusedConv",
        [off_zero(2, 1, 3, 3), off_zero(2, 1, 1, 1)],
        {"activation": "LeakyRelu", "activation_params": [0.2], "kernel_shape": [1, 1]},
    ),
    Case(
        f"{MICROSOFT}.FusedGemm",
        [normal(2, 3), normal(4, 3), normal(4)],
        {"activation": "Sigmoid", "transB": 1, "alpha": 0.5},
    ),
    Case(
        f"{MICROSOFT}.FusedGemm",
        [off_zero(3, 1), off_zero(1, 4)],
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
    ),
]

_WINDOWS = [
    ((2, 2, 5, 4), {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}),
    ((1, 2, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": 1}),
    ((1, 1, 6, 6), {"kernel_shape": [2, 2], "dilations": [2, 3], "pads": [1, 1, 0, 1]}),
    ((1, 1, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 1, 6, 5), {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ((2, 2, 6), {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
    ((1, 2, 3, 4, 3), {"kernel_shape": [2, 2, 2], "strides": [1, 2, 2]}),
]

POOLS = [
    *(Case("MaxPool", [distinct(*shape)], window) for shape, window in _WINDOWS),
    Case("MaxPool", [distinct(1, 2, 3, 4)], {"kernel_shape": [2, 2], "storage_order": 1}),
    *(
        Case("AveragePool", [normal(*shape)], {**window, "count_include_pad": include})
        for shape, window in _WINDOWS
        for include in (0, 1)
    ),
    *(Case("LpPool", [off_zero(*shape)], window) for shape, window in _WINDOWS),
    *(Case("LpPool", [off_zero(1, 2, 5)], {"kernel_shape": [2], "p": p}) for p in (1, 3)),
    *(Case("GlobalAveragePool", [normal(*shape)]) for shape in [(2, 3, 2, 4), (2, 3, 4)]),
    *(Case("GlobalMaxPool", [distinct(*shape)]) for shape in [(2, 3, 2, 2), (1, 2, 2, 3, 2)]),
    *(Case("GlobalLpPool", [off_zero(2, 2, 3, 2)], {"p": p}, opset=21) for p in (2, 3)),
    Case(
        "MaxUnpool",
        [normal(1, 2, 2, 2), ints(1, 3, 8, 15, 16, 23, 29, 26).reshape(1, 2, 2, 2)],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
    ),
    Case(
        "MaxUnpool",
        [normal(1, 1, 2, 2), ints(6, 6, 16, 18).reshape(1, 1, 2, 2), Const(ints(1, 1, 5, 5))],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        note="a repeated index, and an output shape",
    ),
]

NORMS = [
    *(
        Case("BatchNormalization", [normal(*shape), normal(3), normal(3), normal(3), positive(3)])
        for shape in [(2, 3, 2, 2), (4, 3)]
    ),
    *(
        Case(
            "BatchNormalization",
            [normal(*shape), normal(3), normal(3), normal(3), positive(3)],
            {"training_mode": 1, "momentum": 0.7, "epsilon": 0.01},
            outputs="y,mean,variance",
        )
        for shape in [(2, 3, 2, 2), (6, 3)]
    ),
    *(
        Case("InstanceNormalization", [normal(*shape), normal(3), normal(3)])
        for shape in [(2, 3, 2, 3), (1, 3, 6)]
    ),
    Case("LRN", [normal(2, 5, 2, 2)], {"size": 3, "alpha": 0.8, "beta": 0.6, "bias": 1.5}),
    *(Case("LpNormalization", [off_zero(2, 3, 2)], {"p": p, "axis": 1}) for p in (1, 2)),
]

CASES = [*CONVOLUTIONS, *POOLS, *NORMS]
