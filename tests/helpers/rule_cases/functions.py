"""Cases for operators that are differentiated through the standard's function bodies."""

import numpy as np

from rule_cases.case import Case, Const, ints, normal, positive

_RANKED = {"declarations": ("static", "dynamic")}
_QKV = [normal(2, 4, 3, 2), normal(2, 2, 3, 2), normal(2, 2, 3, 2)]
_LABELS = ints([0, 2], [-1, 1])
_ONE_ROW_HIDDEN = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)

CASES = [
    Case("Attention", _QKV, {"is_causal": 1, "softcap": 2.0}, opset=23, **_RANKED),
    Case("Attention", [*_QKV, _ONE_ROW_HIDDEN], note="a row wholly masked", opset=24, **_RANKED),
    Case(
        "Attention",
        [*(normal(1, 2, 4) for _ in "qkv"), normal(2, 3), normal(1, 2, 1, 2), normal(1, 2, 1, 2)],
        {"q_num_heads": 2, "kv_num_heads": 2},
        "y,key,value",
        opset=23,
        **_RANKED,
    ),
    Case(
        "Attention",
        _QKV,
        {"is_causal": 1, "qk_matmul_output_mode": 3},
        "y,,,scores",
        opset=23,
        **_RANKED,
    ),
    Case(
        "Attention",
        [*_QKV, ~_ONE_ROW_HIDDEN],
        {"is_causal": 1},
        note="a row masked up to its own place",
        opset=24,
        **_RANKED,
    ),
    Case("AffineGrid", [normal(2, 2, 3), Const(ints(2, 1, 3, 2))]),
    Case("AffineGrid", [normal(1, 3, 4), ints(1, 1, 2, 3, 2)], {"align_corners": 1}),
    *(
        Case(name, [normal(2, 3, 2), _LABELS, positive(3)], {"ignore_index": -1, "reduction": how})
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for how in ("none", "mean")
    ),
    Case("SoftmaxCrossEntropyLoss", [normal(2, 3), ints(2, 0)], outputs="y,log", opset=13),
    Case("MeanVarianceNormalization", [normal(3, 2, 2, 2)], **_RANKED),
    Case("CenterCropPad", [normal(5, 2, 3), Const(ints(2, 5))], {"axes": [0, -2]}),
    *(
        Case("RotaryEmbedding", inputs, attributes, opset=23, **_RANKED)
        for inputs, attributes in [
            ([normal(2, 2, 2, 4), normal(3, 2), normal(3, 2), ints([0, 2], [2, 1])], {}),
            (
                [normal(1, 2, 12), normal(1, 2, 2), normal(1, 2, 2)],
                {"num_heads": 2, "interleaved": 1, "rotary_embedding_dim": 4},
            ),
        ]
    ),
]
