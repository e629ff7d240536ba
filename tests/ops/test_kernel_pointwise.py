"""The kernels that pass once over their data compute what their expansions do."""

import numpy as np
import pytest
from kernel_checks.calls import NOT_FINITE, Draws, activation, dropout, narrow, norm, spoilt, widen
from kernel_checks.running import (
    LIBRARIES,
    assert_close,
    assert_like_expansion,
    by_expansion,
    on_each_set,
)

from onnxtrain.ops import adamw

CURVES = [{"curve": 0}, {"curve": 0, "alpha": 1.702}, {"curve": 1}, {"curve": 2}]
each_curve = pytest.mark.parametrize("curve", CURVES, ids=str)


def assert_finite_like_expansion(call):
    expected = [np.isfinite(x) for x in by_expansion(call)]
    assert not expected[0].all()
    for outputs in on_each_set(call):
        for actual, finite in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(np.isfinite(actual), finite)


@each_curve
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(0, 5), (7,), (2, 3, 17), (3, 11003)], ids=str)
def test_activation(shape, gated, gradient, curve):
    assert_like_expansion(activation(Draws(shape), shape, gated, gradient, **curve))


@each_curve
@pytest.mark.parametrize("gradient", [False, True])
def test_activation_far_from_zero(gradient, curve):
    x = np.float32([0, 1e-30, 20, 87, 89, 200, 1e4, 1e10, 1e20, 1e30]) * np.float32([[1], [-1]])
    call = activation(Draws(0), x.shape, False, gradient, **curve).having(x=x)
    expected = call.inputs["dy"] * np.heaviside(x.round(), 0.5) if gradient else np.maximum(x, 0)
    for (y,) in on_each_set(call):
        assert_close(y, expected, size=1 + np.abs(expected))


@each_curve
@pytest.mark.parametrize("gradient", [False, True])
def test_activation_keeps_what_is_not_finite(gradient, curve):
    call = spoilt(activation(Draws(0), (19,), True, gradient, **curve), "x", [0, 9, 18], NOT_FINITE)
    for outputs in on_each_set(call):
        assert all(list(np.flatnonzero(~np.isfinite(y))) == [0, 9, 18] for y in outputs)


@pytest.mark.parametrize(("seed", "ratio"), [(0, 0.1), (-(2**31), 0.9), (123456789, 0.0)])
@pytest.mark.parametrize("shape", [(0, 5), (7,), (2, 3, 17), (3, 11003)], ids=str)
def test_dropout(shape, seed, ratio):
    assert_like_expansion(dropout(Draws(shape), shape, seed, ratio))


@pytest.mark.parametrize("gradients", [0, 1, 3])
@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("shape", [(0, 5), (7,), (2, 3, 17), (33, 64), (70, 515)], ids=str)
def test_norm(shape, centred, gradients):
    assert_like_expansion(norm(Draws([*shape, centred]), shape, centred, gradients))


@pytest.mark.parametrize("gradients", [0, 3])
@pytest.mark.parametrize("centred", [0, 1])
def test_norm_of_zeros_and_outliers(centred, gradients):
    call = norm(Draws(0), (4, 33), centred, gradients)
    assert_like_expansion(spoilt(call, "x", 1, 0))
    assert_like_expansion(spoilt(call, "x", (2, 32), 1e4))


@pytest.mark.parametrize("gradients", [0, 3])
@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("value", NOT_FINITE)
def test_norm_keeps_what_is_not_finite(value, centred, gradients):
    call = norm(Draws(0), (4, 19), centred, gradients)
    assert_finite_like_expansion(spoilt(call, "x", (2, 18), value))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (32,), (2, 3, 96), (400, 96)], ids=str)
def test_narrowing_and_widening_are_exactly_their_expansions(shape, bits):
    draw = Draws(shape)
    x = draw.normal(*shape) * np.exp(3 * draw.normal(*shape))
    blocks = x.reshape(-1, 32)
    blocks[1:2], blocks[2:3], blocks[3:4] = 0, 1e-32, [*np.arange(31) - 15.5, 2 ** (bits - 1) - 1]
    assert_like_expansion(narrow(x, bits), size=0)
    codes, scales = by_expansion(narrow(x, bits))
    assert_like_expansion(widen(codes, scales), size=0)
    (wide,) = by_expansion(widen(codes, scales))
    assert_close(wide, x, scales.repeat(32, -1) + 1e-30, tolerance=0.51)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("value", NOT_FINITE)
def test_narrowing_keeps_what_is_not_finite(value, bits):
    call = spoilt(narrow(Draws(0).normal(3, 32), bits), "x", (1, 17), value)
    for narrowed in [by_expansion(call), *on_each_set(call)]:
        for (wide,) in on_each_set(widen(*narrowed)):
            assert list(np.isfinite(wide).sum(1)) == [32, 0, 32]


def updated(monkeypatch, native, arrays, kept=1.0):
    """The parameter and the two moments."""
    monkeypatch.setattr(adamw, "kernels", lambda: native)
    parameter, gradient, mean, square = (x.copy() for x in arrays)
    with np.errstate(invalid="ignore"):
        adamw.update(adamw.Factors(0.9, 0.99, 0.3, 0.01, kept), parameter, gradient, mean, square)
    return parameter, mean, square


@pytest.mark.parametrize("native", LIBRARIES, ids=lambda native: native.name)
class TestAdamW:
    @pytest.mark.parametrize("kept", [1.0, 0.98])
    @pytest.mark.parametrize("size", [0, 1, 15, 16, 1001])
    def test_is_exactly_the_update_in_numpy(self, monkeypatch, native, size, kept):
        arrays = Draws(size).normal(4, size)
        arrays[3] **= 2
        arrays[1:, 3:4], arrays[1, 5:8] = 0, NOT_FINITE[: max(size - 5, 0)]
        expected = updated(monkeypatch, None, arrays, kept)
        monkeypatch.delattr(adamw, "formula")  # So only the kernel can give an answer.
        np.testing.assert_array_equal(updated(monkeypatch, native, arrays, kept), expected)

    def test_gets_only_arrays_of_one_size_and_type(self, monkeypatch, native):
        parameter, gradient, mean, square = np.abs(Draws(0).normal(4, 40))
        doubles = [parameter, gradient.astype(np.float64), mean, square]
        expected = updated(monkeypatch, None, doubles)
        np.testing.assert_array_equal(updated(monkeypatch, native, doubles), expected)
        with pytest.raises(ValueError, match="broadcast"):
            updated(monkeypatch, native, [parameter, gradient[:9], mean, square])
