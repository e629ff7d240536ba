"""However a batch is staged, sliced, packed or recomputed, its loss and gradients are the same."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language import make_rows, open_model, randomise, worst_error

from onnxtrain import LoRA
from onnxtrain.autodiff.rules import quantized
from onnxtrain.data.tokenizer import Row
from onnxtrain.runtime.program import Keep
from onnxtrain.tasks.language import causal_lm
from onnxtrain.transforms import stages
from onnxtrain.transforms.packing import map_tokens

ROWS = make_rows([40, 4, 5, 21, 4, 33, 7, 6])


def result(folder, rows=ROWS, **options):
    model = randomise(open_model(folder, ["norm"], LoRA(rank=4), **options))
    return model.accumulate(rows, 0.1), model.gradients


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (stages, "STAGE_WEIGHTS", 1),
        (causal_lm, "SLICE_TOKENS", 1),
        (causal_lm, "SLICE_TOKENS", 45),
        (causal_lm, "SAVED_BYTES", 1),
        (causal_lm, "LOGIT_BYTES", 7 * 4 * 320),
        (quantized, "_BAND_WEIGHTS", 3000),
    ],
)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_schedule_changes_nothing(family, module, name, value, built, monkeypatch):
    loss, gradients = result(built(family), pack=False)
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    monkeypatch.setattr(module, name, value)
    other_loss, other_gradients = result(built(family))
    assert other_loss == pytest.approx(loss, rel=1e-6)
    assert worst_error(other_gradients, gradients) < 2e-5


@pytest.fixture(scope="module")
def packed_and_padded(built):
    return [randomise(open_model(built(), (), LoRA(rank=2), pack=pack)) for pack in (True, False)]


# Three token ids make shared beginnings, repeats and equal rows common.
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=7),
        min_size=1,
        max_size=5,
    )
)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_packed_rows_do_not_see_each_other(packed_and_padded, drawn):
    rows = [Row(*map(np.array, zip(*tokens, strict=True))) for tokens in drawn]
    for row in rows:
        row.supervised[[0, -1]] = False, True
    packed, padded = packed_and_padded
    for model in packed_and_padded:
        for gradient in model.gradients.values():
            gradient.fill(0)
    alone = sum(padded.total_loss([row]) for row in rows) / sum(
        row.supervised.sum() for row in rows
    )
    assert packed.accumulate(rows) == pytest.approx(alone, rel=1e-5)
    padded.accumulate(rows)
    flat = [np.concatenate([g.ravel() for g in m.gradients.values()]) for m in packed_and_padded]
    assert worst_error({"all": flat[0]}, {"all": flat[1]}) < 1e-5


def test_a_shared_beginning_is_counted_once():
    rows = [np.array(row) for row in ([5, 6, 7, 8], [5, 6, 9, 8], [6, 6])]
    assert map_tokens(rows, share=True).tokens.tolist() == [
        [0, 1, 2, 3],
        [0, 1, 4, 5],
        [6, 7, 0, 0],
    ]
    assert map_tokens(rows, share=False).tokens.max() == 9


def test_stages_share_sessions_and_keep_no_dequantized_weight(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 30_000)
    model = open_model(built("gemma3"), (), LoRA(rank=2))
    body = model._body
    assert len({id(stage._template) for stage in body._stages}) < len(body._stages) - 1
    feeds, _, _ = model._batch(make_rows([5]))
    _, tape = body.forward(feeds, model.parameters, Keep.ACTIVATIONS)
    smallest_weight = 64 * 96
    assert 0 < max(a.size for saved in tape.stages for a in saved.values()) < smallest_weight


def test_frozen_leading_stages_save_nothing(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 30_000)
    model = open_model(built("gemma3"), ["last:1"])
    _, tape = model._body.forward(model._batch(ROWS)[0], model.parameters, Keep.ACTIVATIONS)
    assert [bool(saved) for saved in tape.stages[:5]] == [False] * 5
    assert tape.stages[-1]
