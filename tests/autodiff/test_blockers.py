"""A gradient that cannot be computed is an error, never a zero."""

import graphs
import numpy as np
import pytest
from graphs import MICROSOFT, node
from rule_cases.case import normal
from rule_cases.quantized import matmul_nbits

import onnxtrain
from onnxtrain.partition import stages

X = {"x": normal(3, 3)}
ENTRY_POINTS = [
    lambda model: onnxtrain.vjp(model, X, "w"),
    lambda model: onnxtrain.differentiate(model, "w"),
    onnxtrain.Module,
]


def after_product(*nodes, outputs="y", **weights):
    return graphs.model(
        [node("MatMul", "x,w", "h"), *nodes], X, outputs, {"w": normal(3, 3), **weights}
    )


@pytest.mark.parametrize("enter", ENTRY_POINTS)
def test_one_error_lists_every_operator_without_a_rule(enter, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)
    model = after_product(
        node(f"{MICROSOFT}.Inverse", "h", "a", name="invert"),
        node("MatMul", "a,w", "b"),
        node("acme.Twist", "b", "c", name="twist"),
        node("MatMul", "c,w", "d"),
        node("acme.Shout", "d", "e"),
        node("Add", "e,h"),
    )
    with pytest.raises(onnxtrain.GradientError) as caught:
        enter(model)
    assert 'com.microsoft.Inverse has no gradient rule: node "invert"' in str(caught.value)
    assert 'acme.Twist is unknown to onnxruntime: node "twist"' in str(caught.value)
    assert 'acme.Shout is unknown to onnxruntime: the node that makes "e"' in str(caught.value)


@pytest.mark.parametrize("enter", ENTRY_POINTS)
def test_a_residual_does_not_hide_a_cut_through_integers(enter):
    model = after_product(
        node("QuantizeLinear", "h,scale,zero", "q"),
        node("BitwiseNot", "q", "s"),
        node("Transpose", "s", "t"),
        node("Cast", "t", "f", to=1),
        node("Add", "f,h"),
        scale=np.float32(0.1),
        zero=np.uint8(128),
    )
    with pytest.raises(onnxtrain.GradientError, match="BitwiseNot has no gradient rule"):
        enter(model)


@pytest.mark.parametrize("enter", ENTRY_POINTS)
def test_a_weight_that_no_gradient_reaches_is_an_error(enter):
    model = after_product(node("ArgMax", "h", "best", name="pick"), node("Cast", "best", to=1))
    with pytest.raises(onnxtrain.GradientError, match=r'w: cut off by ArgMax \(node "pick"\)'):
        enter(model)


def test_an_operator_before_the_trained_weights_needs_no_rule():
    nodes = [node(f"{MICROSOFT}.Inverse", "x", "h"), node("MatMul", "h,w")]
    _, pullback = onnxtrain.vjp(graphs.model(nodes, X, weights={"w": normal(3, 3)}), X, "w")
    dy = normal(3, 3)
    assert graphs.relative_error(pullback({"y": dy})["w"], np.linalg.inv(X["x"]).T @ dy) < 1e-4


def test_a_blocked_output_fails_only_when_it_is_given_a_gradient():
    model = after_product(node("Neg", "h"), node(f"{MICROSOFT}.Inverse", "h", "z"), outputs="y,z")
    _, pullback = onnxtrain.vjp(model, X, "w")
    dy = normal(3, 3)
    assert graphs.relative_error(pullback({"y": dy})["w"], -X["x"].T @ dy) < 1e-6
    with pytest.raises(onnxtrain.GradientError, match="Inverse"):
        pullback({"y": dy, "z": dy})


def test_an_unsupported_form_of_an_operator_is_refused():
    case = matmul_nbits(4, "packed", groups=True)
    with pytest.raises(onnxtrain.GradientError, match="g_idx with packed zero points"):
        onnxtrain.vjp(case.model(), case.feeds, "x0")


@pytest.mark.parametrize(
    ("name", "message"), [("x1", "holds UINT8 values"), ("x00", "Did you mean x0")]
)
def test_wrt_must_name_something_float(name, message):
    case = matmul_nbits(4)
    with pytest.raises(onnxtrain.OnnxTrainError, match=message):
        onnxtrain.vjp(case.model(), case.feeds, name)
