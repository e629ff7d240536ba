import graphs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrain import AdamW, Module, arrays, clip_grad_norm

QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from("fd"), st.booleans()), max_size=8))
@QUICK
def test_chunks_cover_each_element_once_and_line_up(drawn):
    like = {str(n): np.zeros((size, 2), dtype) for n, (size, dtype, _) in enumerate(drawn)}
    sums, terms = arrays.flat_zeros(like), arrays.flat_zeros(like)
    for (name, term), (_, _, replaced) in zip(dict(terms).items(), drawn, strict=True):
        terms[name] = term.copy() if replaced else term
        terms[name].flat = 100 * int(name) + np.arange(term.size) + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_CHUNK", 3)
        patch.setattr(arrays, "cores", lambda: 3)
        arrays.in_chunks(np.ndarray.__iadd__, zip(sums.values(), terms.values(), strict=True))
    for name, term in terms.items():
        np.testing.assert_array_equal(sums[name], term)


def test_neighbours_in_a_buffer_are_swept_together():
    flat = arrays.flat_zeros({str(n): np.zeros((3, 2), np.float32) for n in range(50)})
    assert arrays.in_chunks(len, zip(flat.values())) == [300]


@given(st.lists(st.integers(-4, 3), max_size=12))
@QUICK
def test_rows_add_up_as_a_dense_gradient_would(indices):
    indices = np.array(indices, np.int64)
    values = np.arange(len(indices) * 2.0).reshape(-1, 2)
    ours, theirs = np.ones((4, 2)), np.ones((4, 2))
    arrays.Rows(indices, values).add_to(ours)
    np.add.at(theirs, indices, values)
    np.testing.assert_array_equal(ours, theirs)
    for frugal in (False, True):
        whole = arrays.Rows(indices, values).dense((4, 2), frugal=frugal)
        np.testing.assert_array_equal(whole, theirs - 1)


def test_a_table_gets_only_the_rows_that_were_looked_up():
    ids, table = np.array([[3, 1, 3], [-1, 0, 3]]), np.zeros((500, 4), np.float32)
    module = Module(graphs.model([graphs.node("Gather", "w,x")], {"x": ids}, weights={"w": table}))
    dy = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    _, saved = module.forward({"x": ids})
    (stage,) = saved.program.stages
    assert "ScatterElements" not in [
        n.op_type for n in stage.template.backward().loaded.graph.nodes
    ]
    module.backward(saved, {"y": dy})
    np.add.at(table, ids, dy)
    np.testing.assert_allclose(module.gradients["w"], table, rtol=1e-6)


def test_an_update_does_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK", 64)
    weight = np.random.default_rng(0).normal(size=(90, 70)).astype(np.float32)
    model = graphs.model([graphs.node("Mul", "x,w")], {"x": weight}, weights={"w": weight})
    results = []
    for threads in (1, 5):
        monkeypatch.setattr(arrays, "cores", lambda threads=threads: threads)
        module = Module(model)
        module.gradients["w"] += weight
        norm = clip_grad_norm(module, 1)
        AdamW(module).step()
        results.append((norm, module.parameters["w"].tobytes()))
    assert results[0] == results[1]
