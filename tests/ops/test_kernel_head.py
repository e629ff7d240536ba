"""The `LinearCrossEntropy` kernel computes what its expansion and a NumPy model do."""

import numpy as np
import pytest
from kernel_checks import model
from kernel_checks.calls import NOT_FINITE, Draws, head, spoilt
from kernel_checks.running import TOLERANCE, assert_close, by_expansion, on_each_set

ROUNDING = 0.08
"""As for `Linear`, since these logits are of about unit size."""

STORAGE = {"rows": {}, "columns": {"transB": 0}, "codes": {"bits": 4}}
each_storage = pytest.mark.parametrize("storage", STORAGE.values(), ids=STORAGE)


def check(call):
    expanded = by_expansion(call)
    # The expansion subtracts the label's terms, so its error does not shrink with the result.
    sizes = 1 + expanded[0], np.abs(model.matrix_of(call)).max()
    for int8 in (0, 1):
        losses, gradient, allowed = model.head(call.having(int8=int8), TOLERANCE)
        for outputs in on_each_set(call.having(int8=int8)):
            assert_close(outputs[0], losses, losses)
            assert_close(outputs[1], gradient, allowed, 1)
            for actual, expected, size in zip(outputs, expanded, sizes, strict=True):
                assert_close(actual, expected, size, ROUNDING if int8 else TOLERANCE)


@each_storage
@pytest.mark.parametrize(
    "sides",
    [(1, 1, 2), (3, 17, 1), (0, 33, 50), (26, 47, 97), (13, 9, 1537), (3, 33, 3100), (2, 1540, 19)],
)
def test_sizes(sides, storage):
    check(head(Draws(sides), *sides, **storage))


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(
    ("bits", "block"), [(2, 16), (4, 16), (4, 32), (4, 128), (8, 64), (8, 256)]
)
def test_codes_over_two_bands(bits, block, zeros):
    draw = Draws([bits, block, len(zeros or "")])
    check(head(draw, 3, draw.pick(33, 49, 70), 1555, bits=bits, block=block, zeros=zeros))


@each_storage
def test_a_sure_answer_keeps_its_small_loss_and_gradient(storage):
    call = head(Draws(0), 5, 40, 1600, **storage).having(labels=np.full(5, 1536))
    check(call.having(bias=np.float32(np.arange(1600) == 1536) * 22))


@pytest.mark.parametrize("slope", [-8, 8])
def test_later_bands_may_be_much_larger_or_smaller(slope):
    check(head(Draws(0), 5, 16, 3100).having(bias=np.linspace(-slope, slope, 3100, dtype="f")))


def test_a_bias_may_rule_out_a_whole_band():
    call = head(Draws(0), 3, 16, 1600).having(labels=np.array([1536, 1550, 1599]))
    check(call.having(bias=np.float32(np.where(np.arange(1600) < 1536, -np.inf, 0))))


@pytest.mark.parametrize("int8", [0, 1])
def test_the_losses_are_the_same_without_the_gradient(int8):
    call = head(Draws(0), 5, 40, 1600, bits=4).having(int8=int8)
    alone = on_each_set(call.having(outputs=("losses",)))
    for (losses, _), (only,) in zip(on_each_set(call), alone, strict=True):
        np.testing.assert_array_equal(only, losses)


@each_storage
@pytest.mark.parametrize("int8", [0, 1])
@pytest.mark.parametrize("value", NOT_FINITE)
def test_a_hidden_state_that_is_not_finite_spoils_its_own_token(value, int8, storage):
    call = spoilt(head(Draws(0), 5, 40, 70, **storage), "hidden", (3, 39), value)
    for losses, gradient in on_each_set(call.having(int8=int8)):
        assert list(np.isfinite(losses)) == list(np.isfinite(gradient).all(1)) == [1, 1, 1, 0, 1]


@pytest.mark.parametrize("int8", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "bits"), [("matrix", 32), ("scales", 4), ("bias", 32)])
def test_a_weight_that_is_not_finite_spoils_every_loss(name, bits, value, int8):
    call = head(Draws(0), 3, 8, 1600, bits=bits).having(bias=np.zeros(1600, "f"), int8=int8)
    call = call.having(hidden=np.abs(call.inputs["hidden"]))
    for losses, _ in on_each_set(spoilt(call, name, 7, value)):
        assert not np.isfinite(losses).any()


def test_an_error_of_a_thousandth_in_the_int8_gradient_is_caught_for_every_token():
    call = head(Draws(0), 9, 40, 1600, bits=4).having(int8=1)
    _, expected, allowed = model.head(call, TOLERANCE)
    for _, gradient in on_each_set(call):
        assert (np.abs(1.001 * gradient - expected) > allowed).any(1).all()
