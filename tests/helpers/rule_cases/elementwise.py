"""Cases for trigonometry, and for functions with kinks."""

import numpy as np

from rule_cases.case import Case, Const, apart, normal, off_zero, positive


def floats(*values):
    return np.array(values, np.float32)


_LINE = floats(-4, -3.3, -2.7, -1.3, -0.8, -0.2, 0.3, 0.7, 1.4, 2.2, 2.8, 3.5)
_LOW, _HIGH = np.float32(-1), np.float32(2)
_THREE = apart(11)

CASES = [
    *(Case(name, [normal(2, 3)]) for name in ("Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")),
    *(Case(name, [off_zero(2, 3) / 4]) for name in ("Tan", "Asin", "Acos", "Atanh")),
    Case("Acosh", [1 + positive(2, 3)]),
    *(Case(name, [_LINE]) for name in ("HardSwish", "Mish", "Softplus", "Softsign")),
    *(
        Case(name, [_LINE], attributes, opset=24)
        for name, options in {
            "LeakyRelu": {"alpha": 0.3},
            "ThresholdedRelu": {"alpha": -0.5},
            "Shrink": {"lambd": 1.0, "bias": 0.5},
            "Elu": {"alpha": 2.0},
            "Selu": {"alpha": 2.0, "gamma": 3.0},
            "Celu": {"alpha": 2.0},
            "HardSigmoid": {"alpha": 0.5, "beta": 0.25},
            "Swish": {"alpha": 1.5},
        }.items()
        for attributes in ({}, options)
    ),
    Case("PRelu", [off_zero(2, 3, 4), normal(3, 1)]),
    Case("CastLike", [normal(2, 3), Const(np.zeros(1))]),
    Case("Mean", [normal(2, 3), normal(3), normal(2, 1)]),
    *(
        Case(name, inputs, note=note)
        for name in ("Min", "Max")
        for note, inputs in {
            "two": [floats([-1, 1, 2], [3, -2, 0]), floats(0.5, -0.5, 1)],
            "three": [_THREE[:6].reshape(2, 3), _THREE[6:9], _THREE[9:].reshape(2, 1)],
            "one": [normal(3)],
        }.items()
    ),
    Case("Clip", [_LINE, _LOW, _HIGH]),
    Case("Clip", [_LINE, _HIGH, _LOW], note="crossed bounds"),
    Case("Clip", [_LINE, _LOW], note="from below"),
    Case("Clip", [_LINE, None, _HIGH], note="from above"),
    Case("Clip", [_LINE], note="no bounds"),
    Case("Mod", [floats([5, -7], [-3, 1]), floats(2, -2.8)], {"fmod": 1}),
    Case("Range", [np.float32(1), Const(np.float32(8)), np.float32(2)]),
    Case("Range", [np.float32(9), np.float32(2), np.float32(-2)], note="downwards"),
]
