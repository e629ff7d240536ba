"""The `Linear` kernel computes what its expansion does, and in int8 what a NumPy model does."""

import itertools

import numpy as np
import pytest
from kernel_checks import model
from kernel_checks.calls import NOT_FINITE, Draws, dressed_linear, linear, spoilt
from kernel_checks.running import TOLERANCE, assert_close, by_expansion, on_each_set

ROUNDING = 0.08
"""Of one element in int8: six times the deviation that steps of 1/32 and 1/63 of the RMS give."""

STORAGE = {
    "floats": {},
    "stored codes": {"bits": 4, "transB": 1},
    "rounded codes": {"bits": 8, "zeros": "packed"},
}
each_storage = pytest.mark.parametrize("storage", STORAGE.values(), ids=STORAGE)


def check(call):
    (expanded,) = by_expansion(call)
    for int8 in (0, 1):
        expected, size = model.linear(call.having(int8=int8))
        for (y,) in on_each_set(call.having(int8=int8)):
            assert_close(y, expected, size)
            assert_close(y, expanded, size, ROUNDING if int8 else TOLERANCE)


@pytest.mark.parametrize("seed", range(32))
def test_floats(seed):
    draw = Draws(seed)
    check(dressed_linear(draw, draw.size(), draw.size(), draw.size(), transB=seed % 2))


@pytest.mark.parametrize("transB", [0, 1])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256, 512])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_codes(bits, block, zeros, transB):
    draw = Draws([bits, block, len(zeros or ""), transB])
    sides = [draw.pick(0, 1, 2) * block + draw.pick(block, draw.size()), draw.size()]
    form = {"bits": bits, "block": block, "zeros": zeros, "transB": transB}
    check(dressed_linear(draw, draw.pick(1, 5, 17, 26), *sides[:: 1 if transB else -1], **form))


@each_storage
@pytest.mark.parametrize(
    "sides", [(5, 513, 19), (3, 1537, 17), (2, 3100, 9), (3, 40, 1400), (200, 33, 7), (0, 40, 9)]
)
def test_several_depth_blocks_panels_or_strips_and_no_tokens(sides, storage):
    check(dressed_linear(Draws(sides), *sides, **storage))


def test_every_term_is_added_once_over_several_depth_blocks():
    draw = Draws(0)
    call = linear(draw, 101, 1600, 9)  # So many tokens that a transposed strip is copied.
    terms = {"bias": (9,), "addend": (101, 9), "low": (101, 40), "up": (40, 9)}
    terms = {name: draw.normal(*shape) for name, shape in terms.items()}
    check(call.having(x=call.inputs["x"].T, transA=1, alpha=0.1, **terms))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sides", [(5, 0, 19), (5, 19, 0), (0, 0, 0)])
def test_empty_matrices(sides, seed):
    check(dressed_linear(Draws(seed), *sides, transB=seed % 2))


@each_storage
def test_a_vector(storage):
    call = linear(Draws(0), 1, 40, 9, **storage)
    check(call.having(x=call.inputs["x"][0]))


@each_storage
def test_outliers_and_rows_of_very_different_sizes(storage):
    draw = Draws(0)
    call = linear(draw, 9, 100, 21, **storage)
    x = call.inputs["x"] * np.float32([0, *np.logspace(-20, 20, 8)])[:, None]
    x[:, 37] *= 1000
    name = "scales" if storage else "matrix"
    check(spoilt(call.having(x=x), name, (3, 0), 500))


def test_the_largest_sums_fit_in_16_bits():
    """Every count of equal elements, in both signs, packed into one half of a group or spread."""
    counts = np.tri(32, dtype=np.float32)
    by_half = np.argsort(np.argsort(np.arange(32) // 4 % 2, kind="stable"))
    x = np.concatenate([counts, -counts, counts[:, by_half], -counts[:, by_half]])
    check(linear(Draws(0), 128, 32, 128, transB=1).having(x=x, matrix=x))
    for bits, (codes, zeros) in itertools.product((2, 4, 8), [(0, 255), (255, 0)]):
        call = linear(Draws(0), 128, 32, 3, transB=1, bits=bits, zeros="packed")
        check(spoilt(spoilt(call.having(x=x), "matrix", ..., codes), "zeros", ..., zeros))


@each_storage
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("int8", [0, 1])
@pytest.mark.parametrize("value", NOT_FINITE)
def test_what_is_not_finite_reaches_its_row_or_columns_and_no_others(value, int8, storage):
    call = linear(Draws(0), 9, 70, 41, **storage).having(int8=int8)
    call = spoilt(
        spoilt(call, "x", (4, 69), value), "scales" if storage else "matrix", (3, 1), value
    )
    expected = np.isfinite(call.inputs["x"]).all(1)[:, None] & np.isfinite(
        model.matrix_of(call)
    ).all(0)
    for (y,) in on_each_set(call):
        np.testing.assert_array_equal(np.isfinite(y), expected)


@each_storage
@pytest.mark.parametrize("int8", [0, 1])
def test_an_error_of_a_thousandth_in_one_element_is_caught(int8, storage):
    call = linear(Draws(0), 9, 70, 41, **storage).having(int8=int8)
    expected, size = model.linear(call)
    for (y,) in on_each_set(call):
        y.flat[np.argsort(np.abs(y), axis=None)[y.size // 2]] *= 1.001
        with pytest.raises(AssertionError, match=r"^1 of 369 are off"):
            assert_close(y, expected, size)
