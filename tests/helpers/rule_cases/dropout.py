"""Cases for Dropout that differences can judge. test_modes.py has those with a random mask."""

import numpy as np

from rule_cases.case import Case, Const, normal

CASES = [
    Case("Dropout", [normal(3, 4)]),
    Case("Dropout", [normal(3, 4)], {"ratio": 0.3}, opset=10),
    Case("Dropout", [normal(3, 4), Const(np.float32(0.3)), np.array(False)], note="switched off"),
]
