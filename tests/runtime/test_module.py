"""`vjp`, `differentiate` and `Module`, as a user calls them."""

import json

import graphs
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from graphs import node, relative_error
from rule_cases.case import normal
from rule_cases.quantized import matmul_nbits

import onnxtrain
from onnxtrain.partition import stages
from onnxtrain.runtime.session import Session


def torch_mlp(weights, x, dy):
    tensors = {name: torch.tensor(a, requires_grad=True) for name, a in {**weights, "x": x}.items()}
    y = tensors["x"]
    for layer in range(1, len(weights) // 2 + 1):
        y = y.tanh() if layer > 1 else y
        y = y @ tensors[f"fc{layer}.weight"].T + tensors[f"fc{layer}.bias"]
    y.backward(torch.tensor(dy))
    return y.detach().numpy(), {name: tensor.grad.numpy() for name, tensor in tensors.items()}


@pytest.mark.parametrize("form", ["proto", "ir", "path"])
def test_vjp_takes_any_form_of_model_and_leaves_it_alone(form, tmp_path):
    proto, weights = graphs.mlp()
    onnx.save(proto, tmp_path / "model.onnx")
    source = {"proto": proto, "ir": ir.from_proto(proto), "path": tmp_path / "model.onnx"}[form]

    def serialised():
        return (ir.to_proto(source) if form == "ir" else proto).SerializeToString()

    before, x = serialised(), normal(4, 5)
    outputs, pullback = onnxtrain.vjp(source, {"x": x}, wrt=["x", "fc1.weight"])
    for dy in (normal(4, 3), normal(4, 3)):
        y, expected = torch_mlp(weights, x, dy)
        gradients = pullback({"y": dy})
        assert list(gradients) == ["x", "fc1.weight"]
        assert max(relative_error(gradients[name], expected[name]) for name in gradients) < 1e-5
    assert relative_error(outputs["y"], y) < 1e-6
    onnxtrain.Module(source, lora=onnxtrain.LoRA())
    assert serialised() == before


@pytest.mark.parametrize("stage_weights", [1, 10**9])
def test_two_forwards_then_two_backwards_add_up(stage_weights, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", stage_weights)
    model, weights = graphs.mlp(sizes=(5, 8, 8, 8, 8, 3))
    module = onnxtrain.Module(model, input_gradients=["x"])
    assert len(module._network.program(True).stages) == (5 if stage_weights == 1 else 1)
    batches = [(normal(rows, 5), normal(rows, 3)) for rows in (4, 1)]
    expected = [torch_mlp(weights, x, dy) for x, dy in batches]
    passes = [module.forward({"x": x}) for x, _ in batches]
    for (x, dy), (outputs, saved), (y, wanted) in zip(batches, passes, expected, strict=True):
        assert relative_error(outputs["y"], y) < 1e-5
        x[...] = outputs["y"][...] = 0  # The caller's arrays are its own to reuse.
        assert relative_error(module.backward(saved, {"y": dy})["x"], wanted["x"]) < 1e-5
    for name, gradient in module.gradients.items():
        assert relative_error(gradient, sum(each[name] for _, each in expected)) < 1e-5
    module.zero_grad()
    assert not any(gradient.any() for gradient in module.gradients.values())


def test_writing_to_an_output_does_not_change_what_was_saved():
    x = normal(3)
    outputs, pullback = onnxtrain.vjp(graphs.model([node("Exp", "x")], {"x": x}), {"x": x}, "x")
    outputs["y"][...] = 0
    np.testing.assert_allclose(pullback({"y": np.ones(3)})["x"], np.exp(x), rtol=1e-6)


def test_repeated_indices_add_up_in_half_precision():
    feeds = {"table": normal(3, 2).astype(np.float16), "ids": np.array([2, 0, 2])}
    _, pullback = onnxtrain.vjp(graphs.model([node("Gather", "table,ids")], feeds), feeds, "table")
    gradient = pullback({"y": [[1, 2], [3, 4], [5, 6]]})["table"]
    assert gradient.dtype == np.float16 and gradient.tolist() == [[3, 4], [0, 0], [6, 8]]


def test_an_output_left_out_costs_nothing(monkeypatch):
    x = normal(2, 4)
    nodes = [
        node("Split", "x", "a,b", axis=1, num_outputs=2),
        node("Exp", "a"),
        node("MatMul", "b,w", "z"),
    ]
    model = graphs.model(nodes, {"x": x}, "y,z", {"w": normal(2, 3)})
    _, pullback = onnxtrain.vjp(model, {"x": x}, ["x", "w"])
    loaded, load = [], Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda self, *a: loaded.append(a[0]) or load(self, *a))
    gradients = pullback({"y": np.ones((2, 2))})
    np.testing.assert_allclose(gradients["x"], np.exp(x) * [1, 1, 0, 0], rtol=1e-6)
    assert not gradients["w"].any()
    assert not {"MatMul", "Gemm"} & {each.op_type for each in loaded[0].graph.node}


def test_constants_are_not_trained():
    weights = {"w": normal(3, 3), "half": np.float32(0.5), "limit": normal(3), "unused": normal(3)}
    nodes = [
        node("MatMul", "x,w", "h"),
        node("Mul", "h,half", "scaled"),
        node("Greater", "h,limit", "over"),
        node("Where", "over,scaled,h"),
    ]
    module = onnxtrain.Module(graphs.model(nodes, {"x": normal(2, 3)}, weights=weights))
    assert list(module.parameters) == ["w"]
    assert (module.input_names, module.output_names) == (["x"], ["y"])
    assert module.training and not module.eval().training


def test_the_next_forward_and_the_export_see_an_update(tmp_path):
    model, _ = graphs.mlp()
    module, feeds = onnxtrain.Module(model, trainable="fc2"), {"x": normal(4, 5)}
    assert list(module.parameters) == ["fc2.weight", "fc2.bias"]
    before, saved = module.forward(feeds)
    kept = before["y"].copy()
    assert module.backward(saved, {"y": normal(4, 3)}) == {}
    onnxtrain.AdamW(module, lr=0.1).step()
    after, _ = module.forward(feeds)
    assert relative_error(after["y"], kept) > 0.01
    np.testing.assert_array_equal(before["y"], kept)
    module.export(tmp_path / "tuned.onnx")
    assert relative_error(graphs.run(tmp_path / "tuned.onnx", feeds)["y"], after["y"]) < 1e-6


def test_exporting_over_the_source_file_is_safe(tmp_path):
    model, _ = graphs.mlp(sizes=(40, 40, 3))
    path, feeds = tmp_path / "model.onnx", {"x": normal(2, 40)}
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    module = onnxtrain.Module(path, trainable="fc2")
    expected, _ = module.forward(feeds)
    module.export(path)
    np.testing.assert_array_equal(module.forward(feeds)[0]["y"], expected["y"])
    assert relative_error(graphs.run(path, feeds)["y"], expected["y"]) < 1e-6


def test_lora_starts_as_the_base_and_exports_as_branches(tmp_path):
    model, weights = graphs.mlp()
    module, x = onnxtrain.Module(model, lora=onnxtrain.LoRA(rank=2, alpha=6)), normal(4, 5)
    assert relative_error(module.forward({"x": x})[0]["y"], graphs.run(model, {"x": x})["y"]) < 1e-6
    a = module.parameters["fc1.lora_A.weight"]
    assert a.shape == (2, 5) and 0 < abs(a).max() <= 5**-0.5
    module.parameters["fc1.lora_B.weight"] = b = normal(7, 2)
    y, expected = torch_mlp(
        weights | {"fc1.weight": weights["fc1.weight"] + 3 * b @ a}, x, dy := normal(4, 3)
    )
    module.backward(module.forward({"x": x})[1], {"y": dy})
    assert (
        relative_error(module.gradients["fc1.lora_A.weight"], 3 * b.T @ expected["fc1.weight"])
        < 1e-5
    )
    module.export(tmp_path / "tuned.onnx")
    assert relative_error(graphs.run(tmp_path / "tuned.onnx", {"x": x})["y"], y) < 1e-5


def test_training_a_packed_weight_says_that_it_becomes_float():
    case = matmul_nbits(4, "packed", bias=True)
    model, feeds = case.model(), {"x0": case.feeds["x0"]}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(case.feeds[n], n) for n in ("x2", "x5")
    )
    assert list(onnxtrain.Module(model).parameters) == ["x5"]
    with pytest.warns(UserWarning, match="1 quantized weights into float"):
        module = onnxtrain.Module(model, trainable="all")
    assert relative_error(module.forward(feeds)[0]["y"], graphs.run(model, feeds)["y"]) < 1e-5


def test_differentiated_files_run_on_the_stock_runtime(tmp_path):
    model, weights = graphs.mlp()
    onnxtrain.differentiate(model, wrt=["x", "fc1.weight", "fc2.bias"]).save(tmp_path / "out")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["format_version"] == 1
    for rows in (1, 6):
        x, dy = normal(rows, 5), normal(rows, 3)
        forward = graphs.run(tmp_path / "out/forward.onnx", {"x": x})
        feeds = {name: forward[name] for name in manifest["saved"]}
        backward = graphs.run(
            tmp_path / "out/backward.onnx", feeds | {manifest["output_gradients"]["y"]: dy}
        )
        y, expected = torch_mlp(weights, x, dy)
        assert relative_error(forward["y"], y) < 1e-6
        assert len(manifest["gradients"]) == 3
        for name, output in manifest["gradients"].items():
            assert relative_error(backward[output], expected[name]) < 1e-5


def test_a_differentiated_int4_decoder_agrees_with_vjp(built, tmp_path):
    path, weight = built("gemma2") / "model.onnx", "model.layers.0.input_layernorm.weight"
    feeds = {"input_ids": np.array([[4, 9, 9, 2, 5, 7, 1]]), "attention_mask": np.ones((1, 7), int)}
    feeds |= {
        f"past_key_values.{n}.{kind}": normal(1, 2, 0, 32)
        for n in "01"
        for kind in ("key", "value")
    }
    dy = normal(1, 7, 320)
    expected = onnxtrain.vjp(path, feeds, weight)[1]({"logits": dy})[weight]
    onnxtrain.differentiate(path, weight, outputs="logits").save(tmp_path)
    saved = json.loads((tmp_path / "manifest.json").read_text())["saved"]
    forward = graphs.run(tmp_path / "forward.onnx", feeds)
    backward = graphs.run(
        tmp_path / "backward.onnx", {n: forward[n] for n in saved} | {"logits.grad": dy}
    )
    assert relative_error(backward[f"{weight}.grad"], expected) < 1e-4


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "also needs these inputs: x"),
        ({"X": normal(1, 5)}, 'no input "X"'),
        ({"x": normal(5)}, r"must have shape \(any, any\), not \(5,\)"),
        ({"x": np.array([["a"]])}, "must hold float32"),
        ({"x": normal(1, 4)}, "could not run the model.*fc1"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(onnxtrain.OnnxTrainError, match=message):
        onnxtrain.Module(graphs.mlp()[0]).forward(inputs)


def test_bad_calls_of_backward_are_named_and_lose_nothing():
    module, other = (onnxtrain.Module(graphs.mlp()[0]) for _ in range(2))
    _, saved = module.forward({"x": normal(2, 5)})
    for owner, gradients, message in [
        (module, {"y": normal(1, 3)}, r"has shape \(1, 3\), but that output has shape \(2, 3\)"),
        (module, {"z": normal(2, 3)}, 'no output "z"'),
        (other, {"y": normal(2, 3)}, "this module's forward"),
    ]:
        with pytest.raises(onnxtrain.OnnxTrainError, match=message):
            owner.backward(saved, gradients)
    module.backward(saved, {"y": normal(2, 3)})
    with pytest.raises(onnxtrain.OnnxTrainError, match="have been used"):
        module.backward(saved, {"y": normal(2, 3)})
