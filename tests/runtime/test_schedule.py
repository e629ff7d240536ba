"""However a batch is staged, sliced, packed or recomputed, its loss and gradients are the same."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language import make_rows, open_model, randomise, worst_error

from onnxtrain import LoRA
from onnxtrain.data.tokenizer import Row
from onnxtrain.graph import mapping
from onnxtrain.models.decoder_batches import Batcher
from onnxtrain.ops import cross_entropy, quantized
from onnxtrain.partition import stages
from onnxtrain.passes.unpadding import map_tokens
from onnxtrain.runtime import loss_stage

ROWS = make_rows([40, 4, 5, 21, 4, 33, 7, 6])


def result(folder, most_tokens=1024, recomputed=slice(0), streams=False, **options):
    model = randomise(open_model(folder, ["norm"], LoRA(rank=4), **options))
    model.limit_tokens(most_tokens)
    model.program.recomputed = lambda inputs: model.program.stages[1:-1][recomputed]
    if streams:
        model.program.after_stage = mapping.release
    return model.accumulate(ROWS, 0.1), model.gradients


@pytest.fixture(scope="module")
def plain(built):
    """Padded, in one stage and one slice, with whole logits and every activation kept."""

    @functools.cache
    def of(family):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loss_stage, "linear_head", lambda *_: None)
            return result(built(family), unpad=False)

    return of


SAVINGS = {
    "a stage for each product": ([(stages, "STAGE_WEIGHTS", 1)], {}),
    "a row at a time": ([], {"most_tokens": 1}),
    "micro-batches": ([], {"most_tokens": 45}),
    "all recomputed": ([], {"recomputed": slice(None)}),
    "some recomputed": ([], {"recomputed": slice(2)}),
    "streamed": ([], {"streams": True}),
    "weights in bands": ([(quantized, "BAND_WEIGHTS", 3000)], {}),
    "head in bands": ([(cross_entropy, "BAND", 37)], {}),
    "head in chunks": (
        [(loss_stage, "linear_head", lambda *_: None), (loss_stage, "LOGIT_BYTES", 7 * 4 * 320)],
        {},
    ),
}
SAVINGS["everything"] = (
    [patch for name, (patches, _) in SAVINGS.items() if "chunks" not in name for patch in patches],
    {"most_tokens": 45, "recomputed": slice(5), "streams": True},
)


@pytest.mark.slow
@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_no_saving_changes_the_loss_or_the_gradients(family, saving, built, plain, monkeypatch):
    loss, gradients = plain(family)
    patches, options = SAVINGS[saving]
    for patch in [(stages, "STAGE_WEIGHTS", 20_000), *patches]:
        monkeypatch.setattr(*patch)
    other_loss, other_gradients = result(built(family), **options)
    assert other_loss == pytest.approx(loss, rel=1e-6)
    assert worst_error(other_gradients, gradients) < 2e-5


@pytest.mark.slow
@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize(
    ("family", "precision", "trainable", "kind"),
    [
        ("llama", "fp32", [], "FrozenHead"),  # Tied, and stored by rows.
        ("mistral", "fp32", [], "FrozenHead"),
        ("mistral", "fp16", [], "FrozenHead"),
        ("phi2", "int4", [], "FrozenHead"),  # With a bias.
        ("phi2", "fp32", [], "FrozenHead"),
        ("granite", "int4", [], "FrozenHead"),  # Scaled.
        ("gemma2", "int4", [], "NoneType"),  # Capped.
        ("mistral", "fp32", ["lm_head"], "TrainedHead"),
        ("phi2", "fp32", ["lm_head"], "TrainedHead"),
        ("phi2", "fp32", ["lm_head.weight"], "TrainedHead"),
        ("phi2", "fp32", ["lm_head.bias"], "NoneType"),
        ("granite", "fp32", ["all"], "TrainedHead"),
    ],
)
def test_a_linear_head_runs_in_bands(family, precision, trainable, kind, built, monkeypatch):
    monkeypatch.setattr(loss_stage, "LOGIT_BYTES", 1)
    monkeypatch.setattr(cross_entropy, "BAND", 100)
    models = [randomise(open_model(built(family, precision), trainable, LoRA(rank=2)))]
    assert type(models[0].program.stages[-1]._head).__name__ == kind
    monkeypatch.setattr(loss_stage, "linear_head", lambda *_: None)
    models.append(randomise(open_model(built(family, precision), trainable, LoRA(rank=2))))
    ours, theirs = ([m.accumulate(ROWS, 0.2), m.total_loss(ROWS)] for m in models)
    assert ours == pytest.approx(theirs, rel=1e-6)
    assert worst_error(*(model.gradients for model in models)) < 2e-5


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=30), min_size=1, max_size=12),
    st.integers(1, 40),
    st.booleans(),
)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_every_row_is_in_one_slice_and_no_slice_outgrows_its_plan(drawn, most, packs):
    rows = [Row(np.array(ids), np.arange(len(ids)) > 0) for ids in drawn]
    batcher = Batcher(packs, False, [])
    parts = list(batcher.micro_batches(rows, most))
    assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    bounds = batcher.largest(most, len(rows), max(map(len, drawn)))
    for part in parts:
        flat = map_tokens([row.ids[:-1] for row in part], share_prefixes=packs).tokens
        assert any(
            flat.shape[1] <= bound.length
            and flat.size <= round(bound.rows * bound.length)
            and flat.max() < bound.tokens
            for bound in bounds
        )


def test_rows_with_a_long_common_prompt_share_a_slice():
    rows = [Row(np.r_[np.arange(300), np.full(20, n)], np.arange(320) > 300) for n in range(6)]
    assert len(list(Batcher(True, False, []).micro_batches(rows, 512))) == 1


@pytest.fixture(scope="module")
def packed_and_padded(built):
    return [randomise(open_model(built(), (), LoRA(rank=2), unpad=pack)) for pack in (True, False)]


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
    assert map_tokens(rows, share_prefixes=True).tokens.tolist() == [
        [0, 1, 2, 3],
        [0, 1, 4, 5],
        [6, 7, 0, 0],
    ]
    assert map_tokens(rows, share_prefixes=False).tokens.max() == 9


def test_stages_share_sessions_and_keep_no_dequantized_weight(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 30_000)
    model = open_model(built("gemma3"), (), LoRA(rank=2))
    body = model.program
    assert len({id(stage.template) for stage in body.stages}) < len(body.stages) - 2
    tape = model.tape(make_rows([5]))
    smallest_weight = 64 * 96
    assert 0 < max(a.size for saved in tape.stages for a in saved.values()) < smallest_weight


def test_frozen_leading_stages_save_nothing(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 30_000)
    model = open_model(built("gemma3"), ["last:1"])
    tape = model.tape(ROWS)
    assert [bool(saved) for saved in tape.stages[:5]] == [False] * 5
    assert tape.stages[-2]
