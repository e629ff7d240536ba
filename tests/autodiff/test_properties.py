"""Random graphs have PyTorch's gradients, however they are declared, cut and seeded."""

import json
from unittest import mock

import graphs
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from random_graphs import RandomGraph

import onnxtrain
from onnxtrain.partition import stages

SEEDED = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def random_graphs(draw):
    return RandomGraph(draw)


def subsets(names):
    return st.lists(st.sampled_from(names), min_size=1, unique=True)


def torch_gradients(graph, dys, wrt):
    """None for a value that no given output depends on."""
    total = sum((graph.values[name] * torch.tensor(dy)).sum() for name, dy in dys.items())
    leaves = [graph.values[name] for name in wrt]
    found = torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
    return dict(zip(wrt, found, strict=True))


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * scale)


def problem(graph, data):
    """Random gradients for all the outputs, and some of the values that those reach."""
    random = np.random.default_rng(1)
    dys = {
        name: random.normal(size=graph.values[name].shape).astype(np.float32)
        for name in graph.outputs
    }
    reached = [n for n, g in torch_gradients(graph, dys, graph.leaves).items() if g is not None]
    return dys, data.draw(st.just(reached) | subsets(reached))


def runs_as_pytorch_does(graph, model):
    """Some kernels refuse empty tensors, or leave their result unset."""
    try:
        outputs = graphs.run(model, graph.inputs)
        for name, output in outputs.items():
            assert_close(output, graph.values[name])
    except Exception:
        if all(value.numel() for value in graph.values.values()):
            raise
        return False
    return True


@pytest.mark.parametrize("stage_weights", [1, stages.STAGE_WEIGHTS], ids=["stages", "one stage"])
@pytest.mark.parametrize("shapes", ["static", "dynamic", "unknown"])
@SEEDED
@given(graph=random_graphs(), data=st.data())
def test_vjp_agrees_with_pytorch(shapes, stage_weights, graph, data):
    model = graph.model(shapes)
    assume(runs_as_pytorch_does(graph, model))
    dys, wrt = problem(graph, data)
    with mock.patch.object(stages, "STAGE_WEIGHTS", stage_weights):
        outputs, pullback = onnxtrain.vjp(model, graph.inputs, wrt)
    for name, output in outputs.items():
        assert_close(output, graph.values[name])
    for seeded in (graph.outputs, data.draw(subsets(graph.outputs))):
        chosen = {name: dys[name] for name in seeded}
        actual = pullback(chosen)
        for name, expected in torch_gradients(graph, chosen, wrt).items():
            assert_close(actual[name], graph.values[name] * 0 if expected is None else expected)


@SEEDED
@given(graph=random_graphs(), data=st.data())
def test_saved_graphs_agree_with_pytorch(tmp_path_factory, graph, data):
    model = graph.model("dynamic")
    assume(runs_as_pytorch_does(graph, model))
    dys, wrt = problem(graph, data)
    folder = tmp_path_factory.mktemp("graphs")
    onnxtrain.differentiate(model, wrt).save(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    values = graphs.run(folder / "forward.onnx", graph.inputs)
    feeds = {name: values[name] for name in manifest["saved"]}
    feeds |= {seed: dys[name] for name, seed in manifest["output_gradients"].items()}
    actual = graphs.run(folder / "backward.onnx", feeds)
    for name, expected in torch_gradients(graph, dys, wrt).items():
        assert_close(actual[manifest["gradients"][name]], expected)
