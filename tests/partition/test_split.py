"""Cutting a model into stages, training each alone, and joining them."""

import json

import chains
import graphs
import numpy as np
import onnx
import pytest
import vision_models
from graphs import node, relative_error
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic

import onnxtrain
from onnxtrain import LoRA, Module, OnnxTrainError
from onnxtrain.graph import stage_record
from tests.autodiff.test_properties import random_graphs
from tests.tasks.test_classify import export

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(3, 300, (3, 7))
MASK = (np.arange(7) < np.array([[7], [2], [5]])).astype(np.int64)
pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter's, and quantized weights'.


def decoder_inputs(path):
    inputs = {"input_ids": IDS, "attention_mask": MASK}
    for value in onnx.load(path, load_external_data=False).graph.input:
        if value.name.startswith("past"):
            inputs[value.name] = np.zeros((3, 2, 0, 16), np.float32)
    return inputs


@pytest.fixture(scope="module")
def cases(built, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    export(folder)
    quantize_dynamic(folder / "model.onnx", folder / "int8.onnx")
    tokens = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": 0 * IDS}
    int4, fp32, qwen = (built(*each) / "model.onnx" for each in ((), ("llama", "fp32"), ("qwen2",)))
    long = built("phi3-long") / "model.onnx"
    lora = {"lora": LoRA(rank=2)}
    return {
        "encoder": (folder / "model.onnx", tokens, {}),
        "int8 encoder": (folder / "int8.onnx", tokens, lora),
        "int4": (int4, decoder_inputs(int4), lora),
        "two targets": (qwen, decoder_inputs(qwen), {"lora": LoRA(targets=["v_proj", "up_proj"])}),
        "last layer": (int4, decoder_inputs(int4), {"trainable": "last:1"}),
        "tied": (fp32, decoder_inputs(fp32), {}),
        "rotary branch": (long, decoder_inputs(long), lora),
    }


def assert_whole_gradients(model, stages, inputs, options):
    whole, modules = Module(model, **options), [Module(stage, **options) for stage in stages]
    chains.fill_adapters([whole, *modules])
    # Two batches are in flight, and come back in the other order.
    batches = [inputs, {name: array[1:] for name, array in inputs.items()}]
    flights = [chains.forward(modules, batch) for batch in batches]
    for batch, (outputs, passes) in zip(batches[::-1], flights[::-1], strict=True):
        expected, saved = whole.forward(batch)
        first = whole.output_names[0]
        assert max(relative_error(outputs[name], expected[name]) for name in expected) < 1e-5
        dy = {first: RANDOM.normal(size=expected[first].shape)}
        whole.backward(saved, dy)
        chains.backward(modules, passes, dy)
    assert max(chains.errors(chains.gradients(modules), whole.gradients).values()) < 1e-5
    return whole, modules


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize(
    "case",
    ["encoder", "int8 encoder", "int4", "two targets", "last layer", "tied", "rotary branch"],
)
def test_stages_train_as_the_whole_does_and_join(case, count, cases, tmp_path, request):
    if case == "encoder":  # See the next test.
        request.getfixturevalue("without_kernels")
    path, inputs, options = cases[case]
    stages = onnxtrain.split(path, count)
    assert len(stages) == count
    whole, modules = assert_whole_gradients(path, stages, inputs, options)
    assert sum(len(module.parameters) for module in modules) == len(whole.parameters)
    for index, module in enumerate([whole, *modules]):
        onnxtrain.SGD(module, 1e-3).step()
        module.export(tmp_path / f"{index}.onnx")
    joined = onnxtrain.join(tmp_path / f"{index}.onnx" for index in range(count, 0, -1))
    assert b"onnxtrain" not in joined.SerializeToString()
    trained = onnx.load(tmp_path / "0.onnx")
    for side in ("input", "output"):
        ours, theirs = ([v.name for v in getattr(m.graph, side)] for m in (joined, trained))
        assert ours == theirs
    # Not on the stock runtime, whose rounding of activations would magnify any difference.
    ours, theirs = (Module(m, trainable=[]).forward(inputs)[0] for m in (joined, trained))
    assert max(relative_error(ours[name], theirs[name]) for name in theirs) < 1e-4
    assert graphs.run(joined, inputs).keys() == theirs.keys()


@pytest.mark.parametrize("count", [2, 3, 5])
def test_stages_agree_with_a_whole_whose_attention_is_one_kernel(count, cases):
    """A key's bias has a gradient of zero, and the two sides leave different rounding in it."""
    path, inputs, _ = cases["encoder"]
    options = {"trainable": ["all", "!key.bias"]}
    assert_whole_gradients(path, onnxtrain.split(path, count), inputs, options)


def test_each_stage_has_only_its_own_weights_and_runs_on_the_stock_runtime(cases):
    path, inputs, _ = cases["tied"]
    stages, values = onnxtrain.split(path, 3), dict(inputs)
    for stage in stages:
        values |= graphs.run(stage, {value.name: values[value.name] for value in stage.graph.input})
    assert relative_error(values["logits"], graphs.run(path, inputs)["logits"]) < 1e-5
    stored = [each.name for stage in stages for each in stage.graph.initializer]
    weights = [name for name in stored if "weight" in name]
    assert len(weights) == len(set(weights)) > 10


def test_copies_of_a_tied_weight_are_announced_and_must_stay_equal(cases, tmp_path):
    path, inputs, _ = cases["tied"]
    stages = onnxtrain.split(path, 2, tied="copy")
    with pytest.warns(UserWarning, match="Another stage has a copy"):
        _, modules = assert_whole_gradients(path, stages, inputs, {})
    for index, module in enumerate(modules):
        onnxtrain.SGD(module, 1e-3).step()
        module.export(tmp_path / f"{index}.onnx")
    with pytest.raises(OnnxTrainError, match="different values"):
        onnxtrain.join(tmp_path.glob("*.onnx"))


def skipping():
    """`a` skips two layers, and is an output too."""
    weights = {f"w{i}": RANDOM.normal(size=(4, 4)).astype(np.float32) for i in range(4)}
    nodes = [
        node("MatMul", "x,w0", "a"),
        node("MatMul", "a,w1", "b"),
        node("MatMul", "b,w2", "c"),
        node("Mul", "c,a", "d"),
        node("MatMul", "d,w3", "e"),
        node("Add", "e,x"),
    ]
    inputs = {"x": RANDOM.normal(size=(3, 4)).astype(np.float32)}
    return graphs.model(nodes, inputs, "y,a", weights), inputs


@pytest.mark.parametrize("at", ["b", ["c", "a", "b"], ["d", "e"]])
def test_cuts_at_named_tensors_carry_skip_connections(at):
    model, inputs = skipping()
    before, stages = model.SerializeToString(), onnxtrain.split(model, at=at)
    assert len(stages) == len(at) + 1 and model.SerializeToString() == before
    assert_whole_gradients(model, stages, inputs, {})


def test_a_convolutional_network_keeps_its_statistics(tmp_path):
    network = vision_models.seeded(vision_models.MobileNetBlock)
    path, _ = vision_models.export(network, tmp_path, dynamo=False)
    inputs = {"x": RANDOM.normal(size=(4, 3, 16, 16)).astype(np.float32)}
    whole, modules = assert_whole_gradients(path, onnxtrain.split(path, 3), inputs, {})
    assert sorted(n for module in modules for n in module.buffers) == sorted(whole.buffers)


def test_stages_cost_alike():
    model, _ = graphs.mlp(sizes=(64, *[64] * 8, 256, 64))
    sizes = [sum(p.size for p in Module(s).parameters.values()) for s in onnxtrain.split(model, 2)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.05)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(graph=random_graphs(), count=st.integers(2, 4))
def test_joining_undoes_splitting(graph, count):
    model = graph.model("dynamic")
    try:
        expected = graphs.run(model, graph.inputs)
        stages = onnxtrain.split(model, count)
    except Exception as error:
        assume("onnxruntime" not in type(error).__module__ and "room for" not in str(error))
        raise
    assume(all(value.numel() for value in graph.values.values()))
    values = dict(graph.inputs)
    for stage in stages:
        values |= graphs.run(stage, {value.name: values[value.name] for value in stage.graph.input})
    for found in (values, graphs.run(onnxtrain.join(stages), graph.inputs)):
        for name, output in expected.items():
            np.testing.assert_allclose(found[name], output, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either the number of stages"),
        ({"stages": 2, "at": "b"}, "either the number of stages"),
        ({"stages": 0}, "1 or more"),
        ({"stages": 9}, "room for at most 6"),
        ({"at": "w1"}, 'computes no tensor "w1"'),
        ({"at": "y"}, "leaves a stage empty"),
        ({"stages": 2, "tied": "share"}, '"send" or "copy"'),
    ],
)
def test_a_bad_split_says_what_to_do(arguments, message):
    with pytest.raises(OnnxTrainError, match=message):
        onnxtrain.split(skipping()[0], **arguments)


def test_a_cut_inside_a_quantized_product_names_a_better_one(cases):
    path = cases["int8 encoder"][0]
    inside = next(n for n in onnx.load(path).graph.node if n.op_type == "MatMulInteger").output[0]
    with pytest.raises(OnnxTrainError, match="instead") as refusal:
        onnxtrain.split(path, at=inside)
    assert len(onnxtrain.split(path, at=str(refusal.value).split('"')[-2])) == 2


def test_only_a_whole_split_joins():
    model, _ = skipping()
    three, two = onnxtrain.split(model, 3), onnxtrain.split(model, 2)
    for stages, message in [
        (three[:2], "stages 0 to 2, and these are 0, 1"),
        ([three[0], two[1]], "not the stages of one split"),
        ([model], "is not a stage"),
        ([], "not the stages of one split"),
    ]:
        with pytest.raises(OnnxTrainError, match=message):
            onnxtrain.join(stages)
    with pytest.raises(OnnxTrainError, match="a stage already"):
        onnxtrain.split(two[0], 2)
    (record,) = [each for each in two[0].metadata_props if each.key == stage_record.KEY]
    for text, message in [(json.dumps({"format_version": 9}), "Upgrade"), ("[", "damaged")]:
        record.value = text
        with pytest.raises(OnnxTrainError, match=message):
            Module(two[0])
