"""Every rule against an oracle that shares no code with it, under random output gradients."""

import dataclasses
import functools
import re

import graphs
import numpy as np
import pytest
import torch
from rule_cases import CASES

import onnxtrain
from onnxtrain.autodiff.registry import RULES, expanded_operators
from onnxtrain.graph.expression import Tensor
from onnxtrain.versions import has_older_runtime

TOLERANCE = 2e-4
STEP = 0.04
FIRST_CASE = {case.operator: index for index, case in reversed(list(enumerate(CASES)))}


def differences(case, dys):
    """Fourth-order central differences of the stock forward pass, one element at a time."""
    session = graphs.session(case.model())
    feeds = {name: array.copy() for name, array in case.feeds.items()}

    def objective(array, index, shift):
        original = array[index]
        array[index] = original + shift
        outputs = graphs.run(session, feeds)
        array[index] = original
        return sum(np.vdot(outputs[name].astype(float), dy) for name, dy in dys.items())

    gradients = {name: np.zeros(feeds[name].shape) for name in case.wrt}
    for name, gradient in gradients.items():
        for index in np.ndindex(gradient.shape):
            near, far = (
                objective(feeds[name], index, step) - objective(feeds[name], index, -step)
                for step in (STEP, 2 * STEP)
            )
            gradient[index] = (8 * near - far) / (12 * STEP)
    return gradients


@functools.cache
def oracle(index):
    """The outputs, random gradients for them, and the gradients that those should give."""
    case, random = CASES[index], np.random.default_rng(0)
    if case.reference is None:
        outputs = graphs.run(case.model(), case.feeds)
        floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
        dys = {name: random.normal(size=array.shape) for name, array in floats.items()}
        return outputs, dys, differences(case, dys)
    tensors = {n: torch.tensor(a, requires_grad=n in case.wrt) for n, a in case.feeds.items()}
    y = case.reference(*tensors.values())
    dy = random.normal(size=y.shape)
    y.backward(torch.tensor(dy))
    return {"y": y.detach().numpy()}, {"y": dy}, {n: tensors[n].grad.numpy() for n in case.wrt}


def errors(index, shapes):
    """An older runtime may lack a kernel, or have a rule refuse. It may never be wrong."""
    if not has_older_runtime():
        return compared(index, shapes)
    if CASES[index].operator.endswith("Attention") and is_masked(index):
        pytest.skip("The older kernel, which is the oracle, differs on padding and softcap.")
    try:
        return compared(index, shapes)
    except Exception as error:
        if "onnxruntime" not in f"{type(error).__module__} {error}":
            raise
        pytest.skip(str(error)[:200])


def is_masked(index):
    return re.search("padd|sink|shared bias|everything|softcap|masked", CASES[index].id)


def compared(index, shapes):
    case = CASES[index]
    expected_outputs, dys, expected = oracle(index)
    outputs, pullback = onnxtrain.vjp(case.model(shapes), case.feeds, case.wrt)
    actual = pullback(dys)
    forward = max(graphs.relative_error(outputs[n], y) for n, y in expected_outputs.items())
    return forward, {name: graphs.relative_error(actual[name], expected[name]) for name in case.wrt}


@pytest.mark.parametrize(
    ("index", "shapes"),
    [
        pytest.param(
            index, shapes, id=f"{case.id} [{shapes}]", marks=pytest.mark.slow if later else ()
        )
        for index, case in enumerate(CASES)
        for later, shapes in enumerate(case.declarations)
    ],
)
def test_rule_agrees_with_its_oracle(index, shapes):
    forward, backward = errors(index, shapes)
    assert forward < 1e-5
    assert max(backward.values()) < TOLERANCE, backward


def test_every_rule_has_a_case():
    assert set(RULES) == set(FIRST_CASE).difference(expanded_operators())


def slightly_wrong(function):
    def wrong(*arguments):
        result = function(*arguments)
        tensors = [result] if isinstance(result, Tensor) else result
        return [tensor and tensor * 1.001 for tensor in tensors]

    return wrong


@pytest.mark.slow
@pytest.mark.parametrize("operator", [name for name in FIRST_CASE if name in RULES])
def test_a_rule_that_is_a_thousandth_off_fails(operator, monkeypatch):
    rule = RULES[operator]
    part = "gradient" if rule.gradient else "formula"
    planted = dataclasses.replace(rule, **{part: slightly_wrong(getattr(rule, part))})
    monkeypatch.setitem(RULES, operator, planted)
    _, backward = errors(FIRST_CASE[operator], "static")
    assert min(backward.values()) > TOLERANCE
