"""Dropout and batch normalisation in training and evaluation mode."""

import graphs
import numpy as np
import pytest
import torch
from graphs import node, relative_error
from rule_cases.case import normal, positive

import onnxtrain

ONES = {"x": np.ones((200, 50), np.float32)}


def two_dropouts(opset=22, exported_training=False):
    stored = {"w": np.ones(50, np.float32), "ratio": np.float32(0.25), "on": np.array(True)}
    settings = "" if opset < 12 else ",ratio,on" if exported_training else ",ratio"
    ratio = {"ratio": 0.25} if opset < 12 else {}
    drops = [node("Dropout", f"h{settings}", name, **ratio) for name in "yz"]
    return graphs.model([node("Mul", "x,w", "h"), *drops], ONES, "y,z", stored, opset=opset)


@pytest.mark.parametrize("options", [{"opset": 9}, {}, {"exported_training": True}])
def test_dropout_follows_the_mode_and_the_seed(options, tmp_path):
    module, twin, other = (onnxtrain.Module(two_dropouts(**options), seed=s) for s in (0, 0, 1))
    first, saved = module.forward(ONES)
    second, _ = module.forward(ONES)
    np.testing.assert_allclose(np.unique(first["y"]), [0, 4 / 3])
    np.testing.assert_array_equal(twin.forward(ONES)[0]["y"], first["y"])
    for independent in (
        first["z"],
        second["y"],
        other.forward(ONES)[0]["y"],
        np.roll(first["y"], 1),
    ):
        assert np.mean(independent == 0) == pytest.approx(0.25, abs=0.02)
        assert np.mean(independent + first["y"] == 0) == pytest.approx(0.25**2, abs=0.01)
    module.backward(saved, {"y": (dy := normal(200, 50))})
    assert relative_error(module.gradients["w"], (dy * first["y"]).sum(0)) < 1e-5
    np.testing.assert_array_equal(module.eval().forward(ONES)[0]["y"], ONES["x"])
    module.train().export(tmp_path / "model.onnx")
    np.testing.assert_array_equal(graphs.run(tmp_path / "model.onnx", ONES)["y"], ONES["x"])


def test_vjp_follows_the_mask_of_a_graph_written_for_training():
    outputs, pullback = onnxtrain.vjp(two_dropouts(exported_training=True), ONES, "x")
    assert np.mean(outputs["y"] == 0) == pytest.approx(0.25, abs=0.02)
    assert relative_error(pullback({"y": (dy := normal(200, 50))})["x"], dy * outputs["y"]) < 1e-6


@pytest.mark.parametrize("opset", [9, 22])
def test_running_statistics_update_and_are_exported(opset, tmp_path):
    stored = {"scale": positive(3), "bias": normal(3), "mean": normal(3), "var": positive(3)}
    nodes = [
        node("BatchNormalization", "x,scale,bias,mean,var", "h", momentum=0.8),
        node("Identity", "mean", "merged_mean"),
        node("BatchNormalization", "h,scale,bias,merged_mean,var", momentum=0.8),
    ]
    x, dy = normal(6, 3, 5) * 2 + 1, normal(6, 3, 5)
    module = onnxtrain.Module(graphs.model(nodes, {"x": x}, weights=stored, opset=opset))
    assert list(module.parameters) == ["scale", "bias"]
    scale, bias = (torch.tensor(stored[name], requires_grad=True) for name in module.parameters)
    y, statistics = torch.tensor(x), []
    for _ in range(2):
        found = (y.mean((0, 2)), y.var((0, 2), correction=0))
        statistics.append(
            [
                0.8 * torch.tensor(stored[n]) + 0.2 * s.detach()
                for n, s in zip(("mean", "var"), found, strict=True)
            ]
        )
        y = torch.nn.functional.batch_norm(y, None, None, scale, bias, training=True)
    y.backward(torch.tensor(dy))
    outputs, saved = module.forward({"x": x})
    module.backward(saved, {"y": dy})
    assert list(outputs) == ["y"] and relative_error(outputs["y"], y.detach()) < 1e-5
    assert relative_error(module.gradients["scale"], scale.grad) < 1e-4

    y = torch.tensor(x)
    for mean, variance in statistics:
        y = torch.nn.functional.batch_norm(y, mean, variance, scale, bias).detach()
    for _ in range(2):
        assert relative_error(module.eval().forward({"x": x})[0]["y"], y) < 1e-5
    module.export(tmp_path / "model.onnx")
    assert relative_error(graphs.run(tmp_path / "model.onnx", {"x": x})["y"], y) < 1e-5
