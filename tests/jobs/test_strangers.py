"""Models that come from strangers: limits, and damage that must end in a clear error."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from graphs import node
from hypothesis import given, settings
from hypothesis import strategies as st
from tools import ROOT

import onnxtrain
from onnxtrain import Module, OnnxTrainError

X = {"x": np.ones(2, np.float32)}
STORED = ROOT / "tests/fixtures/formats-1"


def nested(depth):
    inner = node("Relu", "x", "y0")
    for level in range(depth):
        result = [onnx.ValueInfoProto(name=f"y{level}")]
        then = onnx.helper.make_graph([inner], "then", [], result)
        otherwise = onnx.helper.make_graph([node("Neg", "x", f"y{level}")], "else", [], result)
        inner = onnx.NodeProto(op_type="If", input=["on"], output=[f"y{level + 1}"])
        for name, body in (("then_branch", then), ("else_branch", otherwise)):
            inner.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g.CopyFrom(body)
    return graphs.model([inner], X, f"y{depth}", {"on": np.array(True)})


def calling(width, depth, last="Relu"):
    """Each function calls the next that many times."""
    model = graphs.model([node("own.f0", "x")], X)
    for level in range(depth):
        callee = f"own.f{level + 1}" if level + 1 < depth else last
        body = [node(callee, f"v{index}", f"v{index + 1}") for index in range(width)]
        model.functions.append(
            onnx.helper.make_function(
                "own", f"f{level}", ["v0"], [f"v{width}"], body, model.opset_import
            )
        )
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nested(26), "more than 24 deep"),
        (lambda: calling(1, 2, last="own.f0"), "more than 24 deep"),
        (lambda: calling(10, 20), "more than 1,000,000 nodes"),
    ],
    ids=["branches", "recursion", "functions"],
)
def test_a_graph_beyond_the_limits_is_refused(model, message):
    with pytest.raises(OnnxTrainError, match=message):
        Module(model())


def test_graphs_within_the_limits_train():
    chain = [node("Neg", f"v{index}", f"v{index + 1}") for index in range(2000)]
    for model in (
        graphs.model([node("Relu", "x", "v0"), *chain], X, "v2000"),
        nested(4),
        calling(1, 20),
    ):
        outputs, pullback = onnxtrain.vjp(model, X, "x")
        assert pullback(dict.fromkeys(outputs, np.float32([2, 3])))["x"].tolist() == [2, 3]


def test_nothing_is_unpickled():
    pattern = re.compile(
        r"import (?:c?pickle|dill|joblib)|allow_pickle=True|torch\.load|remote_code"
    )
    sources = list(Path(onnxtrain.__file__).parent.rglob("*.py"))
    assert sources and not [path for path in sources if pattern.search(path.read_text("utf-8"))]


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=3))
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
def test_a_damaged_graph_loads_or_gives_a_clear_error(tmp_path_factory, changes):
    damaged = bytearray(graphs.mlp(sizes=(2, 2, 1))[0].SerializeToString())
    for place, byte in changes:
        damaged[int(place * len(damaged))] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(damaged)
    with contextlib.suppress(OnnxTrainError):
        assert Module(path).output_names


def paths_in(value, path=()):
    items = (
        value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
    )
    for key, inner in items:
        yield (*path, key)
        yield from paths_in(inner, (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        "base/genai_config.json",
        "base/tokenizer_config.json",
        "run/run.json",
        "run/checkpoints/step-00000002/state.json",
    ],
)
def test_a_wrong_value_in_any_json_gives_a_clear_error(file, cli, tmp_path, monkeypatch):
    whole, random = json.loads((STORED / file).read_text()), np.random.default_rng(0)
    places = [path for path in paths_in(whole) if path[0] != "search"]
    for number, index in enumerate(random.permutation(len(places))[:30]):
        monkeypatch.chdir(shutil.copytree(STORED, tmp_path / str(number)))
        content = holder = json.loads(json.dumps(whole))
        for key in places[index][:-1]:
            holder = holder[key]
        holder[places[index][-1]] = [None, "red", -1, [[]], {}][random.integers(5)]
        Path(file).write_text(json.dumps(content))
        options = ["--data", "rows.jsonl", "--output", "run", "--resume", "--report-to", "none"]
        with contextlib.suppress(AssertionError):  # It may succeed or fail, but not crash.
            cli("finetune", "base", *options, *json.loads(Path("options.json").read_text()))
