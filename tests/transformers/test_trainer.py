"""`ORTTrainer`, judged against the stock `Trainer`."""

import functools

import numpy as np
import pytest
import torch
import transformers as tf
from trainers import MODELS, VOCABULARY, logged, model_of, trainer_for

from onnxtrain.runtime.loss_stage import LossStage
from onnxtrain.transformers import ORTSeq2SeqTrainer, ORTSeq2SeqTrainingArguments, ORTTrainer

QUICK = {"gpt2 causal"}


def assert_follows(ours, stock):
    for key in ("loss", "grad_norm"):
        assert len(logged(ours, key)) == ours.args.max_steps
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)
    assert ours.engine == "onnxruntime"


def trained(name, folder, **options):
    pair = [trainer_for(name, folder / str(ours), ours=ours, **options) for ours in (True, False)]
    for trainer in pair:
        trainer.train()
    return pair


@pytest.mark.parametrize("with_loss", [False, True], ids=["logits", "with loss"])
@pytest.mark.parametrize("smoothing", [pytest.param(0, marks=pytest.mark.slow), 0.1])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_it_follows_the_stock_trainer(name, smoothing, with_loss, tmp_path, monkeypatch):
    chunked, forward = [], LossStage.forward
    monkeypatch.setattr(LossStage, "forward", lambda *a, **k: chunked.append(1) or forward(*a, **k))
    options = {"label_smoothing_factor": smoothing, "use_module_with_loss": with_loss}
    ours, stock = trained(name, tmp_path, **options)
    assert_follows(ours, stock)
    assert ours._engines.last.exports == 1
    assert bool(chunked) == (with_loss and name.split()[1] in ("token", "causal", "translation"))


def _squared_error(outputs, labels, num_items_in_batch):
    wanted = torch.nn.functional.one_hot(labels.clamp(min=0), VOCABULARY)
    return (outputs.logits - wanted).square().sum() / num_items_in_batch


@pytest.mark.slow
@pytest.mark.parametrize("with_loss", [False, True], ids=["logits", "with loss"])
@pytest.mark.parametrize("function", [None, _squared_error])
def test_accumulation_and_a_loss_function(function, with_loss, tmp_path):
    options = {"gradient_accumulation_steps": 4, "max_steps": 5, "use_module_with_loss": with_loss}
    extras = {"compute_loss_func": function}
    assert_follows(*trained("gpt2 causal", tmp_path, extras=extras, **options))


@pytest.mark.slow
def test_a_subclass_with_its_own_loss_runs_on_the_runtime(tmp_path):
    def doubled(base):
        class Doubled(base):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return 2 * model(**inputs).loss

        return Doubled, tf.TrainingArguments

    pair = [
        trainer_for("bert sequence", tmp_path, ours=True, kinds=doubled(base), max_steps=3)
        for base in (ORTTrainer, tf.Trainer)
    ]
    for trainer in pair:
        trainer.train()
    assert_follows(*pair)


@pytest.mark.slow
def test_resuming_with_dropout_and_recomputation_is_exact(tmp_path):
    make = functools.partial(
        trainer_for,
        "gpt2 causal",
        ours=True,
        model=model_of("gpt2 causal", resid_pdrop=0.2, attn_pdrop=0.2),
        **{"max_steps": 9, "save_strategy": "steps", "save_steps": 4, "optim": "adamw_ort_fused"},
    )
    whole, resumed = make(tmp_path / "whole"), make(tmp_path / "rest", gradient_checkpointing=True)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-4"))
    assert logged(resumed) == pytest.approx(logged(whole), rel=1e-6)


@pytest.mark.slow
def test_one_run_trains_evaluates_generates_and_saves(tmp_path):
    kinds = [
        (ORTSeq2SeqTrainer, ORTSeq2SeqTrainingArguments),
        (tf.Seq2SeqTrainer, tf.Seq2SeqTrainingArguments),
    ]
    options = {
        "max_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "generation_max_length": 6,
    }
    ours, stock = pair = [
        trainer_for(
            "t5 translation", tmp_path, ours=not i, kinds=each, use_module_with_loss=True, **options
        )
        for i, each in enumerate(kinds)
    ]
    for trainer in pair:
        trainer.train()
    assert_follows(ours, stock)
    assert logged(ours, "eval_loss") == pytest.approx(logged(stock, "eval_loss"), rel=1e-4)
    for generates in (False, True):
        for trainer in pair:
            trainer.args.predict_with_generate = generates
        first, second = (trainer.predict(trainer.eval_dataset) for trainer in pair)
        torch.testing.assert_close(first.predictions, second.predictions, rtol=1e-3, atol=1e-4)
        assert first.metrics["test_loss"] == pytest.approx(second.metrics["test_loss"], rel=1e-4)
        assert ours.engine == "onnxruntime"
    assert first.predictions.dtype == np.int64
    model = ours.accelerator.unwrap_model(ours.model_wrapped)
    assert type(model) is tf.T5ForConditionalGeneration and "forward" not in vars(model)
    ours.save_model(tmp_path / "saved")
    saved = tf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())


@pytest.mark.slow
def test_accelerates_variable_sets_the_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    trainer = trainer_for("gpt2 causal", tmp_path, ours=True, max_steps=1)
    with pytest.warns(UserWarning, match="bf16"):
        trainer.train()
