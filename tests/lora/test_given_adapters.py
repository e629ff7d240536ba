"""Going on from PEFT's adapters, and dropout."""

import json

import numpy as np
import peft
import pytest
import reference
import safetensors.torch
import torch
from language import LORA, make_rows, open_model, randomise, read_log
from rows import TODAY, row_of

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.data.tokenizer import Tokenizer
from onnxtrain.lora.adapters import RunLoRA

ROWS = [{"prompt": f"what is {n}", "completion": "red green blue"} for n in range(4)]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def train(built, tmp_path):
    def run(name, family="llama", **options):
        options = {"steps": 2, "lr": 1e-2, "report_to": "none"} | options
        return onnxtrain.finetune(built(family), ROWS, tmp_path / name, valid=ROWS, **options)

    return run


@pytest.fixture
def from_peft(original, built, tmp_path):
    def make(family="llama", dtype=torch.float32, **config):
        torch.manual_seed(0)
        base = reference.transformers_model(original(family), built(family))
        config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
        model = peft.get_peft_model(base, peft.LoraConfig(**config)).eval()
        model.save_pretrained(folder := tmp_path / "peft")
        tensors = safetensors.torch.load_file(file := folder / "adapter_model.safetensors")
        rounded = {name: tensor.to(dtype) for name, tensor in tensors.items()}
        safetensors.torch.save_file(rounded, file)
        peft.set_peft_model_state_dict(model, rounded)
        return folder, model

    return make


def loss_of(model, folder):
    rows = [row_of(Tokenizer(folder, TODAY), **row) for row in ROWS]
    return pytest.approx(reference.mean_loss(model, rows).item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", None), ("phi3", "q_proj,v_proj,layers.1.mlp.up_proj")]
)
def test_an_exported_adapter_starts_where_it_ended(family, targets, train):
    first = train("first", family, rank=3, alpha=5, lora_targets=targets, lora_dropout=0.1)
    second = train("second", family, adapter=first.export("peft"), lr=0)
    assert second.metrics[0]["valid_loss"] == first.metrics[-1]["valid_loss"]
    files = (first.path / "peft").iterdir(), second.export("peft").iterdir()
    assert {f.name: f.read_bytes() for f in files[0]} == {f.name: f.read_bytes() for f in files[1]}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"dtype": torch.bfloat16, "use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}}),
        ("phi3", {}),
    ],
)
def test_pefts_own_adapter_gives_pefts_loss(family, config, from_peft, train, original, built):
    folder, model = from_peft(family, **config)
    run = train("run", family, adapter=folder)
    assert run.metrics[0]["valid_loss"] == loss_of(model, built(family))
    for file in folder.iterdir():  # The run has a copy.
        file.unlink()
    base = reference.transformers_model(original(family), built(family))
    back = peft.PeftModel.from_pretrained(base, run.export("peft"))
    assert run.metrics[-1]["valid_loss"] == loss_of(back, built(family))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"use_dora": True}, {}, "not plain LoRA.*use_dora"),
        ({"modules_to_save": ["norm"]}, {}, "holds .*norm.weight, which is not a LoRA matrix"),
        ({}, {"family": "qwen3"}, r"has the matrices .* and that layer is"),
        ({"family": "phi3"}, {}, "adapts .*proj.*no such linear layer"),
        ({}, {"rank": 8}, "The rank of .* is 4. Drop --rank"),
        ({}, {"train": "all"}, "--adapter needs --train lora"),
        ({}, {"adapter": "/"}, "has no adapter_config.json"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(config, options, message, from_peft, train):
    with pytest.raises(OnnxTrainError, match=message):
        train("run", **{"adapter": from_peft(**config)[0]} | options)


def test_dropouts_gradient_is_that_of_its_own_masks(built, with_and_without_kernels):
    lora = RunLoRA(rank=LORA.rank, alpha=LORA.alpha, dropout=0.3)
    model, plain = (randomise(open_model(built(), (), each)) for each in (lora, LORA))
    rows = make_rows()
    assert model.padded_because is None
    assert model.total_loss(rows) == pytest.approx(plain.total_loss(rows), rel=1e-6)
    assert model.accumulate(rows) != pytest.approx(plain.accumulate(rows), rel=1e-4)
    direction = {name: each.copy() for name, each in model.gradients.items()}
    slope, losses = sum(float(np.vdot(each, each)) for each in direction.values()), []
    for move in (1e-3, -2e-3):
        for name, each in direction.items():
            model.parameters[name] += move / slope**0.5 * each
        losses.append(model.accumulate(rows))
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope**0.5, rel=2e-3)


@pytest.mark.slow
def test_dropout_resumes_exactly_and_does_not_ship(train):
    options = {"lora_dropout": 0.5, "schedule": "constant", "resume": True}
    whole = train("whole", steps=3, **options)
    train("run", steps=1, **options)
    assert read_log(train("run", steps=3, **options).path) == read_log(whole.path)
    assert b"Dropout" not in (whole.model / "model.onnx").read_bytes()
    config = json.loads((whole.export("peft") / "adapter_config.json").read_text())
    assert config["lora_dropout"] == 0.5
