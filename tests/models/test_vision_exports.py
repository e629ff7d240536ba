"""Image models from both of PyTorch's exporters, against PyTorch's own gradients."""

import copy

import graphs
import numpy as np
import pytest
import torch
from vision_models import MobileNetBlock, ResNet18, UNet, export, seeded

import onnxtrain

SHAPES = {
    ResNet18: [(2, 3, 64, 64), (3, 3, 45, 70)],
    MobileNetBlock: [(1, 3, 8, 8), (3, 3, 11, 6)],
    UNet: [(1, 3, 16, 16), (2, 3, 8, 24)],
}


def assert_gradients_match(model, path, names):
    random, exact = np.random.default_rng(0), copy.deepcopy(model).double()
    for shape in SHAPES[type(model)]:
        x = random.normal(size=shape).astype(np.float32)
        outputs, pullback = onnxtrain.vjp(path, {"x": x}, ["x", *names])
        dy = random.normal(size=outputs["y"].shape)
        actual = pullback({"y": dy})

        leaves = {"x": torch.tensor(x, dtype=torch.float64, requires_grad=True)}
        leaves |= {name: exact.get_parameter(name) for name in names}
        y = exact(leaves["x"])
        expected = torch.autograd.grad(y, list(leaves.values()), torch.tensor(dy))
        assert graphs.relative_error(outputs["y"], y.detach().numpy()) < 1e-4
        errors = {
            name: graphs.relative_error(actual[name], gradient.numpy())
            for name, gradient in zip(leaves, expected, strict=True)
        }
        assert max(errors.values()) < 1e-4, errors


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("kind", SHAPES)
def test_gradients_match_pytorch(kind, dynamo, tmp_path):
    model = seeded(kind)
    plain, optimized = export(model, tmp_path, dynamo=dynamo)
    assert_gradients_match(model, plain, list(dict(model.named_parameters())))
    # Folding the norms into the convolutions leaves only the input's gradient comparable.
    assert_gradients_match(model, optimized, [])


def test_gradients_through_batch_statistics_match_pytorch(tmp_path):
    model = seeded(ResNet18).train()
    plain, _ = export(model, tmp_path, dynamo=False)
    assert_gradients_match(model, plain, list(dict(model.named_parameters())))
