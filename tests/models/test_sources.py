"""Models from the Hub, its cache, and safetensors. The real client talks to a server of ours."""

import importlib.util
import json
import os
import shutil
import threading

import graphs
import huggingface_hub
import onnx
import pytest
import tiny_models
import torch
import transformers
from hub_server import NAME, Hub
from language import genai_logits, read_log

import onnxtrain
from onnxtrain.data import repository
from onnxtrain.models.repository import ModelFiles


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        constants, files = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + files)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        yield server
        server.closed.set()
        server.shutdown()


def test_a_subfolder_of_a_hub_repository(hub, finetune, cli, built, tmp_path):
    hub.commit({"cpu/int4/": built(), "cpu/fp32/": built("llama", "fp32")}, LICENSE="Ours")
    assert "--subfolder, one of: cpu/fp32, cpu/int4" in finetune(model=NAME, fails=True).err
    finetune("--steps", 1, "--subfolder", "cpu/int4", model=NAME)
    assert not any("fp32" in name for name in hub.fetched)
    assert not any(file.is_symlink() for file in (tmp_path / "run/model").iterdir())
    assert (tmp_path / "run/model/LICENSE").read_text() == "Ours"
    assert genai_logits(tmp_path / "run/model", [1, 2]).size == 320
    assert "tuned:" in cli("generate", tmp_path / "run", "--prompt", "red").out


@pytest.mark.slow
def test_the_cache_serves_when_the_hub_stalls_and_only_if_whole(hub, finetune, built, monkeypatch):
    monkeypatch.setattr(repository, "PATIENCE", 1)
    hub.commit({"": built()})
    hub.broken = {"chat_template.jinja"}
    assert "cannot be fetched" in finetune("--dry-run", model=NAME, fails=True).err
    hub.stalls = True
    assert "only some of its files" in finetune("--dry-run", model=NAME, fails=True).err
    hub.broken, hub.stalls = set(), False
    assert "cached" not in finetune("--dry-run", model=NAME).err
    hub.stalls = True
    assert f"the cached copy of {NAME} is used" in finetune("--dry-run", model=NAME).err


def test_a_revision_is_used_and_the_card_names_it(hub, finetune, cli, built, tmp_path):
    hub.commit({"": built()}, **{"README.md": "---\nlicense: apache-2.0\n---\n# Tiny"})
    first = hub.head
    hub.commit({"": built()}, **{"chat_template.jinja": "Hello" + tiny_models.CHATML})
    finetune("--steps", 1, "--revision", first, model=NAME)
    assert "Hello" not in (tmp_path / "run/model/chat_template.jinja").read_text()
    card = huggingface_hub.ModelCard.load(tmp_path / "run/model/README.md")
    assert (card.data.base_model, card.data.license) == (NAME, "apache-2.0") and first in card.text
    said = finetune("--revision", "v1", output="local", fails=True).err
    assert "only a Hub model has a --revision" in said


def test_rows_come_from_a_hub_dataset(hub, finetune, cli, chat_file, tmp_path):
    def counts(data):
        plan = json.loads(finetune("--data", data, "--dry-run", "--steps", 1, "--json").out)
        return plan["train_rows"], plan["valid_rows"]

    lines = chat_file.read_text().splitlines(keepends=True)
    sizes = {"en/train-0.jsonl": 3, "en/train-1.jsonl": 4, "en/validation.jsonl": 2}
    sizes |= {"en/test.jsonl": 5, "fr/data/all.jsonl": 6, "README.md": 1}
    hub.commit({}, **{name: "".join(lines[:size]) for name, size in sizes.items()})
    assert "after a slash: en, fr" in finetune("--data", NAME, fails=True).err
    assert counts(f"{NAME}/en") == (7, 2) and "en/test.jsonl" not in hub.fetched
    assert counts(f"hf://datasets/{NAME}@{hub.head}/fr") == (6, 0)
    assert counts(f"{NAME}/en/train-*") == (7, 0)
    finetune("--data", f"{NAME}/en", "--steps", 1)
    for data, rows in [((), 2), (("--data", f"{NAME}/en"), 5)]:
        assert json.loads(cli("evaluate", tmp_path / "run", *data, "--json").out)["rows"] == rows


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["kept", "emptied"])
def test_a_resumed_run_stays_with_its_commit(cache, hub, finetune, built, tmp_path):
    hub.commit({"": built()})
    options = "--schedule", "constant", "--resume"
    finetune("--steps", 2, *options, model=NAME, output="whole")
    finetune("--steps", 1, *options, model=NAME)
    hub.commit({"": built()}, **{"chat_template.jinja": "Hello" + tiny_models.CHATML})
    if cache == "emptied":
        shutil.rmtree(tmp_path / "cache")
    finetune("--steps", 2, *options, model=NAME)
    assert read_log(tmp_path / "run")[-2:] == read_log(tmp_path / "whole")[-2:]


def test_the_graph_says_which_weight_files_are_fetched(hub, cli, tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name in ("model", "model_q4"):
        options = {"save_as_external_data": True, "location": f"[{name}].bin"}
        onnx.save(graphs.mlp(sizes=(40, 40))[0], folder / f"{name}.onnx", **options)
    hub.commit({"onnx/": folder}, **{"training_args.bin": "?"})
    cli("inspect", NAME)
    assert hub.fetched == {"onnx/model.onnx", "onnx/[model].bin"}


@pytest.mark.slow
def test_safetensors_are_converted_once(hub, finetune, original, tmp_path, monkeypatch):
    hub.commit({"": original("gemma3")}, LICENSE="Ours", **{"consolidated.safetensors": "?"})
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        assert "`convert` extra" in finetune(model=NAME, fails=True).err
    assert "Converting" in finetune("--steps", 1, model=NAME).err
    assert "Converting" not in finetune("--steps", 1, "--overwrite", model=NAME).err
    assert "consolidated.safetensors" not in hub.fetched
    assert (tmp_path / "run/model/LICENSE").exists()


@pytest.mark.slow
def test_a_conversion_follows_an_edited_template(hub, finetune, original, tmp_path):
    base = shutil.copytree(original("llama"), tmp_path / "base")
    assert "Ahoy" not in finetune("--dry-run", model=base).out
    (base / "chat_template.jinja").write_text("Ahoy" + tiny_models.CHATML)
    assert "Ahoy" in finetune("--dry-run", model=base).out


def test_only_the_shards_in_the_index_are_fetched(hub):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    wanted = {"model.safetensors.index.json": json.dumps(index)}
    wanted |= dict.fromkeys(index["weight_map"].values(), "?")
    hub.commit({}, **wanted, **{"consolidated.safetensors": "!"})
    repository.download(NAME, "model", None, lambda found: ModelFiles(found).fetch(None), print)
    assert hub.fetched == wanted.keys()


@pytest.mark.parametrize("kind", ["BertModel", "GPTNeoXForCausalLM"])
def test_safetensors_that_cannot_be_converted_give_way_to_an_export(kind, hub, cli, tmp_path):
    (root := tmp_path / "original").mkdir()
    (root / "config.json").write_text(json.dumps({"architectures": [kind]}))
    (root / "model.safetensors").touch()
    hub.commit({"": root})
    for model in (NAME, root):
        assert f"does not convert a {kind}" in cli("inspect", model, fails=True).err
    (root / "onnx").mkdir()
    onnx.save(graphs.mlp()[0], root / "onnx/model.onnx")
    hub.commit({"": root})
    for model in (NAME, root):
        assert "fc1.weight" in cli("inspect", model).out
    assert "model.safetensors" not in hub.fetched


def test_a_genai_configuration_may_name_a_graph_in_a_subfolder(hub, finetune, built, tmp_path):
    base = shutil.copytree(built(), tmp_path / "base")
    (base / "onnx").mkdir()
    for file in list(base.glob("model.onnx*")):
        file.rename(base / "onnx" / file.name)
    config = base / "genai_config.json"
    config.write_text(config.read_text().replace('"model.onnx"', '"onnx/model.onnx"'))
    hub.commit({"": base})
    for model in (base, NAME, base / "onnx/model.onnx"):
        finetune("--steps", 1, "--overwrite", "--report-to", "none", model=model)
        assert genai_logits(tmp_path / "run/model", [1, 2]).size == 320


def test_a_gemma_that_also_sees_images_converts(original, finetune, tmp_path):
    text = transformers.AutoConfig.from_pretrained(original("gemma3")).to_dict()
    text["rope_parameters"]["full_attention"] |= {"rope_type": "linear", "factor": 8.0}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1
    )
    torch.manual_seed(0)
    (model := transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path / "a")
    tiny_models.make_tokenizer().save_pretrained(tmp_path / "a")
    folder, ids = tiny_models.build(tmp_path / "a", tmp_path / "b", "fp32"), list(range(3, 20))
    expected = model.eval()(input_ids=torch.tensor([ids])).logits[0, -1].detach()
    assert graphs.relative_error(genai_logits(folder, ids), expected) < 1e-4
    finetune("--steps", 1, model=folder)


def test_weights_in_the_caches_shared_store_train_and_deploy(finetune, built, tmp_path):
    cache = tmp_path / "cache"
    snapshot = shutil.copytree(built(), cache / "models--acme--tiny/snapshots/abc")
    place = snapshot / "model.onnx.data"
    for target in (snapshot.parents[1] / "blobs/one", cache / "blobs/tw/two"):
        target.parent.mkdir(parents=True)
        place.rename(target)
        place.symlink_to(os.path.relpath(target, place.parent))
        place = target
    assert "no answers" not in finetune("--steps", 1, model=snapshot).err


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder_are_refused(way, tmp_path):
    (folder := tmp_path / "model").mkdir()
    model, _ = graphs.mlp(sizes=(40, 40))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    (folder / "weights").rename(tmp_path / "weights")
    (folder / "weights").symlink_to(tmp_path / "weights")
    location = {"relative": "../weights", "absolute": str(tmp_path / "weights"), "link": "weights"}
    model.graph.initializer[0].external_data[0].value = location[way]
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(onnxtrain.OnnxTrainError, match="outside the model's folder"):
        onnxtrain.Module(folder / "model.onnx")
