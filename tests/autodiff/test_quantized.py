"""Files that the runtime's own quantizers write, against the float model that they came from."""

import copy

import graphs
import numpy as np
import onnx
import pytest
from graphs import MICROSOFT, node
from onnx import numpy_helper
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions, quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import onnxtrain

random = np.random.default_rng(0)
LORA = onnxtrain.LoRA(rank=2, alpha=4)


def normal(*shape):
    return random.normal(0, 0.3, shape).astype(np.float32)


def finished(nodes, inputs, weights):
    model = graphs.model(nodes, inputs, weights=weights, opset=21)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


TOKENS = {"ids": random.integers(0, 5, (3, 5))}
ENCODER = finished(
    [
        node("Gather", "embed.weight,ids", "e", name="/embed/Gather"),
        node("Add", "e,shift", "x"),
        node("MatMul", "x,onnx::MatMul_1", "u", name="/block/up/MatMul"),
        node("MatMul", "x,onnx::MatMul_2", "g", name="/block/gate/MatMul"),
        node("Add", "g,block.gate.bias", "b"),
        node("Tanh", "b", "t"),
        node("Mul", "u,t", "h"),
        node("MatMul", "h,onnx::MatMul_3", "d", name="/block/down/MatMul"),
        node("MatMul", "d,head.weight", "o", name="head"),
        node("Add", "o,x"),
    ],
    TOKENS,
    {
        "embed.weight": normal(64, 16),
        "shift": normal(16),
        "onnx::MatMul_1": normal(16, 32),
        "onnx::MatMul_2": normal(16, 32),
        "block.gate.bias": normal(32),
        "onnx::MatMul_3": normal(32, 16),
        "head.weight": normal(16, 16),
    },
)
IMAGES = {"x": normal(2, 3, 6, 6)}
CONVOLUTIONS = finished(
    [
        node("Conv", "x,a.weight,a.bias", "a", name="a", pads=[1] * 4),
        node("Tanh", "a", "t"),
        node("Conv", "t,b.weight", name="b", strides=[2, 2]),
    ],
    IMAGES,
    {"a.weight": normal(4, 3, 3, 3), "a.bias": normal(4), "b.weight": normal(2, 4, 2, 2)},
)


def dynamic(model, path, **options):
    quantization.quantize_dynamic(model, path, reduce_range=True, **options)


def fused(model, path):
    dynamic(model, path.with_name("plain.onnx"), per_channel=True)
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    InferenceSession(path.with_name("plain.onnx"), options)


def static(model, path):
    # A wider range than the tests use, so that none of their values saturates.
    tokens, images = [{"ids": np.arange(64)[None]}], [{"x": IMAGES["x"] * k} for k in (1.5, -1.5)]

    class Calibration(quantization.CalibrationDataReader):
        batches = iter(tokens if onnx.load(model).graph.input[0].name == "ids" else images)

        def get_next(self):
            return next(self.batches, None)

    options = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gather", "Conv"]}
    quantization.quantize_static(model, path, Calibration(), reduce_range=True, **options)


FORMS = {
    "dynamic": (dynamic, {"MatMulInteger"}),
    "per channel": (lambda *files: dynamic(*files, per_channel=True), {"MatMulInteger"}),
    "fused": (fused, {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}),
    "QDQ": (static, {"QuantizeLinear"}),
}


def quantized(quantize, model, folder):
    onnx.save(model, folder / "float.onnx")
    quantize(folder / "float.onnx", folder / "quantized.onnx")
    return onnx.load(folder / "quantized.onnx")


@pytest.fixture(scope="module", params=FORMS)
def encoder(request, tmp_path_factory):
    quantize, operators = FORMS[request.param]
    model = quantized(quantize, ENCODER, tmp_path_factory.mktemp("quantized"))
    assert operators <= {each.op_type for each in model.graph.node}
    return model


def stepped(module, inputs=TOKENS):
    """The output, after a backward pass with LoRA's matrices away from zero."""
    draw = np.random.default_rng(1).normal
    for name in sorted(name for name in module.parameters if "lora" in name):
        module.parameters[name][...] = draw(0, 0.1, module.parameters[name].shape)
    outputs, saved = module.forward(inputs)
    module.backward(saved, {"y": draw(size=outputs["y"].shape)})
    return outputs["y"]


def assert_near(gradients, expected):
    """Within what rounding to seven or eight bits explains."""
    assert set(gradients) == set(expected)
    for name, gradient in gradients.items():
        assert graphs.relative_error(gradient, expected[name]) < 0.08, name


def test_vjp_has_the_stock_outputs_and_the_float_gradients(encoder):
    dy, wrt = {"y": normal(3, 5, 16)}, ["shift", "block.gate.bias"]
    outputs, pullback = onnxtrain.vjp(encoder, TOKENS, wrt)
    assert graphs.relative_error(outputs["y"], graphs.run(encoder, TOKENS)["y"]) < 1e-5
    assert_near(pullback(dy), onnxtrain.vjp(ENCODER, TOKENS, wrt)[1](dy))


def test_saved_passes_run_on_the_stock_runtime(encoder, tmp_path):
    onnxtrain.differentiate(encoder, "shift").save(tmp_path)
    outputs, pullback = onnxtrain.vjp(encoder, TOKENS, "shift")
    options = SessionOptions()  # By default a dequantized product rounds its activations again.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    forward, backward = (
        InferenceSession(tmp_path / name, options) for name in ("forward.onnx", "backward.onnx")
    )
    values = graphs.run(forward, TOKENS) | {"y.grad": normal(3, 5, 16)}
    found = graphs.run(backward, {each.name: values[each.name] for each in backward.get_inputs()})
    assert graphs.relative_error(values["y"], outputs["y"]) < 1e-5
    expected = pullback({"y": values["y.grad"]})["shift"]
    assert graphs.relative_error(found["shift.grad"], expected) < 1e-4


def test_scales_are_not_weights(encoder):
    assert set(onnxtrain.Module(encoder).parameters) == {"shift", "block.gate.bias"}


def test_lora_trains_beside_the_integers_and_leaves_them_as_they_were(encoder, tmp_path):
    module, exact = (onnxtrain.Module(model, lora=LORA) for model in (encoder, ENCODER))
    y, _ = stepped(module), stepped(exact)
    assert_near(module.gradients, exact.gradients)
    module.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    assert graphs.relative_error(graphs.run(tuned, TOKENS)["y"], y) < 1e-5
    kept = {tensor.name: numpy_helper.to_array(tensor) for tensor in tuned.graph.initializer}
    for tensor in encoder.graph.initializer:
        np.testing.assert_array_equal(kept[tensor.name], numpy_helper.to_array(tensor), strict=True)


def test_naming_a_packed_weight_trains_it_in_float(encoder, tmp_path):
    names = ["embed", "up", "gate.weight", "head"]
    with pytest.warns(UserWarning, match="4 quantized weights into float ones"):
        module = onnxtrain.Module(encoder, trainable=names)
    exact = onnxtrain.Module(ENCODER, trainable=names)
    y, _ = stepped(module), stepped(exact)
    assert_near(module.gradients, exact.gradients)
    module.export(tmp_path / "tuned.onnx")
    assert graphs.relative_error(graphs.run(tmp_path / "tuned.onnx", TOKENS)["y"], y) < 1e-5


def test_integer_convolutions_pass_gradients_and_unpack(tmp_path):
    model = quantized(
        lambda *files: dynamic(*files, weight_type=quantization.QuantType.QUInt8),
        CONVOLUTIONS,
        tmp_path,
    )
    assert [each.op_type for each in model.graph.node].count("ConvInteger") == 2
    dy, wrt = {"y": normal(2, 2, 3, 3)}, ["x", "a.bias"]
    outputs, pullback = onnxtrain.vjp(model, IMAGES, wrt)
    assert graphs.relative_error(outputs["y"], graphs.run(model, IMAGES)["y"]) < 1e-5
    assert_near(pullback(dy), onnxtrain.vjp(CONVOLUTIONS, IMAGES, wrt)[1](dy))
    with pytest.warns(UserWarning, match="2 quantized weights"):
        module = onnxtrain.Module(model, trainable="all")
    exact = onnxtrain.Module(CONVOLUTIONS)
    stepped(module, IMAGES), stepped(exact, IMAGES)
    assert_near(module.gradients, exact.gradients)


def test_qdq_convolutions_unpack_with_their_integer_biases(tmp_path):
    with pytest.warns(UserWarning, match="3 quantized weights"):
        module = onnxtrain.Module(quantized(static, CONVOLUTIONS, tmp_path), trainable="all")
    exact = onnxtrain.Module(CONVOLUTIONS)
    y, _ = stepped(module, IMAGES), stepped(exact, IMAGES)
    assert_near(module.gradients, exact.gradients)
    module.export(tmp_path / "tuned.onnx")
    # The runtime's optimizer quantizes a float weight between quantized activations again.
    stock = InferenceSession(
        tmp_path / "tuned.onnx", disabled_optimizers=["WeightBiasQuantization"]
    )
    assert graphs.relative_error(graphs.run(stock, IMAGES)["y"], y) < 1e-5


def test_a_product_of_two_quantized_activations(tmp_path):
    inputs = {"a": normal(2, 3, 8), "b": normal(2, 8, 4)}
    exact = finished([node("MatMul", "a,b", name="product")], inputs, {})
    options = {"extra_options": {"MatMulConstBOnly": False}}
    model = quantized(lambda *files: dynamic(*files, **options), exact, tmp_path)
    assert "MatMulInteger" in {each.op_type for each in model.graph.node}
    dy = {"y": normal(2, 3, 4)}
    assert_near(*(onnxtrain.vjp(each, inputs, list(inputs))[1](dy) for each in (model, exact)))


def test_a_float_weight_behind_a_quantizer_trains_unless_it_saturates():
    x, w = {"x": normal(4, 2)}, np.array([[0.52, -20], [20, -1.04]], np.float32)
    nodes = [
        node("QuantizeLinear", "w,scale,zero", "q"),
        node("Cast", "q", "same", to=onnx.TensorProto.INT8),
        node("DequantizeLinear", "same,equal,zero", "rounded"),
        node("MatMul", "x,rounded"),
    ]
    weights = {"w": w, "scale": np.float32(0.1), "equal": np.float32(0.1), "zero": np.int8(0)}
    module = onnxtrain.Module(finished(nodes, x, weights))
    (outputs, saved), dy = module.forward(x), normal(4, 2)
    module.backward(saved, {"y": dy})
    assert graphs.relative_error(outputs["y"], x["x"] @ [[0.5, -12.8], [12.7, -1]]) < 1e-6
    assert graphs.relative_error(module.gradients["w"], x["x"].T @ dy * np.eye(2)) < 1e-6


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_bnb4_takes_lora_and_unpacks_to_the_same_function(kind, tmp_path):
    quantizer = MatMulBnb4Quantizer(copy.deepcopy(ENCODER), kind, block_size=16)
    quantizer.process()
    model = quantizer.model.model
    with pytest.warns(UserWarning, match="4 quantized weights"):
        onnxtrain.Module(model, trainable="all").export(tmp_path / "float.onnx")
    outputs = [graphs.run(each, TOKENS)["y"] for each in (model, tmp_path / "float.onnx")]
    assert graphs.relative_error(*outputs) < 1e-5

    module, exact = (onnxtrain.Module(each, lora=LORA) for each in (model, tmp_path / "float.onnx"))
    y, _ = stepped(module), stepped(exact)
    assert len(module.gradients) == 8
    for name, gradient in exact.gradients.items():
        assert graphs.relative_error(module.gradients[name], gradient) < 1e-5
    module.export(tmp_path / "tuned.onnx")
    assert graphs.relative_error(graphs.run(tmp_path / "tuned.onnx", TOKENS)["y"], y) < 1e-5


@pytest.mark.parametrize(
    "enter", [onnxtrain.vjp, lambda model, _, wrt: onnxtrain.differentiate(model, wrt)]
)
@pytest.mark.parametrize(
    ("nodes", "blocker"),
    [
        (
            [
                node("DynamicQuantizeLinear", "x", "q,s,z"),
                node("MatMulInteger", "q,levels,z", "i"),
                node("Cast", "i", "f", to=1),
            ],
            "MatMulInteger",
        ),
        (
            [
                node("DynamicQuantizeLinear", "x", "q,s,z"),
                node(f"{MICROSOFT}.MatMulIntegerToFloat", "q,levels,scale,scale,z", "f"),
            ],
            "MatMulIntegerToFloat",
        ),
        (
            [
                node("QuantizeLinear", "x,scale", "q"),
                node("Transpose", "q", "t"),
                node("DequantizeLinear", "t,other", "f"),
            ],
            "QuantizeLinear",
        ),
        (
            [node("QuantizeLinear", "x,scale", "q"), node("DequantizeLinear", "q,other", "f")],
            "QuantizeLinear",
        ),
    ],
)
def test_an_integer_path_that_is_not_recognised_is_an_error(enter, nodes, blocker):
    x = {"x": normal(3, 3)}
    weights = {"levels": np.eye(3, dtype=np.int8), "scale": np.float32(0.1), "other": np.float32(2)}
    with pytest.raises(onnxtrain.GradientError, match=f"[ .]{blocker} has no gradient rule"):
        enter(finished([*nodes, node("Add", "f,x")], x, weights), x, "x")
