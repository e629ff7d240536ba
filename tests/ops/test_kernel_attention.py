"""The attention kernels compute what their expansions do."""

import numpy as np
import pytest
from kernel_checks.calls import (
    NOT_FINITE,
    Draws,
    attention,
    attention_gradient,
    dense_attention,
    spoilt,
)
from kernel_checks.running import assert_like_expansion, on_each_set

ROWS = {
    "one token": ([1], [0]),
    "uneven": ([7, 1, 25], [0, 0, 0]),
    "whole blocks": ([48, 32, 24], [0, 0, 0]),
    "long": ([101], [0]),
    "shared prefixes": ([40, 53, 9, 12], [0, 27, 8, 0]),
    "rows that own nothing": ([17, 0, 9, 9, 11], [0, 0, 0, 9, 9]),
}


def check(draw, call):
    assert_like_expansion(call)
    # One key alone gives q and k a gradient of zero, but only as terms of this size cancel.
    gradient = attention_gradient(draw, call)
    assert_like_expansion(gradient, size=np.abs(gradient.inputs["dy"]).max())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rows", ROWS)
def test_forms(rows, seed):
    draw = Draws([seed, *ROWS[rows][0]])
    width, heads = draw.pick(5, 8, 17, 34, 64), draw.pick((1, 1), (3, 3), (3, 1), (4, 2))
    rotary = {"pairs": [0, width // 2, width // 4][seed % 3], "interleaved": seed // 3}
    window = draw.pick(0, 0, 1, 3, 16, 30, 1000)
    check(draw, attention(draw, *ROWS[rows], width, heads, fused=seed % 2, window=window, **rotary))


@pytest.mark.parametrize("seed", range(12))
def test_dense_forms(seed):
    draw = Draws(seed)
    rows, length, heads = draw.pick(1, 3), draw.pick(2, 7, 24, 53), draw.pick(1, 4)
    bias = (
        [draw.pick(1, size, size) for size in (rows, heads, length, length)] if seed % 4 else None
    )
    shape = rows, length, heads, draw.pick(5, 8, 34)
    for gradient in (False, True):
        assert_like_expansion(dense_attention(draw, shape, bias, gradient))


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4)])
def test_no_dense_tokens(shape):
    for gradient in (False, True):
        for outputs in on_each_set(dense_attention(Draws(0), shape, None, gradient)):
            assert {y.shape for y in outputs} == {shape}


@pytest.mark.parametrize("fused", [False, True])
def test_no_tokens(fused):
    draw = Draws(0)
    call = attention(draw, [0, 0], [0, 0], fused=fused)
    gradient = attention_gradient(draw, call)
    shapes = [x.shape for name, x in call.feeds.items() if name in "qkv"]
    for (y,), gradients in zip(on_each_set(call), on_each_set(gradient), strict=True):
        assert y.shape == (1, 0, 32)
        assert [x.shape for x in gradients] == shapes


def test_scores_too_large_for_a_plain_exponential():
    draw = Draws(0)
    call = attention(draw, [30], [0], width=4)
    whole = {name: np.rint(6 * call.inputs[name]) for name in "qk"}  # So the scores are exact.
    assert_like_expansion(call.having(**whole))


@pytest.mark.parametrize("value", NOT_FINITE)
@pytest.mark.parametrize("name", ["q", "k", "v", "dy"])
def test_what_is_not_finite_reaches_its_own_row_and_no_other(name, value):
    draw = Draws(0)
    call = attention(draw, [9, 30, 5], [0, 0, 0], pairs=2)
    for each in (call, attention_gradient(draw, call))[name == "dy" :]:
        for first, *_ in on_each_set(spoilt(each, name, (0, 20), value)):
            finite = np.isfinite(first[0]).all(1)
            assert not finite[20]
            assert finite[:9].all() and finite[39:].all()
