"""Cases for arithmetic, activations, products, shapes and norms."""

import numpy as np
from graphs import MICROSOFT

from rule_cases.case import Case, Const, ints, normal, off_zero, positive

_BROADCASTS = [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (2, 3)), ((3, 2), (1,))]
_PRODUCTS = [
    ((3, 4), (4, 2)),
    ((2, 3, 4), (4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((3, 4), (2, 4, 2)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((4,), (4,)),
]
_FLIPS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def _flipped(shape, flip):
    return (*shape[:-2], shape[-1], shape[-2]) if flip else shape


ARITHMETIC = [
    *(
        Case(operator, [normal(*a), off_zero(*b)], note=f"{a} {b}")
        for operator in ("Add", "Sub", "Mul", "Div")
        for a, b in _BROADCASTS
    ),
    Case("Sum", [normal(2, 3), normal(3), normal(2, 1)]),
    Case("Pow", [positive(2, 3), normal(3)]),
    Case("Pow", [normal(2, 3), Const(ints(3))], note="integer exponent"),
    *(Case(operator, [normal(2, 3)]) for operator in ("Neg", "Exp", "Identity")),
    *(Case(operator, [positive(2, 3)]) for operator in ("Sqrt", "Log", "Reciprocal")),
    Case("Abs", [off_zero(2, 3)]),
    Case("Where", [normal(2, 3) > 0, normal(3), normal(4, 2, 1)]),
    Case("Cast", [normal(2, 3)], {"to": 11}),
]

ACTIVATIONS = [
    Case("Relu", [off_zero(3, 4)]),
    *(Case(operator, [normal(3, 4)]) for operator in ("Sigmoid", "Tanh", "Erf", "Gelu")),
    Case("Gelu", [normal(3, 4)], {"approximate": "tanh"}),
    Case(f"{MICROSOFT}.Gelu", [normal(3, 4)], note="fused"),
    Case(f"{MICROSOFT}.FastGelu", [normal(3, 4)]),
    Case(f"{MICROSOFT}.FastGelu", [normal(3, 4), normal(4)], note="bias"),
    Case(f"{MICROSOFT}.BiasGelu", [normal(3, 4), normal(4)]),
    Case(f"{MICROSOFT}.QuickGelu", [normal(3, 4)]),
    Case(f"{MICROSOFT}.QuickGelu", [normal(3, 4)], {"alpha": 1.0}),
    *(
        Case(operator, [normal(2, 3, 4)], attributes)
        for operator in ("Softmax", "LogSoftmax")
        for attributes in ({}, {"axis": 1})
    ),
    Case("Softmax", [normal(2, 3, 4)], {"axis": 1}, opset=11, note="over all later axes"),
]

PRODUCTS = [
    *(Case("MatMul", [normal(*a), normal(*b)], note=f"{a} {b}") for a, b in _PRODUCTS),
    Case("MatMul", [normal(2, 3, 4).astype(float), normal(2, 4, 2).astype(float)], note="double"),
    *(
        Case(
            "Gemm",
            [normal(*_flipped((3, 4), a)), normal(*_flipped((4, 2), b)), normal(2)],
            {"transA": a, "transB": b, "alpha": 0.5, "beta": 2.0},
        )
        for a, b in _FLIPS
    ),
    Case("Gemm", [normal(3, 4), normal(4, 2)]),
    *(
        Case(
            f"{MICROSOFT}.FusedMatMul",
            [normal(*_flipped((2, 3, 4), a)), normal(*_flipped(right, b))],
            {"transA": a, "transB": b, "alpha": 0.5},
            note=f"{a} {b} {right}",
        )
        for a, b in _FLIPS
        for right in ((4, 2), (2, 4, 2))
    ),
]

SHAPES = [
    Case("Reshape", [normal(2, 3, 4), Const(ints(0, -1, 2))]),
    Case("Reshape", [normal(2, 3, 4), ints(6, 4)], note="fed shape"),
    Case("Flatten", [normal(2, 3, 4)], {"axis": 2}),
    Case("Squeeze", [normal(2, 1, 4), Const(ints(1))]),
    Case("Unsqueeze", [normal(2, 4), Const(ints(0, -1))]),
    Case("Unsqueeze", [normal(2, 4)], {"axes": [1]}, opset=11),
    Case("Expand", [normal(3, 1), Const(ints(2, 1, 4))]),
    Case("Transpose", [normal(2, 3, 4)]),
    Case("Transpose", [normal(2, 3, 4)], {"perm": [1, 2, 0]}),
    Case("Concat", [normal(2, 3), normal(2, 1), normal(2, 2)], {"axis": -1}),
    Case("Split", [normal(2, 6), Const(ints(1, 2, 3))], {"axis": 1}, "a,b,c"),
    Case("Split", [normal(5, 2)], {"num_outputs": 2}, "a,b"),
    *(
        Case("Gather", [normal(3, 4, 3), ints([0, -1], [0, 2])], {"axis": axis})
        for axis in (0, 1, -1, -2)
    ),
    Case("Gather", [normal(3, 4), np.array(1, np.int32)], note="one index"),
    Case("GatherElements", [normal(3, 4), ints([0, 0, -1], [2, 1, 2])], {"axis": 1}),
    Case("Slice", [normal(4, 5), Const(ints(1, -3)), Const(ints(3, 99))]),
    Case("Slice", [normal(4, 5), ints(1), ints(-1), Const(ints(-1))], note="fed bounds"),
    Case("Slice", [normal(4, 5), *map(Const, map(ints, (-1, -99, 1, -2)))], note="backwards"),
    Case("Pad", [normal(3, 4), Const(ints(1, -1, 0, 2)), normal()]),
    *(
        Case("Pad", [normal(3, 4), ints(2, 1), None, Const(ints(-1))], {"mode": mode})
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    *(
        Case(operator, [normal(2, 3, 4), axes], {"keepdims": keep}, note=f"{name} {keep}")
        for operator in ("ReduceSum", "ReduceMean")
        for name, axes in (("all", None), ("two", Const(ints(0, -1))), ("fed", ints(1)))
        for keep in (0, 1)
    ),
    Case("ReduceMean", [normal(2, 3, 4)], {"axes": [1], "keepdims": 0}, opset=13),
]

_SKIP = [normal(2, 3, 8), normal(2, 3, 8), normal(8)]
NORMS = [
    Case("LayerNormalization", [normal(2, 3, 8), normal(8), normal(8)]),
    Case("LayerNormalization", [normal(2, 3, 4), normal(3, 4)], {"axis": 1, "epsilon": 0.1}),
    Case("LayerNormalization", [normal(2, 8), normal(8)], outputs="y,mean,inverse", note="all"),
    Case("SimplifiedLayerNormalization", [normal(2, 3, 8), normal(8)]),
    Case("SimplifiedLayerNormalization", [normal(2, 8), normal(8)], {"epsilon": 0.1}, opset=14),
    Case("RMSNormalization", [normal(2, 3, 4), normal(3, 4)], {"axis": -2}, opset=23),
    Case(f"{MICROSOFT}.SkipLayerNormalization", _SKIP),
    Case(
        f"{MICROSOFT}.SkipLayerNormalization",
        [*_SKIP, normal(8), normal(8)],
        {"epsilon": 0.1},
        "y,,,sum",
    ),
    Case(f"{MICROSOFT}.SkipSimplifiedLayerNormalization", _SKIP, outputs="y,,,sum"),
    Case(
        f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
        [normal(2, 3, 8), normal(1, 3, 8), normal(8), normal(8)],
        {"epsilon": 0.1},
        "y,,,sum",
    ),
]

CASES = [*ARITHMETIC, *ACTIVATIONS, *PRODUCTS, *SHAPES, *NORMS]
