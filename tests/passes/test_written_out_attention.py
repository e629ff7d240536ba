"""Attention that an export writes out in pieces runs as one kernel, where that changes nothing."""

import graphs
import numpy as np
import pytest
import torch
from graphs import node, relative_error
from rule_cases.case import normal

import onnxtrain
from onnxtrain.runtime.module import network_of

HEADS_FIRST = [0, 2, 1, 3]
KEYS = {
    "one transpose": [node("Transpose", "k", "keys", perm=[0, 2, 3, 1])],
    "two transposes and a factor": [
        node("Transpose", "k", "heads", perm=HEADS_FIRST),
        node("Transpose", "heads", "turned", perm=[0, 1, 3, 2]),
        node("Mul", "turned,one", "keys"),
    ],
}


@pytest.mark.parametrize(
    ("keys", "wrt", "outputs", "is_fused"),
    [
        *((keys, "qkv", "y", True) for keys in KEYS),
        ("one transpose", "qkvb", "y", False),  # The kernel has no gradient for a bias.
        ("one transpose", "qkv", "y,p", False),
    ],
)
def test_gradients_match_pytorch(keys, wrt, outputs, is_fused):
    feeds = {name: normal(2, 5, 3, 4) for name in "qkv"} | {"b": normal(2, 1, 5, 5)}
    nodes = [
        *KEYS[keys],
        node("Transpose", "q", "queries", perm=HEADS_FIRST),
        node("Transpose", "v", "values", perm=HEADS_FIRST),
        node("MatMul", "queries,keys", "products"),
        node("Div", "products,two", "scores"),
        node("Add", "scores,b", "masked"),
        node("Softmax", "masked", "p", axis=-1),
        node("MatMul", "p,values", "mixed"),
        node("Transpose", "mixed", "y", perm=HEADS_FIRST),
    ]
    numbers = {"one": np.float32(1), "two": np.float32(2)}
    model = graphs.model(nodes, feeds, outputs, numbers, shapes="static")
    module, dy = (
        onnxtrain.Module(model, trainable=[], input_gradients=list(wrt)),
        normal(2, 5, 3, 4),
    )
    found = module.backward(module.forward(feeds)[1], {"y": dy})
    operators = {each.op_type for each in network_of(module).mode(training=True).model.graph}
    assert ("DenseAttention" in operators) == is_fused

    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in feeds.items()}
    q, k, v = (tensors[name].transpose(1, 2) for name in "qkv")
    y = (q @ k.mT / 2 + tensors["b"]).softmax(-1) @ v
    y.transpose(1, 2).backward(torch.tensor(dy))
    assert max(relative_error(found[name], tensors[name].grad) for name in wrt) < 1e-5
