"""The operator cases that ship with ONNX."""

import onnx_node_cases
import pytest


@pytest.mark.slow
def test_nearly_every_case_is_right_and_the_rest_are_refused():
    verdicts = onnx_node_cases.tally()
    assert not verdicts["wrong"]
    assert not verdicts["crashed"]
    right, refused = len(verdicts["right"]), len(verdicts["refused"])
    assert right > 1000
    assert right / (right + refused) >= 0.97, verdicts["refused"]
