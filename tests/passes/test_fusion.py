"""Operators that exporters write in pieces are put together, and look-alikes are not."""

import graphs
import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from graphs import node, relative_error
from torch.nn import functional

import onnxtrain
from onnxtrain.passes.prepare import prepare

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporters'.
ACTIVATIONS = transformers.activations.ACT2FN
FUSED = {"LayerNormalization", "SimplifiedLayerNormalization", "Gelu", "FusedMatMul", "Gemm"}


def layer_norm(x, w, b, axis=-1, power=2):
    centred = x - x.mean(axis, keepdim=True)
    return centred / (centred.pow(power).mean(-1, keepdim=True) + 0.1).sqrt() * w[0] + b


def rms_norm(x, w, b):
    return w[0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))


def shared_centre(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    root = (centred.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()
    return (centred / root * w[0] + b) * root + centred


def activation(name):
    return lambda x, w, b: ACTIVATIONS[name](x)


CASES = {
    "layer norm": (layer_norm, {"LayerNormalization"}),
    "rms norm": (rms_norm, {"SimplifiedLayerNormalization"}),
    "pieces that are read again": (shared_centre, {"LayerNormalization"}),
    "centred along another axis": (
        lambda *inputs: layer_norm(*inputs, axis=1),
        {"SimplifiedLayerNormalization"},
    ),
    "fourth powers": (lambda *inputs: layer_norm(*inputs, power=4), set()),
    "a scale for each token": (lambda x, w, b: rms_norm(x, w[None, :3], b), set()),
    **{name: (activation(name), {"Gelu"}) for name in ("gelu", "gelu_python", "gelu_new")},
    **{name: (activation(name), {"Gelu"}) for name in ("gelu_fast", "gelu_pytorch_tanh")},
    "another slope": (lambda x, w, b: 0.5 * x * (1 + torch.erf(x / 1.414)), set()),
    "another gate": (lambda x, w, b: 0.5 * x * (1 + torch.erf((x + b) / 2**0.5)), set()),
    "linear": (lambda x, w, b: functional.linear(x, w), {"FusedMatMul"}),
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def operators(model, variables=()):
    return [each.op_type for each in prepare(ir.from_proto(model), variables).graph]


@pytest.mark.parametrize(
    ("case", "exporter"),
    [(case, "torchscript") for case in CASES]
    + [(case, "dynamo") for case in ("layer norm", "rms norm", "gelu", "gelu_pytorch_tanh")],
)
def test_fusions_keep_values_and_gradients(case, exporter, tmp_path):
    function, fused = CASES[case]
    torch.manual_seed(0)
    shapes = {"x": (2, 3, 12), "w": (5, 12), "b": (12,)}
    inputs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    torch.onnx.export(
        Function(lambda x, w, b: function(x, w, b) + 0 * (w.sum() + b.sum())),
        tuple(inputs.values()),
        tmp_path / "model.onnx",
        input_names=list(inputs),
        output_names=["y"],
        dynamo=exporter == "dynamo",
        opset_version=18 if exporter == "dynamo" else 14,
    )
    model = ir.to_proto(ir.load(tmp_path / "model.onnx"))
    found = set(operators(model))
    assert found & FUSED == fused
    if fused and function is not shared_centre:
        assert not found & {"Sqrt", "Erf", "Tanh", "Transpose"}

    y = function(*inputs.values())
    dy = torch.randn_like(y)
    y.backward(dy)
    feeds = {name: each.detach().numpy() for name, each in inputs.items()}
    outputs, pullback = onnxtrain.vjp(model, feeds, wrt=list(inputs))
    assert relative_error(outputs["y"], y.detach()) < 1e-6
    for name, gradient in pullback({"y": dy.numpy()}).items():
        if inputs[name].grad is not None:
            assert relative_error(gradient, inputs[name].grad) < 1e-5, name


def gelu(dtype=np.float32, half=0.5):
    nodes = [
        *(node("Div", "x,root", "u"), node("Erf", "u", "e"), node("Add", "e,one", "gate")),
        *(node("Mul", "x,gate", "twice"), node("Mul", "twice,half")),
    ]
    numbers = {"root": 2**0.5, "one": 1, "half": half}
    weights = {name: np.array(number, dtype) for name, number in numbers.items()}
    return graphs.model(nodes, {"x": np.zeros(3, dtype)}, weights=weights)


def test_only_fixed_float32_constants_that_add_no_axis_are_fused():
    assert operators(gelu()) == ["Gelu"]
    for name in ("root", "one", "half"):
        assert "Gelu" not in operators(gelu(), [name])
    assert "Gelu" not in operators(gelu(np.float16))
    assert "Gelu" not in operators(gelu(half=[[0.5]]))


@pytest.mark.parametrize(
    ("perm", "wanted"), [((1, 0), ["Gemm"]), ((0, 1), ["Transpose", "MatMul"])]
)
def test_only_a_real_transpose_is_folded(perm, wanted):
    nodes = [node("Transpose", "w", "t", perm=perm), node("MatMul", "x,t")]
    square = np.ones((3, 3), np.float32)
    assert operators(graphs.model(nodes, {"x": square}, weights={"w": square})) == wanted


@pytest.mark.parametrize("axis", [1, 2])
def test_an_old_softmax_is_flattened_only_if_it_spans_several_axes(axis):
    x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    model = graphs.model([node("Softmax", "x", axis=axis)], {"x": x}, opset=11, shapes="static")
    assert ("Flatten" in operators(model)) == (axis == 1)
    outputs, _ = onnxtrain.vjp(model, {"x": x}, wrt=["x"])
    assert relative_error(outputs["y"], graphs.run(model, {"x": x})["y"]) < 1e-6
