"""Files in the QOperator format, as the runtime's own quantizer writes them."""

import functools
from contextlib import nullcontext

import graphs
import numpy as np
import onnx
import pytest
import torch
from graphs import node
from onnxruntime import quantization

import onnxtrain
from onnxtrain import jobs

SIGNED, UNSIGNED = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
FORMS = {
    "unsigned": {"activation_type": UNSIGNED, "weight_type": SIGNED},
    "by channel": {"activation_type": UNSIGNED, "weight_type": SIGNED, "per_channel": True},
    "signed": {"activation_type": SIGNED, "weight_type": SIGNED},
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def quantized(model, x, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter([{"x": x}]), None)

    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    options = FORMS["unsigned"] | options | {"quant_format": quantization.QuantFormat.QOperator}
    options["extra_options"] = {"ForceQuantizeNoInputCheck": True}
    options["reduce_range"] = True  # Without VNNI, the runtime's own sums overflow on 8 bits.
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), **options)
    return onnx.load(folder / "int8.onnx")


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def input_gradient(model, x):
    outputs, pullback = onnxtrain.vjp(model, {"x": x}, "x")
    return outputs["y"], pullback({"y": normal(*outputs["y"].shape, seed=1)})["x"]


def stripes(count, seed, turned=False):
    """Noisy images of stripes in four directions. `turned` gives each class the next one's."""
    random = np.random.default_rng(seed)
    labels = random.integers(4, size=count)
    angles = (labels + turned)[:, None, None] * np.pi / 4
    down, across = np.mgrid[:12, :12]
    waves = 1.3 * (down * np.sin(angles) + across * np.cos(angles))
    images = np.sin(waves + random.uniform(0, 6, (count, 1, 1)))[:, None]
    return (images + 0.5 * random.normal(size=(count, 3, 12, 12))).astype(np.float32), labels


@functools.cache
def convolutional_net():
    """Trained a little, by PyTorch, with a residual block and both kinds of pooling."""
    shapes = {"conv1": (8, 3, 3, 3), "conv2": (8, 8, 3, 3), "conv3": (16, 4, 3, 3), "fc": (4, 16)}
    w = {f"{n}.weight": normal(*s) / np.sqrt(np.prod(s[1:]), dtype="f") for n, s in shapes.items()}
    w |= {f"{name}.bias": normal(shape[0]) / 10 for name, shape in shapes.items()}
    w = {name: torch.tensor(array, requires_grad=True) for name, array in w.items()}

    def conv(name, x, **options):
        return torch.conv2d(x, w[f"{name}.weight"], w[f"{name}.bias"], padding=1, **options)

    optimizer = torch.optim.Adam(w.values(), 1e-2)
    for seed in range(60):
        x, labels = map(torch.tensor, stripes(32, seed))
        a = torch.max_pool2d(conv("conv1", x).relu(), 2)
        c = conv("conv3", (a + conv("conv2", a)).relu(), groups=2).relu().mean((2, 3))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(c @ w["fc.weight"].T + w["fc.bias"], labels).backward()
        optimizer.step()
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", "x,conv1.weight,conv1.bias", "a0", **same),
        node("Relu", "a0", "a1"),
        node("MaxPool", "a1", "a", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "a,conv2.weight,conv2.bias", "b0", **same),
        node("Add", "a,b0", "b1"),
        node("Relu", "b1", "b"),
        node("Conv", "b,conv3.weight,conv3.bias", "c0", group=2, **same),
        node("Relu", "c0", "c1"),
        node("GlobalAveragePool", "c1", "c2"),
        node("Flatten", "c2", "c"),
        node("Gemm", "c,fc.weight,fc.bias", transB=1),
    ]
    weights = {name: tensor.detach().numpy() for name, tensor in w.items()}
    return graphs.model(nodes, {"x": stripes(1, 0)[0]}, weights=weights, opset=17)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_follow_the_float_original(form, tmp_path):
    original, (x, labels) = convolutional_net(), stripes(64, 100)
    model = quantized(original, x, tmp_path, **FORMS[form])
    assert {"QLinearConv", "QGemm", "QLinearAdd"} <= {each.op_type for each in model.graph.node}
    stock = graphs.run(model, {"x": x})["y"]
    assert graphs.relative_error(input_gradient(model, x)[0], stock) < 5e-3
    found = []
    for each in (original, model):
        with pytest.warns(UserWarning, match="into float") if each is model else nullcontext():
            module = onnxtrain.Module(each, trainable="all", loss=onnxtrain.CrossEntropy())
        module.backward(module.forward({"x": x, "labels": (labels + 1) % 4})[1])
        found.append(module.gradients)
    assert found[0].keys() == found[1].keys()
    assert min(cosine(found[0][name], found[1][name]) for name in found[0]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("form", ["unsigned", "by channel"])
def test_lora_learns_another_task_and_ships(form, tmp_path):
    model = quantized(convolutional_net(), stripes(64, 100)[0], tmp_path, **FORMS[form])
    module = onnxtrain.Module(
        model, lora=onnxtrain.LoRA(rank=4, alpha=8), loss=onnxtrain.CrossEntropy()
    )
    assert {name.partition(".")[0] for name in module.parameters} == {
        "conv1",
        "conv2",
        "conv3",
        "fc",
    }
    batches = [dict(zip(("x", "labels"), stripes(32, n, True), strict=True)) for n in range(80)]
    onnxtrain.fit(module, batches, onnxtrain.AdamW(module, lr=1e-2))
    module.export(tmp_path / "tuned.onnx")
    x, labels = stripes(200, 500, turned=True)
    before, after = (graphs.run(each, {"x": x})["y"] for each in (model, tmp_path / "tuned.onnx"))
    assert (before.argmax(1) == labels).mean() < 0.3 and (after.argmax(1) == labels).mean() > 0.9
    assert graphs.relative_error(module.forward({"x": x, "labels": labels})[0]["y"], after) < 1e-2


def test_only_the_adapted_layers_leave_integer_arithmetic(tmp_path):
    x = stripes(16, 100)[0]
    model = quantized(convolutional_net(), x, tmp_path)
    onnxtrain.Module(model, lora=onnxtrain.LoRA(targets="fc")).export(tmp_path / "tuned.onnx")
    kinds = [each.op_type for each in onnx.load(tmp_path / "tuned.onnx").graph.node]
    assert kinds.count("QLinearConv") == 3 and "QGemm" not in kinds
    outputs = [graphs.run(each, {"x": x})["y"] for each in (model, tmp_path / "tuned.onnx")]
    assert graphs.relative_error(*outputs) < 5e-3
    found = jobs.inspect(tmp_path / "int8.onnx")
    assert not found["blockers"]
    assert {w["operator"] for w in found["weights"] if w["lora"]} == {"QLinearConv", "QGemm"}


def test_a_saturated_value_passes_no_gradient():
    """The output's range is 0 to 25.5, as if a ReLU had been folded into it."""
    nodes = [
        node("QuantizeLinear", "x,one,middle", "q"),
        node("QLinearMatMul", "q,one,middle,w,one,zero,tenth,zero", "r"),
        node("DequantizeLinear", "r,tenth,zero"),
    ]
    weights = {"w": np.uint8([[2]]), "one": np.float32(1), "tenth": np.float32(0.1)}
    weights |= {"zero": np.uint8(0), "middle": np.uint8(128)}
    x = np.float32([[-3], [1], [12], [13]])
    _, pullback = onnxtrain.vjp(
        graphs.model(nodes, {"x": x}, "y", weights, opset=17), {"x": x}, "x"
    )
    assert pullback({"y": np.ones_like(x)})["x"].ravel().tolist() == [0, 2, 2, 0]


KIN = {
    "QLinearSigmoid": [node("Sigmoid", "h")],
    "QLinearLeakyRelu": [node("LeakyRelu", "h", alpha=0.3)],
    "QLinearSoftmax": [node("Softmax", "h", axis=1)],
    "QLinearMul": [node("Mul", "h,x")],
    "QLinearConcat": [node("Concat", "h,x", axis=1)],
    "QLinearAveragePool": [node("AveragePool", "h", kernel_shape=[2, 2], strides=[2, 2])],
    "QLinearWhere": [node("Where", "mask,h,x")],
    "QLinearMatMul": [node("MatMul", "h,matrix", "m"), node("Add", "m,bias")],
    "Split": [node("Split", "h", "a,b", axis=1), node("Sub", "a,b")],
    "Pad": [node("Pad", "h,pads", "p"), node("Transpose", "p")],
    "Resize": [node("Resize", "h,,scales", mode="nearest")],
}


@pytest.mark.parametrize(
    ("operator", "opset"),
    [*((each, 17) for each in KIN), ("QLinearSoftmax", 11), ("QLinearMatMul", 11)],
)
def test_the_other_operators(operator, opset, tmp_path):
    x = normal(3, 2, 4, 4)
    weights = {"w": normal(2, 2, 1, 1), "matrix": normal(4, 5), "bias": normal(5)}
    weights |= {"mask": x > 0, "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 2])}
    weights["scales"] = np.float32([1, 1, 2, 2])
    nodes = [node("Conv", "x,w", "h"), *KIN[operator]]
    used = {name for each in nodes for name in each.input}
    weights = {name: array for name, array in weights.items() if name in used}
    original = graphs.model(nodes, {"x": x}, weights=weights, opset=opset, shapes="static")
    # Calibrated widely, since one saturated element of so few would show.
    model = quantized(original, 1.2 * x, tmp_path, per_channel=opset < 13)
    assert operator in {each.op_type for each in model.graph.node}
    y, dx = input_gradient(model, x)
    assert graphs.relative_error(y, graphs.run(model, {"x": x})["y"]) < 1e-2
    assert graphs.relative_error(dx, input_gradient(original, x)[1]) < 0.1
    onnxtrain.Module(model, lora=onnxtrain.LoRA(rank=1)).export(tmp_path / "tuned.onnx")
    assert graphs.relative_error(graphs.run(tmp_path / "tuned.onnx", {"x": x})["y"], y) < 1e-2
