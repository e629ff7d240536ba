"""However a file holds a network, it trains the same, and is exported valid at its own opset."""

import graphs
import numpy as np
import onnx
import pytest
import torch
from graphs import node
from onnx import helper, numpy_helper
from rule_cases.case import normal

import onnxtrain
from onnxtrain.graph.functions import NEWEST_OPSET

X, DY = normal(3, 12), normal(3, 4)
WEIGHTS = {"w": normal(12, 8) / 3, "b": normal(8), "v": normal(8, 4)}


def plain(opset=17):
    nodes = [
        node("Gemm", "x,w,b", "h", name="/hidden/Gemm"),
        node("Tanh", "h", "t"),
        node("MatMul", "t,v", "z", name="/head/MatMul"),
        node("Softmax", "z", axis=1),
    ]
    model = graphs.model(nodes, {"x": X}, weights=WEIGHTS, opset=opset)
    model.graph.output[0].CopyFrom(declared("y", [None, 4]))
    model.ir_version = max(4, helper.find_min_ir_version_for(model.opset_import))
    return model


def declared(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def with_nodes(model, nodes):
    nodes = [onnx.NodeProto.FromString(each.SerializeToString()) for each in nodes]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def constant_nodes(opset=17):
    model = plain(opset)
    stored = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        for name, array in WEIGHTS.items()
    ]
    del model.graph.initializer[:]
    return with_nodes(model, [*stored, *model.graph.node])


def listed_as_inputs(opset=17):
    model = plain(opset)
    model.graph.input.extend(declared(name, array.shape) for name, array in WEIGHTS.items())
    return model


def third_ir_version(model):
    model.ir_version = 3
    return model


def out_of_order():
    model = plain()
    return with_nodes(model, model.graph.node[::-1])


def spelled_domain():
    model = plain(11)
    model.opset_import[0].domain = "ai.onnx"
    return model


def in_function(model, name, inputs):
    """The whole graph becomes one call."""
    model.opset_import.append(helper.make_opsetid(name, 1))
    body = helper.make_function(name, "Net", inputs, ["y"], model.graph.node, model.opset_import)
    model.functions.append(body)
    model.ir_version = max(model.ir_version, 8)
    return with_nodes(model, [node(f"{name}.Net", ",".join(inputs))])


def nested_functions():
    names = ["x", *WEIGHTS]
    return in_function(in_function(plain(12), "inner", names), "outer", names)


def inside_a_branch():
    model = constant_nodes()
    model.graph.node[-1].output[0] = "taken"
    taken = helper.make_graph(model.graph.node, "taken", [], [declared("taken", [None, 4])])
    zeros = [node("Constant", "", "zeros", value=numpy_helper.from_array(0 * DY))]
    del zeros[0].input[:]
    other = helper.make_graph(zeros, "other", [], [declared("zeros", [None, 4])])
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "always"))
    return with_nodes(model, [node("If", "always", then_branch=taken, else_branch=other)])


FORMS = {
    **{f"opset {opset}": plain(opset) for opset in (*range(7, 22, 2), 22, 25, NEWEST_OPSET)},
    "constant nodes": constant_nodes(),
    "listed as inputs": listed_as_inputs(),
    "IR 3": third_ir_version(listed_as_inputs(7)),
    "IR 3 with constant nodes": third_ir_version(constant_nodes(8)),
    "out of order": out_of_order(),
    "ai.onnx": spelled_domain(),
    "nested functions": nested_functions(),
    "constants of a function": in_function(constant_nodes(), "local", ["x"]),
    "constants of a branch": inside_a_branch(),
}


def standard_opset(model):
    return [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]


def assert_exports_what_it_computes(module, source, path):
    onnxtrain.AdamW(module, lr=0.1).step()
    module.export(path)
    onnx.checker.check_model(path, full_check=True)
    assert standard_opset(onnx.load(path)) == standard_opset(source)
    exported = graphs.run(path, {"x": X})["y"]
    assert graphs.relative_error(exported, module.forward({"x": X})[0]["y"]) < 1e-5
    assert graphs.relative_error(exported, graphs.run(source, {"x": X})["y"]) > 1e-3


@pytest.mark.parametrize("form", FORMS)
def test_every_weight_trains(form, tmp_path):
    w, b, v = tensors = [torch.tensor(array, requires_grad=True) for array in WEIGHTS.values()]
    ((torch.tensor(X) @ w + b).tanh() @ v).softmax(1).backward(torch.tensor(DY))
    module = onnxtrain.Module(FORMS[form])
    assert module.input_names == ["x"]
    module.backward(module.forward({"x": X})[1], {"y": DY})
    by_shape = {gradient.shape: gradient for gradient in module.gradients.values()}
    for tensor in tensors:
        assert graphs.relative_error(by_shape[tensor.shape], tensor.grad) < 1e-5
    assert_exports_what_it_computes(module, FORMS[form], tmp_path / "model.onnx")


@pytest.mark.parametrize("form", [form for form in FORMS if "branch" not in form])
def test_adapters_train(form, tmp_path):
    module = onnxtrain.Module(FORMS[form], lora=onnxtrain.LoRA(rank=2))
    module.backward(module.forward({"x": X})[1], {"y": DY})
    assert_exports_what_it_computes(module, FORMS[form], tmp_path / "model.onnx")


def test_a_graph_with_a_cycle_is_refused():
    model = graphs.model([node("Add", "x,y", "h"), node("Neg", "h")], {"x": X})
    with pytest.raises(onnxtrain.OnnxTrainError, match="not a valid graph"):
        onnxtrain.vjp(model, {"x": X}, "x")
