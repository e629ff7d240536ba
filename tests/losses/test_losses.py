"""Losses in the graph against PyTorch's, and `fit`."""

import graphs
import numpy as np
import pytest
import torch
from graphs import node, relative_error
from rule_cases.case import ints, normal, positive
from torch.nn import functional

import onnxtrain

WEIGHT = [0.5, 2.0, 1.0, 3.0]
LABELS = ints([0, 3, -100, 1], [2, 2, 1, -100])


def scaled(x, loss, shapes="dynamic"):
    model = graphs.model(
        [node("Mul", "x,w")], {"x": x}, weights={"w": np.ones_like(x)}, shapes=shapes
    )
    return onnxtrain.Module(model, loss=loss)


def check(x, loss, truth, reference, shapes="dynamic"):
    module, tensor = scaled(x, loss, shapes), torch.tensor(x, requires_grad=True)
    assert (module.input_names, module.output_names) == (["x", *truth], ["loss", "y"])
    outputs, saved = module.forward({"x": x, **truth})
    module.backward(saved)
    expected = reference(tensor, *map(torch.tensor, truth.values()))
    expected.backward()
    assert outputs["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(module.gradients["w"], tensor.grad.numpy() * x) < 1e-5


@pytest.mark.parametrize("shapes", ["static", "dynamic", "unknown"])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("weight", "smoothing"), [(None, 0), (None, 0.2), (WEIGHT, 0), (WEIGHT, 0.2)]
)
def test_cross_entropy(weight, smoothing, axis, shapes):
    def reference(logits, labels):
        table = weight and torch.tensor(weight)
        return functional.cross_entropy(
            logits.movedim(axis, 1), labels, table, label_smoothing=smoothing
        )

    loss = onnxtrain.CrossEntropy(axis=axis, weight=weight, label_smoothing=smoothing)
    check(normal(2, 4, 4), loss, {"labels": LABELS}, reference, shapes)


@pytest.mark.parametrize("opset", [11, 22])
@pytest.mark.parametrize("last", ["Softmax", "Sigmoid"])
def test_probabilities_are_not_taken_for_logits(last, opset):
    x, labels = normal(3, 4), ints(0, 3, 1)
    nodes = [node("Mul", "x,w", "h"), node(last, "h", "p"), node("Identity", "p")]
    model = graphs.model(nodes, {"x": x}, weights={"w": np.ones_like(x)}, opset=opset)
    loss, truth = onnxtrain.CrossEntropy(), {"labels": labels}
    if last == "Sigmoid":
        loss, truth = onnxtrain.BCEWithLogits(), {"target": np.ones_like(x)}
    outputs, _ = onnxtrain.Module(model, loss=loss).forward({"x": x, **truth})
    likelihoods = outputs["y"][range(3), labels] if last == "Softmax" else outputs["y"]
    assert outputs["loss"] == pytest.approx(-np.log(likelihoods).mean(), rel=1e-5)
    if last == "Softmax":
        with pytest.raises(onnxtrain.OnnxTrainError, match="ends in a Softmax"):
            onnxtrain.Module(model, loss=onnxtrain.CrossEntropy(axis=0))


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (onnxtrain.MSE(), functional.mse_loss),
        (onnxtrain.L1(), functional.l1_loss),
        (onnxtrain.BCEWithLogits(), functional.binary_cross_entropy_with_logits),
        (
            onnxtrain.BCEWithLogits(pos_weight=WEIGHT),
            torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(WEIGHT)),
        ),
    ],
)
def test_elementwise_losses_hold_on_large_values(loss, reference):
    x = normal(3, 4)
    x[0, :2] = 200, -200
    check(x, loss, {"target": positive(3, 4) / 2}, reference)


def test_a_users_own_loss_graph():
    x, goal = normal(3, 4), normal(4)
    nodes = [node("Sub", "y,goal", "w"), node("Pow", "w,four", "loss")]
    loss = graphs.model(nodes, {"y": x, "goal": goal}, "loss", {"four": np.float32(4)}, opset=13)
    check(x, loss, {"goal": goal}, lambda y, goal: ((y - goal) ** 4).mean())


def test_only_ignored_labels_give_zero():
    module = scaled(x := normal(2, 4), onnxtrain.CrossEntropy())
    outputs, saved = module.forward({"x": x, "labels": ints(-100, -100)})
    module.backward(saved)
    assert outputs["loss"] == 0 and not module.gradients["w"].any()


@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (onnxtrain.CrossEntropy(), {"labels": ints(0, -1)}),
        (onnxtrain.CrossEntropy(), {"labels": ints(0, 4)}),
        (onnxtrain.CrossEntropy(), {"labels": ints(0)}),
        (onnxtrain.MSE(), {"target": normal(1, 4)}),
    ],
)
def test_a_truth_that_does_not_fit_is_refused(loss, truth):
    with pytest.raises(onnxtrain.OnnxTrainError, match="shape"):
        scaled(x := normal(2, 4), loss).forward({"x": x, **truth})


def test_fit_follows_pytorch():
    model, weights = graphs.mlp()
    module = onnxtrain.Module(model, loss=onnxtrain.MSE())
    batches = [(normal(rows, 5), normal(rows, 3)) for rows in (4, 2, 7)]
    losses = onnxtrain.fit(module, batches, onnxtrain.SGD(module, 0.1), epochs=2, max_grad_norm=0.5)
    a, b, c, d = tensors = [torch.tensor(array, requires_grad=True) for array in weights.values()]
    optimizer, expected = torch.optim.SGD(tensors, 0.1), []
    for x, target in batches * 2:
        optimizer.zero_grad()
        loss = functional.mse_loss(
            (torch.tensor(x) @ a.T + b).tanh() @ c.T + d, torch.tensor(target)
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(tensors, 0.5)
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-5)
    with pytest.raises(onnxtrain.OnnxTrainError, match="runs out after one epoch"):
        onnxtrain.fit(module, iter(batches), onnxtrain.SGD(module), epochs=2)


ENDINGS = {
    "a reshape": [node("Unsqueeze", "p,one", "q"), node("Flatten", "q")],
    "two transposes": [node("Transpose", "p", "q"), node("Transpose", "q")],
    "rounding": [node("QuantizeLinear", "p,step", "q"), node("DequantizeLinear", "q,step")],
    "a clip": [node("Clip", "p,step")],
    "an ensemble": [node("Neg", "h", "n"), node("Softmax", "n", "q"), node("Mean", "p,q")],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_softmax_is_found_behind(ending):
    x, labels = normal(3, 4) / 2, ints(0, 3, 1)
    weights = {"w": np.ones_like(x), "one": ints(1), "step": np.float32(1 / 255)}
    nodes = [node("Mul", "x,w", "h"), node("Softmax", "h", "p"), *ENDINGS[ending]]
    model = graphs.model(nodes, {"x": x}, weights=weights)
    module = onnxtrain.Module(model, loss=onnxtrain.CrossEntropy())
    outputs, _ = module.forward({"x": x, "labels": labels})
    expected = -np.log(graphs.run(model, {"x": x})["y"][range(3), labels]).mean()
    assert outputs["loss"] == pytest.approx(expected, rel=2e-2 if ending == "rounding" else 1e-5)


@pytest.mark.parametrize("shapes", ["dynamic", "unknown"])
@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (onnxtrain.CrossEntropy(axis=1), {"labels": np.zeros((4, 2), int)}),
        (onnxtrain.MSE(), {"target": normal(4, 3, 2)}),
    ],
)
def test_a_transposed_truth_is_refused(loss, truth, shapes):
    nodes, x = [node("Mul", "x,w")], normal(2, 3, 4)
    model = graphs.model(nodes, {"x": x}, weights={"w": normal(1)}, shapes=shapes)
    with pytest.raises(onnxtrain.OnnxTrainError, match="must have shape"):
        onnxtrain.Module(model, trainable="w", loss=loss).forward({"x": x, **truth})


@pytest.mark.parametrize("spoiled", ["x", "target"])
def test_a_refused_batch_leaves_no_running_statistics(spoiled):
    weights = dict(zip("abmv", (positive(3) for _ in range(4)), strict=True))
    batch = {"x": normal(4, 3), "target": normal(4, 3)}
    model = graphs.model([node("BatchNormalization", "x,a,b,m,v")], {"x": batch["x"]}, "y", weights)
    optimizer = onnxtrain.SGD(module := onnxtrain.Module(model, loss=onnxtrain.MSE()))
    onnxtrain.fit(module, [batch], optimizer)
    before = module.buffers["m"].copy()
    with pytest.raises(onnxtrain.GradientError):
        onnxtrain.fit(module, [batch | {spoiled: np.full((4, 3), np.inf)}], optimizer)
    assert (before != weights["m"]).all() and (module.buffers["m"] == before).all()
