"""Image operators in forms that the table of cases cannot state."""

import graphs
import numpy as np
import pytest
import torch
from rule_cases.case import ints, normal
from torch.nn import functional

import onnxtrain


def test_resize_needs_to_know_neither_the_rank_nor_the_sizes():
    nodes = [
        graphs.node("Shape", "like", "sizes"),
        graphs.node("Resize", "x,,,sizes", mode="linear"),
    ]
    feeds = {"x": normal(2, 3, 4, 5), "like": normal(2, 3, 7, 3)}
    model, dy = graphs.model(nodes, feeds, shapes="unknown"), normal(2, 3, 7, 3)
    _, pullback = onnxtrain.vjp(model, feeds, ["x"])
    x = torch.tensor(feeds["x"], requires_grad=True)
    functional.interpolate(x, (7, 3), mode="bilinear").backward(torch.tensor(dy))
    assert graphs.relative_error(pullback({"y": dy})["x"], x.grad.numpy()) < 1e-5


@pytest.mark.parametrize("operator", ["MaxPool", "GlobalMaxPool"])
def test_the_first_of_tied_maxima_takes_the_gradient(operator):
    window = {"kernel_shape": [2, 2]} if operator == "MaxPool" else {}
    feeds = {"x": np.zeros((1, 1, 2, 2), np.float32)}
    model = graphs.model([graphs.node(operator, "x", **window)], feeds)
    _, pullback = onnxtrain.vjp(model, feeds, ["x"])
    assert pullback({"y": np.ones((1, 1, 1, 1))})["x"].ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "node", [graphs.node("LpPool", "x", kernel_shape=[2]), graphs.node("LpNormalization", "x")]
)
def test_a_norm_of_zero_has_a_gradient_of_zero(node):
    feeds = {"x": np.zeros((1, 1, 3), np.float32)}
    outputs, pullback = onnxtrain.vjp(graphs.model([node], feeds), feeds, ["x"])
    assert pullback({"y": np.ones_like(outputs["y"])})["x"].ravel().tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "node",
    [
        graphs.node("MaxPool", "x", kernel_shape=[2, 2]),
        graphs.node("Resize", "x,,,sizes"),
        graphs.node("GridSample", "x,grid"),
    ],
    ids=lambda node: node.op_type,
)
def test_half_precision_agrees_with_single(node):
    x, grid = normal(1, 2, 4, 4).astype(np.float16), normal(1, 3, 3, 2).astype(np.float16)

    def gradient(dtype):
        feeds = {"x": x.astype(dtype)}
        weights = {"sizes": ints(1, 2, 7, 9), "grid": grid.astype(dtype)}
        outputs, pullback = onnxtrain.vjp(graphs.model([node], feeds, "y", weights), feeds, ["x"])
        return pullback({"y": np.random.default_rng(0).normal(size=outputs["y"].shape)})["x"]

    assert graphs.relative_error(gradient(np.float16), gradient(np.float32)) < 5e-3


def test_running_statistics_are_not_trained():
    weights = {name: np.ones(2, np.float32) for name in ("scale", "shift", "mean", "variance")}
    node = graphs.node("BatchNormalization", ",".join(["x", *weights]))
    module = onnxtrain.Module(graphs.model([node], {"x": normal(3, 2)}, weights=weights))
    assert set(module.parameters) == {"scale", "shift"}


@pytest.mark.parametrize(
    ("node", "stock_shape"),
    [
        (
            graphs.node("AveragePool", "x", kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
            (1, 1, 4),
        ),
        (
            graphs.node(
                "Resize",
                "x,,,sizes",
                mode="linear",
                axes=[-1],
                keep_aspect_ratio_policy="not_larger",
            ),
            (1, 1, 6),
        ),
    ],
)
def test_forms_where_the_runtime_departs_from_the_specification_are_refused(node, stock_shape):
    feeds = {"x": normal(1, 1, 6)}
    model = graphs.model([node], feeds, weights={"sizes": ints(12)})
    assert graphs.run(model, feeds)["y"].shape == stock_shape
    with pytest.raises(onnxtrain.GradientError, match=node.op_type):
        onnxtrain.vjp(model, feeds, ["x"])
