"""Branches, loops and recurrent layers in whole models."""

import io

import graphs
import numpy as np
import onnx
import pytest
import torch
from graphs import MICROSOFT, node
from rule_cases import control, recurrent
from rule_cases.case import normal, reseed
from rule_cases.control import body

import onnxtrain
from onnxtrain.partition import stages

X = {"x": normal(3, 3)}


def repeated(*nodes, start="x", outputs="y", inner="next", **stored):
    """A loop of `count` steps, whose nodes make `next` from `h`."""
    going = node("Identity", "going", "going_")
    step = body("step,going,h", f"going_,{inner}", going, *nodes, **stored)
    return node("Loop", f"count,,{start}", outputs, body=step)


def looping(*nodes, outputs="y", count=3, **weights):
    weights = {"w": normal(3, 3), "count": np.int64(count), **weights}
    return graphs.model(list(nodes), X, outputs, weights)


def test_a_module_trains_a_weight_that_only_a_body_uses(tmp_path):
    w, k = normal(3, 3), normal(3, 3)
    steps = node("MatMul", "h,w", "m"), node("Mul", "m,k", "n"), node("Tanh", "n", "next")
    module = onnxtrain.Module(looping(repeated(*steps, k=k), w=w))
    assert list(module.parameters) == ["w", "k"]
    dy = normal(3, 3)
    module.backward(module.forward(X)[1], {"y": dy})
    h, weight = torch.tensor(X["x"]), torch.tensor(w, requires_grad=True)
    for _ in range(3):
        h = (h @ weight * torch.tensor(k)).tanh()
    h.backward(torch.tensor(dy))
    assert graphs.relative_error(module.gradients["w"], weight.grad) < 1e-5

    onnxtrain.AdamW(module, lr=0.1).step()
    module.export(tmp_path / "trained.onnx")
    trained = graphs.run(tmp_path / "trained.onnx", X)["y"]
    assert graphs.relative_error(trained, module.forward(X)[0]["y"]) < 1e-6
    assert graphs.relative_error(trained, h.detach()) > 1e-2


def test_stages_whose_bodies_capture_different_weights_are_not_confused(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)
    weights = {name: normal(3, 3) for name in "uvw"}
    loops = [
        repeated(node("MatMul", f"h,{name}", "next"), start=start, outputs=end)
        for name, start, end in zip("uvw", "xab", "aby", strict=True)
    ]
    _, pullback = onnxtrain.vjp(looping(*loops, count=2, **weights), X, list(weights))
    u, v, w = tensors = [torch.tensor(a, requires_grad=True) for a in weights.values()]
    dy = normal(3, 3)
    (torch.tensor(X["x"]) @ u @ u @ v @ v @ w @ w).backward(torch.tensor(dy))
    for actual, tensor in zip(pullback({"y": dy}).values(), tensors, strict=True):
        assert graphs.relative_error(actual, tensor.grad) < 1e-5


def test_a_loop_of_no_steps_passes_its_gradient_on():
    steps = node("MatMul", "h,w", "next"), node("Tanh", "next", "seen")
    model = looping(repeated(*steps, inner="next,seen", outputs="y,z"), outputs="y,z", count=0)
    outputs, pullback = onnxtrain.vjp(model, X, ["x", "w"])
    dy = normal(3, 3)
    gradients = pullback({"y": dy, "z": outputs["z"]})
    assert len(outputs["z"]) == 0
    np.testing.assert_array_equal(gradients["x"], dy)
    np.testing.assert_array_equal(gradients["w"], np.zeros((3, 3)))


def test_blockers_inside_bodies_are_listed_by_their_own_names():
    then = body("", "a", node(f"{MICROSOFT}.Inverse", "m", "a", name="invert"))
    other = body("", "b", node(f"{MICROSOFT}.Inverse", "m", "b"))
    choice = node("If", "going", "next", then_branch=then, else_branch=other)
    model = looping(repeated(node("MatMul", "h,w", "m"), choice))
    model.opset_import.add(domain=MICROSOFT, version=1)
    with pytest.raises(onnxtrain.GradientError) as caught:
        onnxtrain.vjp(model, X, "w")
    for part in ("Inverse has no gradient rule", 'node "invert"', 'the node that makes "b"'):
        assert part in str(caught.value)


def test_an_operator_in_a_body_needs_no_rule_unless_a_gradient_crosses_it():
    steps = node(f"{MICROSOFT}.Inverse", "w", "inverse"), node("MatMul", "h,inverse", "next")
    w, dy = normal(3, 3) + 3 * np.eye(3, dtype=np.float32), normal(3, 3)
    model = looping(repeated(*steps), count=1, w=w)
    model.opset_import.add(domain=MICROSOFT, version=1)
    _, pullback = onnxtrain.vjp(model, X, "x")
    assert graphs.relative_error(pullback({"y": dy})["x"], dy @ np.linalg.inv(w).T) < 1e-5


def test_a_weight_that_only_decides_when_to_stop_has_no_gradient():
    stop = node("ReduceSum", "w", "sum", keepdims=0), node("Less", "sum,sum", "going_")
    step = body("step,going,h", "going_,next", *stop, node("Tanh", "h", "next"))
    with pytest.raises(onnxtrain.GradientError, match="No gradient reaches w"):
        onnxtrain.vjp(looping(node("Loop", "count,,x", body=step)), X, "w")


def test_random_numbers_in_a_body_are_refused():
    steps = node("RandomNormalLike", "h", "noise", name="draw"), node("Mul", "h,noise", "next")
    model = looping(repeated(*steps))
    model.opset_import[0].version = 21
    with pytest.raises(onnxtrain.GradientError, match=r'random numbers.*node "draw"'):
        onnxtrain.vjp(model, X, "x")


def test_a_gradient_is_not_lost_in_quantized_numbers_that_leave_a_body():
    def quantizing(name):
        graph = body("", name, node("QuantizeLinear", "x,scale", name))
        graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        return graph

    model = looping(
        node("If", "yes", "q", then_branch=quantizing("a"), else_branch=quantizing("b")),
        node("DequantizeLinear", "q,scale", "f"),
        node("Add", "f,x"),
        yes=np.array(True),
        scale=np.float32(0.1),
    )
    with pytest.raises(onnxtrain.GradientError, match="cannot cross"):
        onnxtrain.vjp(model, X, "x")


@pytest.mark.parametrize("inside", [True, False], ids=["in a body", "outside"])
def test_rounding_is_crossed_by_sessions_and_by_saved_graphs(inside, tmp_path):
    def rounded_product(x, y):
        return [
            node("QuantizeLinear", f"{x},scale,zero", "q"),
            node("DequantizeLinear", "q,scale,zero", "f"),
            node("MatMul", "f,w", y),
        ]

    nodes = [repeated(*rounded_product("h", "next"))] if inside else rounded_product("x", "y")
    w, dy, scale = normal(3, 3), normal(3, 3), np.float32(0.1)
    model = looping(*nodes, count=1, w=w, scale=scale, zero=np.int8(0))
    expected = {"x": dy @ w.T, "w": (np.round(X["x"] / scale) * scale).T @ dy}
    direct = onnxtrain.vjp(model, X, list(expected))[1]({"y": dy})
    onnxtrain.differentiate(model, list(expected)).save(tmp_path)
    saved = graphs.run(tmp_path / "forward.onnx", X)
    backward = graphs.session(tmp_path / "backward.onnx")
    feeds = {each.name: (saved | {"y.grad": dy})[each.name] for each in backward.get_inputs()}
    from_files = graphs.run(backward, feeds)
    for name, gradient in expected.items():
        assert graphs.relative_error(direct[name], gradient) < 1e-5
        assert graphs.relative_error(from_files[f"{name}.grad"], gradient) < 1e-5


def test_a_sequence_stays_inside_one_stage(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)
    v, w, dy = normal(3, 3), normal(3, 3), normal(6, 3)
    nodes = [
        node("MatMul", "x,v", "a"),
        node("SequenceConstruct", "a", "one"),
        node("MatMul", "a,w", "b"),
        node("SequenceInsert", "one,b", "two"),
        node("ConcatFromSequence", "two", axis=0),
    ]
    _, pullback = onnxtrain.vjp(looping(*nodes, v=v, w=w), X, "v")
    assert (
        graphs.relative_error(pullback({"y": dy})["v"], X["x"].T @ (dy[:3] + dy[3:] @ w.T)) < 1e-5
    )


def test_a_sequence_that_is_an_output_takes_no_gradient():
    model = looping(node("Neg", "x"), node("SplitToSequence", "x", "parts"), outputs="y,parts")
    outputs, pullback = onnxtrain.vjp(model, X, "x")
    np.testing.assert_array_equal(pullback({"y": X["x"]})["x"], -X["x"])
    with pytest.raises(onnxtrain.GradientError, match="parts"):
        pullback({"parts": outputs["parts"]})


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        *((operator, {"clip": 0.5}) for operator in ("RNN", "GRU", "LSTM")),
        ("GRU", {"clip": 0.5, "linear_before_reset": 1}),
        ("LSTM", {"clip": 0.5, "input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("RNN", {"activations": ["Tanh", "LeakyRelu"], "activation_alpha": [0.1, 0.3]}),
        ("GRU", {"activations": ["HardSigmoid", "Elu", "Sigmoid", "LeakyRelu"]}),
        ("GRU", {"activations": ["Softsign", "Softplus", "Tanh", "Relu"]}),
        ("LSTM", {"activations": ["HardSigmoid", "Softplus", "Elu", "Tanh", "Relu", "Softsign"]}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "ScaledTanh", "Affine", "HardSigmoid", "Tanh", "Elu"],
                "activation_alpha": [0.7, 0.5, 0.3, 0.9],
                "activation_beta": [1.3, 0.1, 0.4],
            },
        ),
    ],
    ids=str,
)
def test_recurrent_settings_with_kinks_agree_with_differences(operator, attributes):
    """Steps along random directions are short enough that few values cross a kink."""
    reseed(operator)
    given = "blhcp" if operator == "LSTM" else "blh"
    case = recurrent.layer(operator, given, direction="bidirectional", **attributes)
    session = graphs.session(case.model())
    outputs, pullback = onnxtrain.vjp(case.model(), case.feeds, case.wrt)
    dys = {name: normal(*array.shape) for name, array in outputs.items()}

    def objective(name, shift):
        moved = graphs.run(session, case.feeds | {name: case.feeds[name] + shift})
        return sum(np.vdot(moved[output].astype(float), dy) for output, dy in dys.items())

    for name, gradient in pullback(dys).items():
        shifts = [1e-3 * normal(*gradient.shape) for _ in range(9)]
        slopes = np.array([(objective(name, s) - objective(name, -s)) / 2 for s in shifts])
        errors = slopes - [np.vdot(gradient, shift) for shift in shifts]
        assert np.median(abs(errors)) < 2e-3 * np.median(abs(slopes)), name


@pytest.mark.parametrize(
    "case",
    [case for case in [*control.CASES, *recurrent.CASES] if case.outputs[:2] == "y,"],
    ids=lambda case: case.id,
)
def test_the_gradients_from_single_outputs_add_up(case):
    outputs, pullback = onnxtrain.vjp(case.model("dynamic"), case.feeds, case.wrt)
    dys = {name: normal(*array.shape) for name, array in outputs.items()}
    shares = [pullback({name: dy}) for name, dy in dys.items()]
    for name, gradient in pullback(dys).items():
        assert graphs.relative_error(sum(share[name] for share in shares), gradient) < 1e-5


class Recurrent(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        y, state = self.layers(x)
        return y + (state[1] if isinstance(state, tuple) else state).sum((0, 2))[:, None, None]


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(3, 3)

    def forward(self, x):
        h, seen = torch.zeros_like(x[:, 0]), []
        for step in range(x.size(1)):
            h = torch.tanh(self.cell(h) + x[:, step])
            if step % 2 == 0:
                h = h * h
            seen.append(h)
        return torch.stack(seen, 1)


def in_onnx_order(network, stored):
    """The gradient of a fused weight, from those of the parameters that hold the same numbers."""
    gradients = {
        number.detach().numpy().tobytes(): gradient
        for parameter in network.parameters()
        for number, gradient in zip(parameter.flatten(), parameter.grad.flatten(), strict=True)
    }
    return np.reshape([gradients[number.tobytes()] for number in stored.flat], stored.shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "Loop"])
def test_an_export_has_pytorchs_gradients(kind):
    torch.manual_seed(0)
    network = torch.jit.script(Scripted()) if kind == "Loop" else Recurrent(getattr(torch.nn, kind))
    file = io.BytesIO()
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": [0, 1]}}
    torch.onnx.export(network, (torch.zeros(1, 2, 3),), file, dynamo=False, **names)
    model = onnx.load_model_from_string(file.getvalue())
    assert kind in [each.op_type for each in model.graph.node]
    module = onnxtrain.Module(model, input_gradients="x")
    sizes = [array.size for array in module.parameters.values()]
    assert sum(sizes) == sum(parameter.numel() for parameter in network.parameters())
    for shape in [(2, 5, 3), (3, 1, 3)]:
        network.zero_grad()
        module.zero_grad()
        x = torch.randn(shape, requires_grad=True)
        dy = torch.randn_like(y := network(x))
        y.backward(dy)
        _, saved = module.forward({"x": x.detach().numpy()})
        assert graphs.relative_error(module.backward(saved, {"y": dy.numpy()})["x"], x.grad) < 1e-4
        for name, stored in module.parameters.items():
            expected = in_onnx_order(network, stored)
            assert graphs.relative_error(module.gradients[name], expected) < 1e-4
