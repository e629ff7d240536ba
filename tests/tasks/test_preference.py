"""DPO, against TRL."""

import copy
import dataclasses
import functools
import json
import math

import datasets
import numpy as np
import pytest
import reference
import trl
from encoders import opened, write_rows
from language import randomise, read_log, stock_loss, worst_error
from tiny_models import make_tokenizer

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.tasks.preference import Preference

ROWS = [
    {
        "prompt": "what is the colour of " + "a number plus " * (i % 4) + str(i),
        "chosen": " ".join(["red"] * (1 + i % 3)),
        "rejected": ["blue", "red green", "the answer is blue"][i % 3],
    }
    for i in range(6)
]


def turn(role, content):
    return {"role": role, "content": content}


def trls_loss(policy, base, pairs, folder, beta):
    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    trainer = trl.DPOTrainer(
        policy,
        base,
        trl.DPOConfig(str(folder), beta=beta, **options),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=make_tokenizer(),
    )
    rows = [
        {
            "prompt_ids": chosen.ids[: chosen.supervised.argmax()].tolist(),
            "chosen_ids": chosen.ids[chosen.supervised].tolist(),
            "rejected_ids": rejected.ids[rejected.supervised].tolist(),
        }
        for chosen, rejected in (pair.answers for pair in pairs)
    ]
    loss = trainer.compute_loss(policy, trainer.data_collator(rows))
    loss.backward()
    logged = trainer._metrics["train" if policy.training else "eval"]
    return [loss.item(), logged["rewards/margins"][0], logged["rewards/accuracies"][0]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("most_tokens", "apart"), [(1024, False), (16, False), (1024, True)])
def test_the_loss_and_its_gradient_match_trl(most_tokens, apart, built, original, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    strategy, rows = opened(built(), data, most_tokens, rank=4, alpha=8, precision="fp32", beta=0.3)
    task = strategy.learner
    task._batcher = dataclasses.replace(task._batcher, one_row=apart)
    found = randomise(strategy).accumulate(rows, 0)
    base = reference.transformers_model(original("llama"), built())
    tensors = reference.add_lora(policy := copy.deepcopy(base), strategy.parameters, 2)
    assert list(found.values()) == pytest.approx(
        trls_loss(policy, base, rows, tmp_path, 0.3), rel=1e-4
    )
    assert worst_error(strategy.gradients, {name: t.grad for name, t in tensors.items()}) < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_a_models_own_weights_train_against_what_they_were(built, original, tmp_path):
    folder = built("llama", "fp32")
    strategy, rows = opened(folder, write_rows(tmp_path / "rows.jsonl", ROWS), train="all")
    assert strategy.score(rows[:1])[0] == pytest.approx(math.log(2))
    base = reference.transformers_model(original("llama"), folder)
    policy = copy.deepcopy(base)
    strategy.parameters["model.layers.0.input_layernorm.weight"] *= 1.5
    policy.model.layers[0].input_layernorm.weight.data *= 1.5
    found = strategy.accumulate(rows, 0)
    assert list(found.values()) == pytest.approx(
        trls_loss(policy, base, rows, tmp_path, 0.1), rel=1e-4
    )
    ours = np.concatenate([each.ravel() for each in strategy.gradients.values()])
    theirs = np.concatenate([each.grad.ravel() for each in policy.parameters()])
    assert np.sort(ours) == pytest.approx(np.sort(theirs), abs=1e-4 * float(np.abs(theirs).max()))


def test_the_prompt_is_computed_once(built, tmp_path):
    strategy, rows = opened(built(), write_rows(tmp_path / "rows.jsonl", ROWS), 16)
    (feeds,), (chosen, _) = strategy.learner.micro_batches(rows[3:4], True), rows[3].answers
    tokens = strategy.learner.footprint(True).ruler.extent_of(feeds).tokens
    assert tokens < len(rows[3].ids) - chosen.supervised.argmax()


def test_a_run_starts_at_ln_2_and_resumes_with_its_references(built, tmp_path, monkeypatch):
    options = {"valid": ROWS[:4], "batch_size": 3, "lr": 3e-3, "schedule": "constant"}
    train = functools.partial(onnxtrain.finetune, built(), ROWS, **options, resume=True)
    whole = train(tmp_path / "whole", steps=6)
    before, first = whole.metrics[:2]
    assert (before["valid_loss"], first["loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert whole.metrics[-2]["reward_accuracy"] == whole.summary["valid_reward_accuracy"] == 1
    train(tmp_path / "run", steps=2)
    with monkeypatch.context() as patch:
        patch.delattr(Preference, "_adapters_off")  # So no reference can be computed again.
        train(tmp_path / "run", steps=6)
    assert read_log(tmp_path / "run") == read_log(whole.path)

    scores, (_, pairs) = whole.evaluate(), opened(built(), write_rows(tmp_path / "v", ROWS[:4]))
    assert scores["tuned_loss"] == pytest.approx(whole.summary["valid_loss"], rel=1e-3)
    for side, name in enumerate(("chosen", "rejected")):
        stock = stock_loss(whole.model / "model.onnx", [pair.answers[side] for pair in pairs])
        assert scores[f"tuned_{name}_loss"] == pytest.approx(stock, rel=2e-2)
    assert (whole.export("peft") / "adapter_config.json").exists()
    assert whole.predict(ROWS[:1])[0]["completion"] == whole.generate(ROWS[0]["prompt"])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [turn("user", "a")], "chosen": [turn("assistant", "b")], "rejected": "c"},
        {
            side: [turn("user", "a"), turn("assistant", t)]
            for side, t in (("chosen", "b"), ("rejected", "c"))
        },
        {
            "prompt": "a",
            "chosen": [turn("user", "a"), turn("assistant", "b")],
            "rejected": [turn("user", "a"), turn("assistant", "c")],
        },
        {
            "conversations": [{"from": "human", "value": "a"}],
            "chosen": {"from": "gpt", "value": "b"},
            "rejected": {"from": "gpt", "value": "c"},
        },
        {"question": "a", "chosen": "b", "rejected": "c"},
    ],
)
def test_the_usual_forms_of_a_pair_read_alike(row, built, tmp_path):
    plain = {"prompt": "a", "chosen": "b", "rejected": "c"}
    strategy, pairs = opened(
        built(), write_rows(tmp_path / "rows.jsonl", [row, plain]), task="preference"
    )
    assert not strategy.learner.corpus.train.dataset.notices
    for ours, expected in zip(*(pair.answers for pair in pairs), strict=True):
        assert np.array_equal([ours.ids, ours.supervised], [expected.ids, expected.supervised])


def test_bad_pairs_are_named_and_equal_answers_counted(built, tmp_path, cli):
    data = write_rows(
        tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | {"chosen": "blue"}, {"prompt": "a"}]
    )
    with pytest.raises(OnnxTrainError, match=r'rows\.jsonl, line 8: "chosen" is missing'):
        opened(built(), data)
    options = "--data", data, "--output", tmp_path / "run", "--skip-bad-rows", "--dry-run", "--json"
    plan = cli("finetune", built(), *options)
    assert "1 row skipped, since both answers have the same tokens (line 7)" in plan.err
    assert json.loads(plan.out)["settings"].items() >= {"beta": 0.1, "lr": 2e-4}.items()
