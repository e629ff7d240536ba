"""The kernels of experts and of hybrids compute what their expansions do."""

import numpy as np
import pytest
from kernel_checks import calls
from kernel_checks.calls import NOT_FINITE, Draws, spoilt
from kernel_checks.running import assert_close, assert_like_expansion, by_expansion, on_each_set

ROWS = {
    "one token": ([1], [0]),
    "whole chunks": ([64, 32], [0, 0]),
    "shared prefixes": ([40, 71, 9, 12], [0, 35, 8, 0]),
    "rows that own nothing": ([17, 0, 9, 9, 11], [0, 0, 0, 9, 9]),
    "padded": ([33, 33], None),
}
STORAGE = [{}, {"bits": 4}, {"bits": 4, "block": 16, "zeros": "packed"}, {"bits": 8, "block": 64}]


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("rows", ROWS)
def test_convolutions(rows, transposed):
    draw = Draws([transposed, *ROWS[rows][0]])
    channels, count = draw.pick(1, 17, 530), draw.pick(1, 3, 4, 40)
    assert_like_expansion(calls.causal_conv(draw, *ROWS[rows], channels, count, transposed))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("rows", ROWS)
def test_the_delta_rule(rows, seed):
    draw = Draws([seed, *ROWS[rows][0]])
    heads, widths = draw.pick((1, 1), (2, 4), (3, 3)), draw.pick((5, 3), (16, 33), (24, 130))
    call = calls.delta_rule(draw, *ROWS[rows], heads, widths)
    assert_like_expansion(call)
    assert_like_expansion(calls.delta_rule_gradient(draw, call))


@pytest.mark.parametrize("decay", [0, -30, -1000])
def test_equal_keys_and_any_decay(decay):
    """Powers of such a chunk's triangle are huge, and so are differences of summed decays."""
    draw = Draws(0)
    call = calls.delta_rule(draw, [70], [0], (1, 2), (8, 8))
    given = call.inputs
    decays = np.where(draw.normal(*given["decay"].shape) > 1, decay, -0.01).astype(np.float32)
    call = call.having(k=given["k"][:, [0] * 70], beta=np.ones_like(given["beta"]), decay=decays)
    assert_like_expansion(call)
    gradient = calls.delta_rule_gradient(draw, call)
    assert_like_expansion(gradient, size=10 * np.abs(gradient.inputs["dy"]).max())


@pytest.mark.parametrize("seed", range(16))
def test_experts(seed):
    draw = Draws(seed)
    form = {"sums": seed % 2, "transB": seed // 2 % 2, **STORAGE[seed // 4]}
    sizes = draw.pick(0, 1, 9, 50), draw.pick(1, 3, 7), draw.size(), draw.size()
    call = calls.expert_linear(draw, *sizes, **form)
    assert_like_expansion(call)
    (exact,) = by_expansion(call)
    for (rounded,) in on_each_set(call.having(int8=1)):
        assert_close(rounded, exact, tolerance=0.03)
        assert not exact.size or not np.array_equal(rounded, exact)


def test_an_expert_that_is_not_chosen_is_not_read():
    call = calls.expert_linear(Draws(0), 5, 3, 8, 8)
    call = call.having(chosen=np.tile([2, 0], (5, 1)))
    for (y,) in on_each_set(spoilt(call, "matrix", 1, np.nan)):
        assert np.isfinite(y).all()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_swiglu(seed, gradient):
    draw = Draws(seed)
    settings = {"alpha": 1.702, "beta": 1.0, "limit": 2.0} if seed % 2 else {}
    assert_like_expansion(calls.swiglu(draw, (2, draw.size()), draw.size(), gradient, **settings))


@pytest.mark.parametrize("value", NOT_FINITE)
def test_what_is_not_finite_shows(value):
    draw = Draws(0)
    for call, name in [
        (calls.expert_linear(draw, 3, 2, 40, 5).having(int8=1), "x"),
        (calls.swiglu(draw, (3,), 5, False), "x"),
        (calls.causal_conv(draw, [4], [0], 3, 2), "x"),
        (calls.delta_rule(draw, [4], [0]), "v"),
    ]:
        for y, *_ in on_each_set(spoilt(call, name, (0,) * call.inputs[name].ndim, value)):
            assert not np.isfinite(y).all(), call
