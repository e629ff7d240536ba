"""Each export, loaded by the tool that it is for."""

import json
import shutil

import numpy as np
import peft
import pytest
import reference
import torch
import transformers
from graphs import relative_error
from language import genai_logits, stored_bytes
from tiny_models import NEWER_FAMILIES

IDS = [1, 40, 41, 41, 300, 7]
EXACT = "accuracy_level=0"


@pytest.fixture
def export(cli, tmp_path):
    def run(form, *options, fails=False):
        result = cli("export", tmp_path / "run", "--format", form, "--json", *options, fails=fails)
        return result.err if fails else json.loads(result.out)

    return run


def test_the_adapter_switches_on_and_off_in_genai(finetune, export, built, tmp_path):
    folder = built("llama", "int4", EXACT)
    finetune("--steps", 3, model=folder)
    export("adapter")
    patched = tmp_path / "run/adapter"
    base, tuned = genai_logits(folder, IDS), genai_logits(tmp_path / "run/model", IDS)
    assert relative_error(tuned, base) > 0.05
    assert relative_error(genai_logits(patched, IDS), base) < 1e-5
    assert (
        relative_error(genai_logits(patched, IDS, patched / "adapter.onnx_adapter"), tuned) < 1e-5
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, ()) for family in ("llama", "qwen3", "gemma3", "phi2", "phi3")),
        *((family, ()) for family in NEWER_FAMILIES),
        ("phi3", ("--lora-targets", "q_proj,v_proj,layers.1.mlp.up_proj")),
    ],
)
def test_peft_loads_the_adapter(family, options, finetune, export, original, built, tmp_path):
    folder = built(family, "int4", EXACT)
    finetune("--steps", 3, *options, model=folder)
    base = reference.transformers_model(original(family), folder)
    if family.startswith("qwen3.5"):  # As AutoModelForCausalLM loads it.
        base.save_pretrained(tmp_path / "whole")
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    model = peft.PeftModel.from_pretrained(base, export("peft")["output"])
    logits = model(torch.tensor([IDS])).logits[0, -1].detach()
    assert relative_error(logits, genai_logits(tmp_path / "run/model", IDS)) < 1e-4


def test_merging_into_float_weights_is_exact(finetune, export, built, tmp_path):
    finetune("--steps", 3, model=built("llama", "fp32"))
    report = export("merged")
    assert report["merged_loss"] == pytest.approx(report["unmerged_loss"], rel=1e-5)
    merged, tuned = (genai_logits(tmp_path / "run" / name, IDS) for name in ("merged", "model"))
    assert relative_error(merged, tuned) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("is_symmetric=false",), ("block_size=64",)])
@pytest.mark.parametrize("lr", [1e-3, 3e-2])
def test_merging_into_int4_reports_its_cost(
    options, lr, finetune, export, cli, built, chat_file, tmp_path
):
    folder = built("mistral", "int4", *options)
    finetune("--steps", 4, "--lr", lr, model=folder)
    report, merged = export("merged", "--data", chat_file), tmp_path / "run/merged"
    before, after = stored_bytes(folder), stored_bytes(merged)
    assert {n: len(data) for n, data in before.items()} == {n: len(after[n]) for n in before}
    rescored = cli("evaluate", merged, "--data", chat_file, "--json")
    assert report["merged_loss"] == pytest.approx(json.loads(rescored.out)["loss"], rel=1e-6)

    cli("export", tmp_path / "run", "--format", "peft")
    adapter = peft.utils.load_peft_weights(str(tmp_path / "run/peft"))
    name = "model.layers.0.mlp.down_proj"
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"].numpy() for side in "AB")
    change = reference.linear_weights(merged)[name] - reference.linear_weights(folder)[name]
    update = 8 * b @ a
    assert np.vdot(change, update) / np.vdot(update, update) == pytest.approx(1, abs=0.25)
    assert report["update_kept"] == pytest.approx(1, abs=0.15)
    assert report["rounding_error"] == pytest.approx(relative_error(change, update), rel=0.5)


def test_what_cannot_be_exported_is_refused(finetune, export, tmp_path):
    assert "is not a run" in export("peft", fails=True)
    finetune("--steps", 1, "--train", "last:1")
    assert "an adapter cannot hold" in export("adapter", fails=True)
    finetune("--steps", 1, "--lora-targets", "lm_head", "--overwrite")
    assert "tied to another" in export("merged", fails=True)
    assert not (tmp_path / "run/merged").exists()
    assert "is not empty" in export("peft", "--output", tmp_path, fails=True)


def test_a_base_that_has_moved(finetune, export, built, tmp_path):
    folder = shutil.copytree(built(), tmp_path / "base")
    finetune("--steps", 1, model=folder)
    folder.rename(tmp_path / "moved")
    assert "Pass --base" in export("peft", fails=True)
    assert "is not the model" in export("peft", "--base", built("qwen2"), fails=True)
    export("peft", "--base", tmp_path / "moved")
    assert (tmp_path / "run/peft/adapter_model.safetensors").exists()


def test_a_tuned_model_can_be_trained_further(finetune, tmp_path):
    first = json.loads(finetune("--steps", 2, "--json").out)
    tuned = {"model": tmp_path / "run/model", "output": "again"}
    assert "already has LoRA" in finetune(**tuned, fails=True).err
    second = json.loads(finetune("--steps", 2, "--train", "lora_?", "--json", **tuned).out)
    assert second["valid_loss_before"] == pytest.approx(first["valid_loss"], rel=1e-5)
    assert second["valid_loss"] < first["valid_loss"]
