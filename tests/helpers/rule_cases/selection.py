"""Cases for reductions, and for operators that pick, write or rearrange elements."""

import numpy as np

from rule_cases.case import Case, Const, apart, ints, normal, positive

_AXES = {"all": None, "two": Const(ints(0, -1)), "fed": ints(1)}
_WITH_ZEROS = np.array([[2, 0, 3, 1], [0, -1, 0, 2], [1, 2, -2, 1]], np.float32)

REDUCTIONS = [
    *(
        Case(name, [values(2, 3, 2), axes], {"keepdims": keep}, note=f"{which} {keep}")
        for name, values in {
            **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceL1"), apart),
            **dict.fromkeys(("ReduceProd", "ReduceL2", "ReduceLogSum"), positive),
            **dict.fromkeys(("ReduceSumSquare", "ReduceLogSumExp"), normal),
        }.items()
        for (which, axes), keep in zip(_AXES.items(), (0, 0, 1), strict=True)
    ),
    *(
        Case(name, [positive(2, 3)], {"noop_with_empty_axes": 1, "keepdims": 0})
        for name in ("ReduceSum", "ReduceMax", "ReduceProd", "ReduceSumSquare", "ReduceLogSum")
    ),
    Case("ReduceProd", [_WITH_ZEROS, Const(ints(1))], note="zeros"),
    *(
        Case(name, [_WITH_ZEROS, np.array(-1)], {"exclusive": skip, "reverse": back}, opset=26)
        for name in ("CumSum", "CumProd")
        for skip in (0, 1)
        for back in (0, 1)
    ),
]

_VALUES = apart(20)
_DATA, _UPDATES = _VALUES[:12].reshape(3, 4), _VALUES[12:].reshape(2, 4)
_ELEMENTS = ints([0, 2, -1, 1], [0, 1, 2, -2])

SCATTERS = [
    *(
        Case(name, [_DATA, indices, _UPDATES], {"reduction": reduction})
        for name, indices in (("ScatterElements", _ELEMENTS), ("ScatterND", ints([1], [-2])))
        for reduction in ("none", "add", "mul", "max", "min")
    ),
    Case("ScatterElements", [normal(2, 4), ints([3, 0]), normal(1, 2)], {"axis": -1}),
    Case(
        "ScatterElements",
        [_WITH_ZEROS, _ELEMENTS, _WITH_ZEROS[:2]],
        {"reduction": "mul"},
        note="zeros",
    ),
    Case("ScatterND", [normal(2, 3), ints([0, 2], [1, 0]), normal(2)], note="elements"),
    Case("TensorScatter", [normal(2, 4, 2), normal(2, 2, 2)], opset=24),
    Case(
        "TensorScatter",
        [normal(2, 4, 2), normal(2, 2, 2), ints(3, 1)],
        {"mode": "circular"},
        opset=24,
    ),
]

PICKS = [
    Case("GatherND", [normal(3, 2, 2), ints([0, 1], [-1, 0], [0, 1])]),
    Case("GatherND", [normal(2, 3, 2), ints([2], [0])], {"batch_dims": 1}),
    Case("Compress", [normal(3, 2), np.array([True, False, True])], {"axis": 0}),
    Case("Compress", [normal(3, 2), np.array([False, True, True, False])]),
    Case("TopK", [apart(3, 4), Const(ints(2))], outputs="y,where"),
    Case("TopK", [apart(3, 4), ints(2)], {"axis": 0, "largest": 0}, "y,where"),
    Case("Unique", [apart(2, 3)]),
    Case("Unique", [apart(2, 3)], {"axis": -1}, "y,first,inverse,counts"),
    Case("OneHot", [ints([0, 2], [-1, 1]), Const(np.array(3)), normal(2)], {"axis": 1}),
    Case("Tile", [normal(2, 3), Const(ints(3, 2))]),
    Case("Tile", [normal(2, 1, 2), ints(1, 3, 2)], note="fed repeats"),
    Case("Trilu", [normal(2, 3, 4)]),
    Case("Trilu", [normal(3, 4), np.array(-1)], {"upper": 0}),
    Case("ReverseSequence", [normal(4, 2), ints(3, 2)]),
    Case("ReverseSequence", [normal(2, 4), ints(3, 4)], {"batch_axis": 0, "time_axis": 1}),
    Case("SpaceToDepth", [normal(1, 2, 4, 6)], {"blocksize": 2}),
    *(
        Case("DepthToSpace", [normal(1, 8, 2, 3)], {"blocksize": 2, "mode": mode})
        for mode in ("DCR", "CRD")
    ),
]

CASES = [*REDUCTIONS, *SCATTERS, *PICKS]
