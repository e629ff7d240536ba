"""Which stored tensors are weights, and what they are called, in files from each exporter."""

import warnings

import graphs
import numpy as np
import onnx
import pytest
import torch
from graphs import node, relative_error
from rule_cases.case import normal
from torch import nn
from torch_exports import EXPORTERS, export

import onnxtrain
from onnxtrain.graph import storage
from onnxtrain.weights.selection import choose, constants_of, expose_weights, weights_of


def graph_of(source):
    model = storage.load(source)
    expose_weights(model)
    return model.graph


def names(source):
    return {weight.value.name: weight.name for weight in weights_of(graph_of(source))}


def sines(rows, width):
    angles = np.arange(rows)[:, None] * 100.0 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


class Untrained(nn.Module):
    """Constants of many kinds, beside weights that are equal because nothing has moved them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1))
        self.register_buffer("places", torch.tensor(sines(16, 8))[None])
        self.register_buffer("earlier", torch.ones(16, 16).tril())
        self.layer1 = nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.PReLU()),
            nn.BatchNorm2d(8),
            nn.GroupNorm(2, 8),
            nn.InstanceNorm2d(8),
        )
        self.token = nn.Parameter(torch.zeros(1, 1, 8))
        self.gain = nn.Parameter(torch.ones(8))
        self.log_std = nn.Parameter(torch.tensor(0.3))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8, bias=False)) for _ in range(2)
        )
        self.head = nn.Linear(8, 1)

    def forward(self, *inputs):
        x = (inputs[0] - self.mean) / torch.tensor([0.2, 0.3, 0.25]).view(1, 3, 1, 1)
        x = self.layer1(x).flatten(2).transpose(1, 2) + self.places + self.token
        x = self.earlier @ x * torch.tensor([0.5]) * self.gain
        for layer in [*self.layers, self.layers[0]]:
            x = x + layer(x)
        return self.head(x) * self.log_std.exp()


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_pytorch_export_has_its_modules_parameters(exporter, tmp_path):
    torch.manual_seed(0)
    model, x = Untrained().eval(), torch.randn(2, 3, 6, 6)
    path = export(model, {"x": x}, {"x": {0: "rows"}}, ["y"], tmp_path / "model.onnx", exporter)
    folded = {"layer1.0.1.weight", "layer1.0.1.bias"}
    expected = [name for name, _ in model.named_parameters() if name not in folded]
    assert sorted(names(path).values()) == sorted(expected)

    separated = storage.load(path)
    expose_weights(separated)
    storage.save(separated, tmp_path / "again.onnx")
    y = graphs.run(tmp_path / "again.onnx", {"x": x.numpy()})["y"]
    assert relative_error(y, model(x).detach()) < 1e-5
    assert names(tmp_path / "again.onnx") == names(path)


def test_merged_weights_get_gradients_of_their_own():
    nodes = [
        node("Identity", "first.weight", "second.weight"),
        node("Mul", "x,first.weight", "h"),
        node("Exp", "h", "e"),
        node("Mul", "e,second.weight"),
    ]
    x = normal(3)
    model = graphs.model(nodes, {"x": x}, weights={"first.weight": np.ones(3, np.float32)})
    module = onnxtrain.Module(model)
    module.backward(module.forward({"x": x})[1], {"y": (dy := normal(3))})
    assert relative_error(module.gradients["first.weight"], dy * np.exp(x) * x) < 1e-6
    assert relative_error(module.gradients["second.weight"], dy * np.exp(x)) < 1e-6


def test_constants_are_trained_only_by_their_exact_names():
    stored = {
        "centre": normal(4),
        "spread": abs(normal(4)) + 1,
        "w": normal(4, 4),
        "places": sines(5, 4),
        "turns": normal(4),
        "future": np.triu(np.full((5, 5), -1e9, np.float32), 1),
    }
    held = {"half": np.array([0.5], np.float32), "v": normal(5, 1), "b": normal(1)}
    nodes = [
        *(node("Constant", "", n, value=onnx.numpy_helper.from_array(a)) for n, a in held.items()),
        node("Sub", "x,centre", "centred"),
        node("Div", "centred,spread", "standard"),
        node("MatMul", "standard,w", "h"),
        node("Add", "h,places", "placed"),
        node("Mul", "placed,turns", "angles"),
        node("Sin", "angles", "sin"),
        node("Cos", "angles", "cos"),
        node("Gemm", "sin,cos", "scores", transB=1),
        node("Mul", "scores,half", "scaled"),
        node("Add", "scaled,future", "masked"),
        node("Softmax", "masked", "shares"),
        node("MatMul", "shares,v", "out"),
        node("Add", "out,b"),
    ]
    for constant in nodes[: len(held)]:
        del constant.input[:]
    x = normal(5, 4)
    model = graphs.model(nodes, {"x": x}, weights=stored)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, (4, 4)))
    assert list(onnxtrain.Module(model).parameters) == ["w", "v", "b"]
    constants = [constant.name for constant in constants_of(graph_of(model))]
    assert constants == ["centre", "spread", "places", "turns", "half", "future"]

    module = onnxtrain.Module(model, trainable=["all", "half", "places"])
    assert set(module.parameters) == {"w", "v", "b", "half", "places"}
    module.backward(module.forward({"x": x})[1], {"y": normal(5, 1)})
    assert module.gradients["half"].any() and module.gradients["places"].any()
    with pytest.raises(onnxtrain.OnnxTrainError, match="matches no weight"):
        onnxtrain.Module(model, trainable="hal*")


def linear(weight, bias, node_names=("", "")):
    nodes = [node("MatMul", f"x,{weight}", "h"), node("Add", f"h,{bias}")]
    for each, name in zip(nodes, node_names, strict=True):
        each.name = name
    return graphs.model(nodes, {"x": normal(2, 4)}, weights={weight: normal(4, 3), bias: normal(3)})


@pytest.mark.parametrize(
    ("stored", "node_names", "expected"),
    [
        (("onnx::MatMul_787", "q.bias"), ("MatMul_3", "Add_4"), ("q.weight", "q.bias")),
        (("1604", "a.in_proj_bias"), ("", ""), ("a.in_proj_weight", "a.in_proj_bias")),
        (("7", "model.fc.bias"), ("/fc/MatMul", "/fc/Add"), ("model.fc.weight", "model.fc.bias")),
        (("val_31", "val_32"), ("/h.0/fc/MatMul", "/h.0/fc/Add"), ("h.0.fc.weight", "h.0.fc.bias")),
        (
            ("net/dense/Tensordot/ReadVariableOp:0", "net/dense/BiasAdd/ReadVariableOp:0"),
            ("net/dense/Tensordot/MatMul", "net/dense/BiasAdd"),
            ("net.dense.weight", "net.dense.bias"),
        ),
        (("dense/kernel/read:0", "dense/bias:0"), ("", ""), ("dense.kernel", "dense.bias")),
        (("coefficient", "intercepts"), ("MatMul", "Add"), ("coefficient", "intercepts")),
        (("Ma_MatMulcst", "Ad_Addcst"), ("Ma_MatMul", "Ad_Add"), ("Ma_MatMulcst", "Ad_Addcst")),
    ],
)
def test_names_in_each_exporters_convention(stored, node_names, expected):
    assert names(linear(*stored, node_names)) == dict(zip(stored, expected, strict=True))


def stack(layers):
    """Products named as the TorchScript exporter does."""
    nodes = [node("MatMul", f"h{i},onnx::MatMul_{i}", f"h{i + 1}") for i in range(len(layers))]
    for each, layer in zip(nodes, layers, strict=True):
        each.name = f"/{layer}/MatMul"
    weights = {f"onnx::MatMul_{i}": normal(3, 3) for i in range(len(layers))}
    return graphs.model(nodes, {"h0": normal(2, 3)}, f"h{len(layers)}", weights)


def test_names_are_unique():
    assert list(names(stack(["fc"] * 3)).values()) == ["fc.weight", "fc_1.weight", "fc_2.weight"]


@pytest.mark.parametrize(
    "layers",
    [
        ["encoder/layer.0/dense", "encoder/layer.1/dense", "pooler/dense"],
        ["transformer/h.0/fc", "transformer/h.1/fc", "transformer/out", "lm_head"],
        ["encoder/block.0/layer.0/q", "decoder/block.0/layer.0/q", "decoder/block.0/layer.1/wi"],
    ],
)
def test_the_last_layer_and_what_follows_it(layers):
    graph = graph_of(stack(layers))
    chosen = choose(graph, weights_of(graph), ["last:1"])
    assert [weight.value.name for weight in chosen] == ["onnx::MatMul_1", "onnx::MatMul_2"]


@pytest.mark.parametrize(
    ("operator", "table"),
    [("Mul", np.hanning(8)), ("MatMul", np.fft.fft(np.eye(8)).real * 0.3 + np.eye(8))],
    ids=["a window", "a transform"],
)
def test_what_may_be_a_fixed_table_is_not_trained_unsaid(operator, table):
    nodes = [node("MatMul", "x,w", "h"), node("Tanh", "h", "t"), node(operator, "t,table")]
    weights = {"w": normal(8, 8), "table": table.astype(np.float32)}
    model = graphs.model(nodes, {"x": normal(2, 8)}, weights=weights)
    with pytest.warns(UserWarning, match=r"may be fixed tables: table\."):
        onnxtrain.Module(model)
    with warnings.catch_warnings(action="error"):
        assert list(onnxtrain.Module(model, trainable=["all", "!table"]).parameters) == ["w"]
        assert "table" in onnxtrain.Module(model, trainable=["all", "table"]).parameters
