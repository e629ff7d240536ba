"""Cases for the operators that scikit-learn's exporter writes."""

from rule_cases.case import Case, Const, apart, ints, normal, off_zero

ML = "ai.onnx.ml"
_LINEAR = {"coefficients": normal(6).tolist(), "intercepts": [0.5, -1.0]}

CASES = [
    Case(f"{ML}.Scaler", [normal(2, 3)], {"offset": [1.0, 2.0, 3.0], "scale": [2.0, -1.0, 0.5]}),
    Case(
        f"{ML}.Imputer",
        [off_zero(2, 3)],
        {"imputed_value_floats": [1.0], "replaced_value_float": float("nan")},
    ),
    Case(f"{ML}.ArrayFeatureExtractor", [normal(2, 4), Const(ints(3, 0, 3))]),
    *(Case(f"{ML}.Normalizer", [apart(2, 3) + 2], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    Case(f"{ML}.Normalizer", [off_zero(2, 3)], {"norm": "L1"}, note="signed"),
    Case(f"{ML}.LinearRegressor", [normal(4, 3)], {**_LINEAR, "targets": 2}, note="two targets"),
    *(
        Case(
            f"{ML}.LinearClassifier",
            [normal(4, 3)],
            {**_LINEAR, "classlabels_ints": [0, 1], "post_transform": transform},
            "label,y",
            note=transform,
        )
        for transform in ("NONE", "SOFTMAX", "LOGISTIC")
    ),
]
