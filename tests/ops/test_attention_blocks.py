"""Attention in many blocks gives what it gives in one, in memory that is linear in length."""

import json
import subprocess
import sys
from pathlib import Path

import graphs
import numpy as np
import onnx_ir as ir
import pytest
from rule_cases import CASES
from rule_cases.attention import HEADS, SHARED, WIDTH, grouped, multi_head
from rule_cases.case import Case, ints, normal
from tools import ROOT

import onnxtrain
from onnxtrain.autodiff.derivative import Derivative
from onnxtrain.ops import attention_blocks
from onnxtrain.runtime.differentiate import prepare_for

FORMS = {
    f"{case.id} {index}": case
    for index, case in enumerate(CASES)
    if case.operator.endswith("Attention") and "QAttention" not in case.operator
}
UNEVEN = {
    "grouped": grouped(
        "",
        lengths=(7, 2, 5),
        new=7,
        half=8,
        local_window_size=3,
        softcap=2.0,
        sink=normal(HEADS),
        bias=normal(1, HEADS, 7, 7),
    ),
    "padded window": grouped("", lengths=(7, 2, 5), new=7, local_window_size=2),
    "multi-head": multi_head(
        "", queries=7, keys=7, unidirectional=1, mask=ints(7, 4, dtype=np.int32)
    ),
}


def limit(monkeypatch, scores, queries=1):
    monkeypatch.setattr(attention_blocks, "BLOCK_SCORES", scores)
    monkeypatch.setattr(attention_blocks, "FEWEST_QUERIES", queries)
    monkeypatch.setattr(attention_blocks, "KERNEL_SCORES", 0)


def seeds(outputs):
    random = np.random.default_rng(0)
    return {name: random.normal(size=y.shape).astype(y.dtype) for name, y in outputs.items()}


def results(case):
    shapes = "dynamic" if "dynamic" in case.declarations else "static"
    outputs, pullback = onnxtrain.vjp(case.model(shapes), case.feeds, case.wrt)
    return outputs | pullback(seeds(outputs))


def assert_same(actual, expected, tolerance=1e-5):
    for name, array in expected.items():
        assert graphs.relative_error(actual[name], array) < tolerance, name


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_blocks_of_one_query_give_what_the_kernel_and_one_block_give(form, monkeypatch):
    expected = results(FORMS[form])
    limit(monkeypatch, 1)
    assert_same(results(FORMS[form]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", UNEVEN)
@pytest.mark.parametrize(
    ("scores", "queries"), [(1, 3), (2 * HEADS * 7 * 7, 1)], ids=["three queries", "two rows"]
)
def test_the_last_block_may_be_short(form, scores, queries, monkeypatch):
    expected = results(UNEVEN[form])
    limit(monkeypatch, scores, queries)
    assert_same(results(UNEVEN[form]), expected)


def test_half_precision_is_worked_in_single(monkeypatch):
    case = UNEVEN["padded window"]
    halves = [x.astype(np.float16) for x in case.inputs[:3]]
    expected = results(case)
    limit(monkeypatch, 1, 3)
    half = Case(case.operator, [*halves, *case.inputs[3:]], case.attributes, case.outputs)
    assert_same(results(half), expected, 4 * np.finfo(np.float16).eps)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("scores", [1, 1 << 20])
def test_saved_graphs_survive_the_stock_optimizer(shapes, scores, monkeypatch, tmp_path):
    case = UNEVEN["grouped"]
    expected = results(case)
    limit(monkeypatch, scores, 3)
    onnxtrain.differentiate(case.model(shapes), case.wrt).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    values = graphs.run(tmp_path / "forward.onnx", case.feeds)
    outputs = {name: values[name] for name in manifest["outputs"]}
    feeds = {name: values[name] for name in manifest["saved"]}
    feeds |= {manifest["output_gradients"][name]: dy for name, dy in seeds(outputs).items()}
    values = graphs.run(tmp_path / "backward.onnx", feeds)
    assert_same(outputs | {x: values[dx] for x, dx in manifest["gradients"].items()}, expected)


def test_the_backward_node_tells_its_sizes():
    case = UNEVEN["padded window"]
    model, wrt = prepare_for(ir.from_proto(case.model()), case.wrt)
    graph = model.graph
    derivative = Derivative(list(graph), graph.inputs, graph.outputs, wrt, 22)
    backward = derivative.backward(list(derivative.gradients(graph.outputs).values()))
    sizes = list(filter(None, map(attention_blocks.sizes_of, backward.nodes)))
    assert sizes == [((3, HEADS, 7, WIDTH), (3, SHARED, 7, WIDTH), attention_blocks.BLOCK_SCORES)]


MEASURE = """
import json, pathlib, re, sys
import numpy as np, graphs, onnxtrain

def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(field + r":\\s+(\\d+)", status)[1])

operator, outputs, rows, length, attributes = json.loads(sys.argv[1])

def feeds(rows, length):
    given = {name: np.ones((rows, length, 64), np.float32) for name in "qkv"}
    if "Group" in operator:
        given |= {"ends": np.full(rows, length - 1, np.int32), "total": np.array(length, np.int32)}
    return given

names = "q,k,v,,,ends,total" if "Group" in operator else "q,k,v"
node = graphs.node(operator, names, outputs, **attributes)
module = onnxtrain.Module(
    graphs.model([node], feeds(1, 1), opset=23), input_gradients=list("qkv")
)
inputs, before = feeds(rows, length), resident("VmRSS")
pathlib.Path("/proc/self/clear_refs").write_text("5")
results, saved = module.forward(inputs)
module.backward(saved, results)
print(resident("VmHWM") - before)
"""
_GROUPED = ("com.microsoft.GroupQueryAttention", "y,key,value")
_HEADS = {"num_heads": 8, "kv_num_heads": 8}


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's counters")
@pytest.mark.parametrize(
    ("operator", "outputs", "rows", "length", "attributes"),
    [
        (*_GROUPED, 1, 4096, _HEADS),
        (*_GROUPED, 1, 4096, {**_HEADS, "local_window_size": 100}),
        (*_GROUPED, 1, 4096, {**_HEADS, "softcap": 3.0}),
        ("com.microsoft.MultiHeadAttention", "y", 1, 4096, {"num_heads": 8}),
        ("com.microsoft.MultiHeadAttention", "y", 64, 320, {"num_heads": 8, "unidirectional": 1}),
        ("Attention", "y", 1, 4096, {"q_num_heads": 8, "kv_num_heads": 8, "is_causal": 1}),
    ],
    ids=["grouped", "window", "softcap", "multi-head", "many rows", "standard"],
)
def test_neither_pass_holds_all_the_scores(operator, outputs, rows, length, attributes):
    """Also pins the forms in which the runtime's own kernels work in blocks."""
    job = json.dumps([operator, outputs, rows, length, attributes])
    command = [sys.executable, "-c", MEASURE, job]
    done = subprocess.run(command, cwd=ROOT / "tests/helpers", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outputs_bytes = 4 * 4 * rows * length * 64
    bound = attention_blocks.working_bytes(rows, length, 8, 8, 8) + outputs_bytes
    assert int(done.stdout) < bound < 4 * rows * 8 * length**2
