"""A call that a kernel cannot take is an error that names the cause, and never a crash."""

import re

import numpy as np
import pytest
from kernel_checks import calls
from kernel_checks.calls import Draws, spoilt
from kernel_checks.running import LIBRARIES, by_kernel
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from onnxtrain.ops.registry import OPERATORS


def floats(*shape):
    return np.ones(shape, np.float32)


_DRAW = Draws(0)
LINEAR = calls.linear(_DRAW, 3, 40, 5).having(
    bias=floats(5), addend=floats(3, 5), low=floats(3, 2), up=floats(2, 5), transA=0, transUp=0
)
CODES = calls.linear(_DRAW, 3, 40, 5, transB=1, bits=4, zeros="packed").having(int8=1)
HEAD = calls.head(_DRAW, 3, 40, 5, bits=8, zeros="float").having(bias=floats(5), int8=1)
FLOAT_HEAD = calls.head(_DRAW, 3, 40, 5, transB=0)
ATTENTION = calls.attention(_DRAW, [3, 4], [0, 2], pairs=2, window=2, interleaved=0)
FUSED = calls.attention(_DRAW, [3, 4], [0, 2], fused=True)
D_ATTENTION, D_FUSED = (calls.attention_gradient(_DRAW, call) for call in (ATTENTION, FUSED))
ACTIVATION, D_ACTIVATION = (calls.activation(_DRAW, (3, 5), True, d, curve=0) for d in (0, 1))
NORM, D_NORM = (calls.norm(_DRAW, (3, 5), 1, gradients) for gradients in (0, 3))
NARROW, NARROW_16 = (calls.narrow(floats(3, 32), bits) for bits in (8, 16))
WIDEN = calls.widen(np.ones((3, 32), np.int8), floats(3, 1))
DENSE, D_DENSE = (calls.dense_attention(_DRAW, (2, 3, 2, 4), (2, 1, 1, 3), d) for d in (0, 1))
VALID = [LINEAR, CODES, HEAD, FLOAT_HEAD, ATTENTION, FUSED, D_ATTENTION, D_FUSED]
VALID += [ACTIVATION, D_ACTIVATION, NORM, D_NORM, NARROW, NARROW_16, WIDEN, DENSE, D_DENSE]
CONV = calls.causal_conv(_DRAW, [3, 4], [0, 2], 5, 2).having(bias=floats(5))
DELTA, WITH_STATE = (calls.delta_rule(_DRAW, [4, 4], shared) for shared in ([0, 2], None))
D_DELTA, D_WITH_STATE = (calls.delta_rule_gradient(_DRAW, call) for call in (DELTA, WITH_STATE))
EXPERTS = calls.expert_linear(_DRAW, 3, 4, 40, 5, bits=4, zeros="packed").having(int8=1)
FLOAT_EXPERTS = calls.expert_linear(_DRAW, 3, 4, 6, 5, sums=1, transB=0).having(bias=floats(4, 5))
SWIGLU, D_SWIGLU = (calls.swiglu(_DRAW, (3,), 5, d, limit=2.0) for d in (0, 1))
VALID += [CONV, DELTA, WITH_STATE, D_DELTA, D_WITH_STATE, EXPERTS, FLOAT_EXPERTS, SWIGLU, D_SWIGLU]
VALID += [DROPOUT := calls.dropout(_DRAW, (3, 5), 7, 0.5)]

# What an error calls an input, where that is not its name.
WORDS = {
    "matrix": "matrix|codes",
    "scales": "scales|matrix",
    "zeros": "zero points",
    "low": "low-rank",
    "up": "low-rank",
    "cosines": "rotary",
    "sines": "rotary",
    "k": "k and v|k must",
    "v": "k and v|v must",
}
MAY_BE_LEFT_OUT = {"zeros", "bias", "addend", "factor", "shift", "sinks", "state", "dstate"}

WRONG = {
    "x must be float32, and have two axes": [
        LINEAR.having(x=floats()),
        LINEAR.having(x=floats(1, 40, 3), transA=1),
        LINEAR.having(x=floats(2**20, 2**20, 0)),
    ],
    "x and the matrix do not match": [
        LINEAR.having(x=floats(3, 41)),
        LINEAR.having(transA=1),
        CODES.having(transB=0),
        CODES.having(K=41),
    ],
    "matrix must be float32, with two axes": [LINEAR.having(matrix=floats(1, 40, 5))],
    "zero points need scales": [LINEAR.having(zeros=floats(40, 1))],
    "bits must be": [CODES.having(bits=bits) for bits in (None, -4, 3, 32, 2**32 + 4, 4.0)],
    "block_size must be": [CODES.having(block_size=size) for size in (None, 8, 48, -32, 2**62)],
    "N and K must be": [CODES.having(**{n: size}) for n in "NK" for size in (None, -1, 2**62)],
    "the codes must be": [
        CODES.having(N=6),
        CODES.having(K=65),
        CODES.having(bits=8),
        WIDEN.having(codes=np.ones((2, 48), np.int8)),
    ],
    "the scales must be": [CODES.having(scales=floats(5, 1)), WIDEN.having(scales=floats(2))],
    "the zero points must be": [
        CODES.having(zeros=floats(5, 1)),
        CODES.having(zeros=np.ones((5, 2), np.uint8)),
    ],
    "the bias must be": [call.having(bias=floats(4)) for call in (LINEAR, HEAD, CONV, EXPERTS)],
    "the addend must be": [LINEAR.having(addend=floats(*shape)) for shape in [(5, 3), (1, 5)]],
    "low-rank branch do not match": [
        LINEAR.having(low=floats(2, 2)),
        LINEAR.having(low=floats(3, 3)),
        LINEAR.having(up=floats(2, 4)),
        LINEAR.having(transUp=1),
    ],
    "needs transB": [HEAD.having(transB=0)],
    "the hidden states must be": [
        HEAD.having(hidden=floats(3, 39)),
        HEAD.having(hidden=floats(1, 3, 40)),
        FLOAT_HEAD.having(hidden=floats(3, 0), matrix=floats(0, 5)),
    ],
    "the labels must be": [HEAD.having(labels=np.zeros(shape, int)) for shape in (2, (3, 1))],
    "outside the vocabulary": [spoilt(HEAD, "labels", 2, label) for label in (-1, -100, 5, 2**32)],
    "multiple of kv_num_heads": [
        *(ATTENTION.having(num_heads=count) for count in (None, -4, 3, 2**62)),
        *(ATTENTION.having(kv_num_heads=count) for count in (None, -2, 8)),
    ],
    "q must be": [
        *(ATTENTION.having(q=floats(*shape)) for shape in [(5, 32), (5, 1, 32), (1, 5, 33)]),
        FUSED.having(kv_num_heads=1),
    ],
    "k and v must be": [
        ATTENTION.having(k=floats(1, 4, 16), v=floats(1, 4, 16)),
        ATTENTION.having(v=floats(1, 5, 8)),
        FUSED.having(v=floats(1, 5, 16)),
    ],
    "the slots must be": [
        FUSED.having(slots=np.zeros(shape, int)) for shape in [(8, 2), (2, 4, 1)]
    ],
    "a pair for each token": [FUSED.having(owners=FUSED.inputs["owners"][:, :4])],
    "places in the rows, in order": [
        *(spoilt(FUSED, "owners", (0, 3, 0), row) for row in (-1, 2, 2**62)),
        *(spoilt(FUSED, "owners", (0, 3, 1), place) for place in (-1, 4)),
        spoilt(FUSED, "owners", (0, 4), (0, 0)),
    ],
    "must follow each other": [
        spoilt(FUSED, "owners", (0, 1, 1), 2),
        spoilt(FUSED, "slots", (1, 3, 1), 3),
        FUSED.having(slots=FUSED.inputs["slots"][:, :3]),
    ],
    "names no token": [spoilt(D_FUSED, "slots", (1, 0, 1), token) for token in (-1, 5, 2**62)],
    "the rotary tables must be": [
        ATTENTION.having(cosines=floats(4, 5), sines=floats(4, 5)),
        ATTENTION.having(sines=floats(3, 2)),
    ],
    "longer than the rotary tables": [ATTENTION.having(cosines=floats(3, 2), sines=floats(3, 2))],
    "the sinks must be": [ATTENTION.having(sinks=floats(2))],
    "the taps must be": [CONV.having(taps=floats(2, 4)), CONV.having(taps=floats(5))],
    "multiple of key_heads": [DELTA.having(key_heads=count) for count in (None, -2, 3)],
    "decay and beta must be": [
        DELTA.having(decay=floats(1, 6, 2)),
        DELTA.having(beta=floats(6, 4)),
    ],
    "the state must be": [WITH_STATE.having(state=floats(2, 4, 5, 3))],
    "cannot enter or leave": [
        DELTA.having(state=floats(1, 4, 3, 5)),
        DELTA.having(outputs=("y", "last")),
        D_DELTA.having(dstate=floats(1, 4, 3, 5)),
    ],
    "does not exist": [spoilt(EXPERTS, "chosen", (2, 1), each) for each in (-1, 4, 2**32)],
    "rows of all the experts": [EXPERTS.having(N=40, K=32, zeros=None)],
    "fit the matrix": [FLOAT_EXPERTS.having(sums=0), FLOAT_EXPERTS.having(transB=1)],
    "the ratio must be": [DROPOUT.having(ratio=each) for each in (-0.1, 1.0, float("nan"))],
    "the seed must be": [DROPOUT.having(seed=np.int32([]))],
    "with pairs": [call.having(x=floats(3, 9)) for call in (SWIGLU, D_SWIGLU)],
    "does not broadcast": [call.having(bias=floats(2, 1, 1, 2)) for call in (DENSE, D_DENSE)],
    "dy must be": [
        call.having(dy=floats(1, 5, 3))
        for call in (D_FUSED, D_ACTIVATION, D_NORM, D_DELTA, D_SWIGLU)
    ],
    "curve is not known": [call.having(curve=n) for call in VALID[8:10] for n in (-1, 3, 256)],
    "the factor must be": [call.having(factor=floats(5)) for call in (ACTIVATION, D_ACTIVATION)],
    "with some features": [NORM.having(x=floats(3, 0)), NORM.having(x=floats())],
    "the scale must be": [call.having(scale=floats(4)) for call in (NORM, D_NORM)],
    "the shift must be": [NORM.having(shift=floats(4))],
    "whole blocks of 32": [NARROW.having(x=floats(2, 48)), NARROW_16.having(x=floats())],
    "not enough memory": [
        calls.linear(_DRAW, 1, 0, 1).having(x=floats(2**20, 0), matrix=floats(0, 2**20))
    ],
    "an output is missing": [
        *(call.having(outputs=("a",)) for call in (D_ATTENTION, D_ACTIVATION, NARROW)),
        D_NORM.having(outputs=("a", "b")),
        D_ATTENTION.having(outputs=("a", "", "c")),
        HEAD.having(outputs=("", "b")),
    ],
    "too many outputs": [
        D_FUSED.having(outputs=("a", "b", "c")),
        D_ACTIVATION.having(factor=None),
    ],
}


def assert_refused(call, cause):
    for native in LIBRARIES:
        with pytest.raises(InvalidArgument, match=rf"{call.operator}: .*\b({cause})\b"):
            by_kernel(call, native)


def test_every_operator_has_a_valid_call_here():
    assert {call.operator for call in VALID} == {name.rpartition(".")[2] for name in OPERATORS}
    assert all(by_kernel(call, native) for call in VALID for native in LIBRARIES)


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_call(cause):
    for call in WRONG[cause]:
        assert_refused(call, cause)


@pytest.mark.parametrize("call", VALID, ids=lambda call: call.operator)
def test_each_input_of_another_type_with_too_many_axes_or_left_out(call):
    for name, x in call.feeds.items():
        wrong = [x.astype(np.float16), x.reshape(x.shape + (1,) * (9 - x.ndim))]
        for other in wrong if name in MAY_BE_LEFT_OUT else [*wrong, None]:
            assert_refused(call.having(**{name: other}), WORDS.get(name, name))


NUMBERS = [0, 1, 2, 3, 4, 5, 8, 16, 64, -1, 2**28, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]


def mutated(draw, call):
    kind, name = draw.random.integers(8), draw.pick(*call.inputs)
    x = call.inputs[name]
    if kind < 2:
        attribute = draw.pick("threads", "int8", *call.attributes)
        return call.having(**{attribute: draw.pick(None, np.nan, "text", *NUMBERS)})
    if kind == 2:
        kept = call.outputs[: draw.pick(1, 2, 3)]
        return call.having(outputs=draw.pick(kept, ("", *kept[1:]), (*kept[:-1], "")))
    if kind == 3 or x is None:
        return call.having(**{name: draw.pick(*call.inputs.values())})
    if kind < 6 and x.size:
        of_integers = {"int64": NUMBERS, "int32": [-(2**31), 2**31 - 1]}
        choices = of_integers.get(x.dtype.name, [0, 127] if x.itemsize == 1 else [np.nan, 3e38])
        return spoilt(call, name, tuple(map(draw.random.integers, x.shape)), draw.pick(*choices))
    shape = [draw.pick(size, size, size + 1, size // 2, 0) for size in x.shape]
    shape = draw.pick(shape, shape, shape[1:], shape[::-1], [1, *shape])
    return call.having(**{name: np.resize(x, shape)})


@pytest.mark.parametrize("index", range(len(VALID)))
def test_a_mutated_call_runs_or_is_refused_by_the_kernel(index):
    draw, refusals = Draws(index), []
    for _ in range(60):
        call = VALID[index]
        for _ in range(draw.pick(1, 1, 2, 3)):
            call = mutated(draw, call)
        for native in LIBRARIES if any(call.outputs) else []:
            try:
                assert all(isinstance(y, np.ndarray) for y in by_kernel(call, native)), call
                refusals.append(False)
            except InvalidArgument as error:
                assert re.search(rf"{call.operator}: \w.*\.", str(error)), call
                refusals.append(True)
    assert any(refusals) and not all(refusals)
