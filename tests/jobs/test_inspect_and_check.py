"""The inspect and check commands."""

import json

import graphs
import numpy as np
import onnx
import pytest
from graphs import MICROSOFT, node
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from rule_cases.case import normal

import onnxtrain

RULE = """
import onnxtrain

@onnxtrain.register_gradient("com.microsoft.Inverse")
def inverse(node, dy):
    flipped = node.outputs[0].op("Transpose")
    return [{} * (flipped @ dy @ flipped)]
"""


@pytest.fixture
def inverting(tmp_path):
    nodes = [
        node("MatMul", "x,onnx::MatMul_7", "a", name="/first/MatMul"),
        node(f"{MICROSOFT}.Inverse", "a", "b", name="invert"),
        node("MatMul", "b,onnx::MatMul_8", name="/second/MatMul"),
    ]
    x, first, second = (normal(3, 3) + 4 * np.eye(3, dtype=np.float32) for _ in range(3))
    weights = {"onnx::MatMul_7": first, "onnx::MatMul_8": second}
    onnx.save(
        graphs.model(nodes, {"x": x}, weights=weights, shapes="static"), tmp_path / "model.onnx"
    )
    np.savez(tmp_path / "inputs.npz", x=x)
    return tmp_path / "model.onnx"


def test_inspect_names_weights_and_what_blocks_them(inverting, cli):
    found = json.loads(cli("inspect", inverting, "--json").out)
    trainable = {weight["name"]: weight["trainable"] for weight in found["weights"]}
    assert trainable == {"first.weight": False, "second.weight": True}
    assert (
        'com.microsoft.Inverse has no gradient rule: node "invert"' in cli("inspect", inverting).out
    )


@pytest.mark.parametrize("packed", [False, True])
def test_weights_before_a_rounding_are_named_and_can_be_left_out(packed, cli, tmp_path):
    nodes = [
        node("MatMul", "x,length.weight", "a"),
        node("Less", "a,x", "below"),
        node("Ceil", "a", "b"),
        node("Where", "below,b,x", "c"),
        node("MatMul", "c,voice.weight"),
    ]
    weights = {"length.weight": normal(32, 32), "voice.weight": normal(32, 3)}
    model = graphs.model(nodes, {"x": normal(2, 32)}, weights=weights, shapes="static")
    if packed:
        (quantizer := MatMulNBitsQuantizer(model, block_size=32)).process()
        model = quantizer.model.model
    onnx.save(model, path := tmp_path / "model.onnx")
    found = json.loads(cli("inspect", path, "--json").out)["weights"]
    assert [(each["trainable"], each["lora"]) for each in found] == [(False, False), (True, True)]
    checked = cli("check", path)
    assert "left out: length.weight" in checked.err and "0 wrong, 0 that" in checked.out
    if not packed:
        with pytest.raises(onnxtrain.GradientError, match="cut off by Ceil"):
            onnxtrain.Module(path)
        with pytest.raises(onnxtrain.OnnxTrainError, match="leaves out nothing"):
            onnxtrain.Module(path, trainable="!length")
        assert [*onnxtrain.Module(path, trainable=["all", "!length"]).parameters] == [
            "voice.weight"
        ]


def test_inspect_says_which_tensors_count_as_constants(cli, tmp_path):
    stored = {"mean": normal(3), "w": normal(3, 2)}
    nodes = [node("Sub", "x,mean", "h"), node("MatMul", "h,w")]
    onnx.save(graphs.model(nodes, {"x": normal(1, 3)}, weights=stored), tmp_path / "model.onnx")
    assert "named exactly\n  mean  a statistic" in cli("inspect", tmp_path / "model.onnx").out


def test_inspect_shows_packed_layers_once_for_all_blocks(built, cli):
    lines = [" ".join(line.split()) for line in cli("inspect", built()).out.splitlines()]
    assert (
        "model.layers.{0,1}.mlp.up_proj.weight [96, 64] MatMulNBits train as float, LoRA" in lines
    )
    assert lines[-1] == "Blockers: none"


@pytest.mark.parametrize(("factor", "verdict"), [(-1, "right"), (-1.002, "WRONG"), (0, "WRONG")])
def test_check_judges_a_users_rule(factor, verdict, inverting, cli, tmp_path):
    (tmp_path / "rules.py").write_text(RULE.format(factor))
    arguments = ["check", inverting, "--inputs", tmp_path / "inputs.npz", "--json"]
    result = cli("--rules", tmp_path / "rules.py", *arguments, fails=verdict != "right")
    assert [each["verdict"] for each in json.loads(result.out)["gradients"]] == [verdict, "right"]


def test_check_takes_an_output_whose_size_depends_on_the_weights(cli, tmp_path):
    nodes = [node("Mul", "x,w", "a"), node("Less", "a,x", "keep"), node("Compress", "a,keep")]
    x, w = np.ones(4, np.float32), np.array([0.1, 0.9, 1.1, 2], np.float32)
    onnx.save(graphs.model(nodes, {"x": x}, weights={"w": w}, shapes="static"), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=x)
    assert "1 right" in cli("check", tmp_path / "m.onnx", "--inputs", tmp_path / "x.npz").out


@pytest.mark.slow
@pytest.mark.parametrize("form", ["int4 decoder", "int8", "no weights"])
def test_check_makes_up_inputs(form, built, cli, tmp_path):
    path, x = tmp_path / "model.onnx", normal(2, 5)
    if form == "int4 decoder":
        path = built("gemma2")
    elif form == "int8":
        nodes = [node("Add", "x,b", "h"), node("MatMul", "h,w", "g"), node("Tanh", "g")]
        weights = {"b": normal(5), "w": normal(5, 4) / 2}
        quantize_dynamic(graphs.model(nodes, {"x": x}, weights=weights, shapes="static"), path)
    else:
        onnx.save(graphs.model([node("Softmax", "x")], {"x": x}), path)
    result = json.loads(cli("check", path, "--json").out)
    assert {each["verdict"] for each in result["gradients"]} == {"right"}
    assert result["forward_error"] < 0.1


def test_check_passes_a_right_gradient_at_a_kink(cli, tmp_path):
    nodes = [node("MatMul", "x,w", "h"), node("Add", "h,bias", "z"), node("Relu", "z")]
    x, w = normal(1, 4), normal(4, 6)
    bias = np.where(np.arange(6) < 3, 1e-6 - (x @ w)[0], 9).astype(np.float32)
    onnx.save(graphs.model(nodes, {"x": x}, weights={"w": w, "bias": bias}), tmp_path / "net.onnx")
    np.savez(tmp_path / "inputs.npz", x=x)
    assert "0 wrong" in cli("check", tmp_path / "net.onnx", "--inputs", tmp_path / "inputs.npz").out


def test_inspect_names_an_operator_that_hides_its_weights(cli, tmp_path):
    x, weights = np.ones((2, 3), np.uint8), {"w": np.ones((3, 3), np.uint8)}
    nodes = [node("MatMulInteger", "x,w")]
    onnx.save(graphs.model(nodes, {"x": x}, "y", weights), tmp_path / "a.onnx")
    shown = cli("inspect", tmp_path / "a.onnx").out
    assert "MatMulInteger has no gradient rule" in shown and "No weight of this model" in shown


def test_a_map_is_refused_by_its_operator():
    nodes = [node("Softmax", "x", "p"), node("ai.onnx.ml.ZipMap", "p", classlabels_int64s=[0, 1])]
    with pytest.raises(onnxtrain.OnnxTrainError, match=r"has a ZipMap.*zipmap"):
        onnxtrain.Module(graphs.model(nodes, {"x": normal(1, 2)}))
