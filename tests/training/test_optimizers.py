"""Optimizers, schedules and clipping against PyTorch's and Transformers'."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from rule_cases.case import normal

import onnxtrain


def holder():
    parameters = {"large": normal(300, 300), "small": normal(3), "single": normal()}
    return SimpleNamespace(
        parameters=parameters, gradients={n: normal(*p.shape) for n, p in parameters.items()}
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}),
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ],
)
def test_updates_and_clipping_match_pytorch(name, options):
    module = holder()
    tensors = {key: torch.tensor(array) for key, array in module.parameters.items()}
    ours = getattr(onnxtrain, name)(module, **options)
    theirs = getattr(torch.optim, name)(tensors.values(), **options)
    for limit in (1e9, 10.0, 100.0, 1e9):
        for key, tensor in tensors.items():
            module.gradients[key][...] = normal(*tensor.shape)
            tensor.grad = torch.tensor(module.gradients[key])
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), limit)
        assert onnxtrain.clip_grad_norm(module, limit) == pytest.approx(norm.item(), rel=1e-5)
        ours.step()
        theirs.step()
    for key, tensor in tensors.items():
        np.testing.assert_allclose(module.parameters[key], tensor, atol=2e-6)
        np.testing.assert_allclose(module.gradients[key], tensor.grad, rtol=1e-5)


@pytest.mark.parametrize("kind", ["linear", "cosine"])
def test_schedules_decay_as_transformers_do(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    (factor,) = transformers.get_scheduler(kind, optimizer, 3, 12).lr_lambdas
    schedule = onnxtrain.Schedule(kind, 0.5, steps=12, warmup=3)
    assert [schedule(step) for step in range(3)] == [0.125, 0.25, 0.375]
    assert [schedule(s) for s in range(3, 13)] == pytest.approx(
        [0.5 * factor(s) for s in range(3, 13)]
    )


def test_an_optimizer_follows_its_schedule():
    module = holder()
    start = module.parameters["small"].copy()
    optimizer = onnxtrain.SGD(module, onnxtrain.Schedule("linear", 1.0, steps=2))
    optimizer.step()
    optimizer.step()
    np.testing.assert_allclose(
        module.parameters["small"], start - 1.5 * module.gradients["small"], atol=1e-6
    )


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    module = holder()
    before = module.parameters["large"].copy()
    module.gradients["small"][1] = np.nan
    with pytest.raises(onnxtrain.GradientError, match="small is not finite"):
        onnxtrain.AdamW(module).step()
    np.testing.assert_array_equal(module.parameters["large"], before)
