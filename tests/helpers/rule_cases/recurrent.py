"""Cases for the recurrent layers."""

import numpy as np

from rule_cases.case import Case, ints, normal

STEPS, BATCH, FEATURES, HIDDEN = 3, 3, 2, 2


def layer(operator, given="", outputs=None, **attributes):
    """`given` has a letter for each optional input: bias, lengths, h, c and peepholes."""
    ways = 2 if attributes.get("direction") == "bidirectional" else 1
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * HIDDEN
    optional = {
        "b": normal(ways, 2 * width) / 2,
        "l": ints(2, 3, 0, dtype=np.int32),
        "h": normal(ways, BATCH, HIDDEN) / 2,
        "c": normal(ways, BATCH, HIDDEN) / 2,
        "p": normal(ways, 3 * HIDDEN) / 2,
    }
    inputs = [
        normal(STEPS, BATCH, FEATURES),
        normal(ways, width, FEATURES) / 2,
        normal(ways, width, HIDDEN) / 2,
        *(array if letter in given else None for letter, array in optional.items()),
    ]
    while inputs[-1] is None:
        inputs.pop()
    outputs = outputs or ("y,h,c" if operator == "LSTM" else "y,h")
    note = " ".join([given, outputs, *map(str, attributes.values())])
    return Case(operator, inputs, {"hidden_size": HIDDEN, **attributes}, outputs, note)


CASES = [
    layer("RNN"),
    layer("RNN", "blh", direction="bidirectional"),
    layer("RNN", "h", ",h", direction="reverse"),
    layer("GRU"),
    layer("GRU", "bh", direction="reverse"),
    layer("GRU", "blh", direction="bidirectional", linear_before_reset=1),
    layer("GRU", "l", "y", linear_before_reset=1),
    layer("LSTM"),
    layer("LSTM", "blhcp", direction="bidirectional"),
    layer("LSTM", "bhcp", input_forget=1),
    layer("LSTM", "c", ",,c", direction="reverse"),
]
