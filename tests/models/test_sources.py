"""Models from the Hub, its cache, and safetensors. The Hub is a stand-in on disk."""

import importlib.util
import shutil

import graphs
import huggingface_hub
import onnx
import pytest
from language import genai_logits

import onnxtrain
from onnxtrain.models.hub import files_to_fetch


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `acme/tiny` from the given folders, as links into a blob store like the real cache."""
    snapshot = tmp_path / "cache/models--acme--tiny/snapshots/abc"
    (blobs := snapshot.parent.parent / "blobs").mkdir(parents=True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))

    def serve(folders):
        files = {
            f"{place}{f.name}": f for place, folder in folders.items() for f in folder.iterdir()
        }

        def download(name, allow_patterns=(), local_files_only=False):
            for file in allow_patterns:
                if not (link := snapshot / file).exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(shutil.copy(files[file], blobs / str(hash(file))))
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: list(files))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return snapshot

    return serve


def test_a_subfolder_of_a_hub_repository(hub, finetune, cli, built, tmp_path, monkeypatch):
    snapshot = hub({"cpu/int4/": built(), "cpu/fp32/": built("llama", "fp32")})
    assert "--subfolder, one of: cpu/int4, cpu/fp32" in finetune(model="acme/tiny", fails=True).err
    finetune("--steps", 1, "--subfolder", "cpu/int4", model="acme/tiny")
    assert not (snapshot / "cpu/fp32").exists()
    assert not any(file.is_symlink() for file in (tmp_path / "run/model").iterdir())
    assert genai_logits(tmp_path / "run/model", [1, 2]).size == 320
    assert "tuned:" in cli("generate", tmp_path / "run", "--prompt", "red").out

    def offline(name):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    options = ("--steps", 2, "--subfolder", "cpu/int4", "--resume")
    assert "the cached copy of acme/tiny is used" in finetune(*options, model="acme/tiny").err


def test_safetensors_are_converted_once(hub, finetune, original, monkeypatch):
    hub({"": original("gemma3")})
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        assert "`convert` extra" in finetune(model="acme/tiny", fails=True).err
    assert "Converting" in finetune("--steps", 1, model="acme/tiny").err
    assert "Converting" not in finetune("--steps", 1, "--overwrite", model="acme/tiny").err


def test_safetensors_that_cannot_be_converted_give_way_to_an_export(hub, cli, tmp_path):
    (root := tmp_path / "encoder").mkdir()
    (root / "config.json").write_text('{"architectures": ["BertModel"]}')
    (root / "model.safetensors").touch()
    snapshot = hub({"": root})
    for model in ("acme/tiny", root):
        assert "does not convert a BertModel" in cli("inspect", model, fails=True).err
    (exported := tmp_path / "onnx").mkdir()
    onnx.save(graphs.mlp()[0], exported / "model.onnx")
    hub({"": root, "onnx/": exported})
    shutil.copytree(exported, root / "onnx")
    for model in ("acme/tiny", root):
        assert "fc1.weight" in cli("inspect", model).out
    assert not (snapshot / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("subfolder", "place", "weights"),
    [
        (None, ".", ["model.safetensors"]),
        ("onnx", "onnx", ["onnx/model.onnx", "onnx/model.onnx_data"]),
        ("onnx/model_q4.onnx", "onnx/model_q4.onnx", ["onnx/model_q4.onnx"]),
    ],
)
def test_only_the_needed_files_are_fetched(subfolder, place, weights):
    graphs = ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"]
    files = ["tokenizer.json", "model.safetensors", "training_args.bin", *graphs]
    assert files_to_fetch("acme/tiny", files, subfolder) == (place, [*weights, "tokenizer.json"])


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
