"""Cases for Einstein sums, determinants and Fourier transforms."""

import numpy as np

from rule_cases.case import Case, Const, normal

_SUMS = [
    ("bij,bjk->bik", (2, 3, 4), (2, 4, 2)),
    ("kj, ji", (3, 4), (4, 2)),
    ("ij->i", (3, 4)),
    ("ij,k->j", (3, 4), (2,)),
    ("i,i", (3,), (3,)),
    ("ii", (3, 3)),
    ("...ii->...i", (2, 3, 3)),
    ("iji,j->ij", (3, 2, 3), (2,)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (1, 3, 4, 2)),
    ("...j,jk->...k", (2, 3, 4), (4, 2)),
    ("i...j,j...->...i", (3, 2, 4), (4, 2)),
    ("bi,bi->bi", (1, 3), (2, 3)),
    ("ab,bc,cA->Aa", (2, 3), (3, 4), (4, 2)),
    (",i->i", (), (3,)),
]


def scalar(value):
    return Const(np.array(value))


CASES = [
    *(
        Case("Einsum", [normal(*shape) for shape in shapes], {"equation": equation})
        for equation, *shapes in _SUMS
    ),
    Case("Det", [normal(2, 3, 3)]),
    Case("Det", [normal(9, 9)], note="large"),
    Case("Det", [np.array([[1, 2], [2, 4]], "f")], note="singular", declarations=("static",)),
    *(
        Case("DFT", [normal(2, 5, parts), length], attributes, note=f"{parts} {size} {attributes}")
        for parts, attributes in [
            (1, {}),
            (2, {}),
            (1, {"onesided": 1}),
            (2, {"inverse": 1}),
        ]
        for size, length in ((None, None), (4, scalar(4)), (7, scalar(7)))
    ),
    *(
        Case("DFT", [normal(2, 4, 2), length], {"inverse": 1, "onesided": 1}, note=f"real {size}")
        for size, length in ((6, None), (7, scalar(7)))
    ),
    Case("DFT", [normal(2, 4, 3, 2), None, np.array(1)], note="fed axis"),
    Case("DFT", [normal(2, 4, 3, 1)], opset=17, note="the axis as an attribute"),
    Case("STFT", [normal(2, 11, 1), scalar(2), normal(4)]),
    Case("STFT", [normal(1, 9, 2), scalar(3), None, scalar(4)], {"onesided": 0}),
]
