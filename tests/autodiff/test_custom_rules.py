"""Users' own rules: for an operator of the runtime, a function of the model, or a library."""

import graphs
import numpy as np
import onnx
import pytest
import torch
from graphs import MICROSOFT, node, relative_error
from rule_cases.case import normal

import onnxtrain


def test_a_registered_rule_is_used():

    @onnxtrain.register_gradient(f"{MICROSOFT}.Inverse")
    def inverse(node, dy):
        flipped = node.outputs[0].op("Transpose")
        return [-(flipped @ dy @ flipped)]

    x, dy = normal(3, 3) + 3 * np.eye(3, dtype=np.float32), normal(3, 3)
    _, pullback = onnxtrain.vjp(
        graphs.model([node(f"{MICROSOFT}.Inverse", "x")], {"x": x}), {"x": x}, "x"
    )
    _, expected = torch.autograd.functional.vjp(torch.inverse, torch.tensor(x), torch.tensor(dy))
    assert relative_error(pullback({"y": dy})["x"], expected) < 1e-5


def test_a_rule_for_an_activation_is_not_fused_away():
    onnxtrain.register_gradient("Gelu")(lambda node, dy: [dy])
    x, w, dy = normal(4, 3), normal(4, 3), normal(4, 3)
    nodes = [node("Gelu", "w", "h"), node("Mul", "h,x")]
    module = onnxtrain.Module(graphs.model(nodes, {"x": x}, weights={"w": w}, shapes="static"))
    module.backward(module.forward({"x": x})[1], {"y": dy})
    assert relative_error(module.gradients["w"], dy * x) < 1e-6


@pytest.mark.parametrize("opset", [13, 22])
def test_a_rule_for_a_function_replaces_that_of_its_body(opset, tmp_path):
    x, w, dy = normal(4, 3), normal(3), normal(4, 3)
    nodes = [node("acme.Snap", "x,w", "h", slope=0.5), node("Tanh", "h")]
    model = graphs.model(nodes, {"x": x}, weights={"w": w}, opset=opset)
    body = [node("Mul", "a,b", "c"), node("Round", "c", "d")]
    snap = onnx.helper.make_function("acme", "Snap", "ab", "d", body, model.opset_import, ["slope"])
    model.functions.append(snap)
    with pytest.raises(onnxtrain.GradientError, match="cut off by Round"):
        onnxtrain.Module(model)

    @onnxtrain.register_gradient("acme.Snap")
    def straight_through(node, dy):
        a, b = node.inputs
        return dy * b, dy * a * node.attribute("slope") + 0 * node.outputs[0]

    module = onnxtrain.Module(model)
    outputs, saved = module.forward({"x": x})
    module.backward(saved, {"y": dy})
    y = np.tanh(np.round(x * w))
    assert relative_error(outputs["y"], y) < 1e-6
    assert relative_error(module.gradients["w"], (0.5 * dy * (1 - y * y) * x).sum(0)) < 1e-5
    module.export(tmp_path / "model.onnx")
    assert relative_error(graphs.run(tmp_path / "model.onnx", {"x": x})["y"], y) < 1e-6


def test_a_library_that_does_not_load_is_named(tmp_path):
    with pytest.raises(onnxtrain.OnnxTrainError, match=r"missing\.so does not load"):
        onnxtrain.register_gradient("acme.Snap", library=tmp_path / "missing.so")


@pytest.mark.parametrize("operator", ["Floor", "Sign"])
def test_a_rule_gives_a_flat_operator_a_gradient(operator):
    onnxtrain.register_gradient(operator)(lambda node, dy: [dy])
    x, nodes = normal(2, 3), [node(operator, "w", "whole"), node("MatMul", "x,whole")]
    module = onnxtrain.Module(graphs.model(nodes, {"x": x}, weights={"w": normal(3, 3)}))
    module.backward(module.forward({"x": x})[1], {"y": x})
    assert graphs.relative_error(module.gradients["w"], x.T @ x) < 1e-6


def test_a_rule_for_a_part_of_a_fused_pattern_is_used():
    onnxtrain.register_gradient("Sigmoid")(lambda node, dy: [0 * dy])
    x = {"x": normal(2, 3)}
    model = graphs.model([node("Sigmoid", "x", "gate"), node("Mul", "x,gate")], x)
    found = onnxtrain.vjp(model, x, "x")[1]({"y": np.ones((2, 3))})["x"]
    assert graphs.relative_error(found, 1 / (1 + np.exp(-x["x"]))) < 1e-6
