"""The scripts in examples/, on a narrow ResNet-18 and made-up images."""

import importlib
import json
import sys
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from vision_models import ResNet18, seeded

_TIMM_NAMES = {
    "stem.0.0": "conv1",
    "stem.0.1": "bn1",
    "first.0": "conv1",
    "first.1": "bn1",
    "second.0": "conv2",
    "second.1": "bn2",
    "shortcut": "downsample",
    **{f"blocks.{index}": f"layer{index // 2 + 1}.{index % 2}" for index in range(8)},
}


@pytest.fixture
def resnet18(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("resnet18")


@pytest.fixture
def script(resnet18, monkeypatch, tmp_path):
    """Runs an example with the narrow model, in a folder that has `photos`."""
    monkeypatch.chdir(tmp_path)
    weights = {}
    for name, tensor in seeded(ResNet18).state_dict().items():
        for ours, theirs in _TIMM_NAMES.items():
            name = name.replace(ours, theirs)
        weights[name] = tensor.numpy()
    onnx.save(resnet18.build(weights), "narrow.onnx")
    random = np.random.default_rng(0)
    for channel, colour in enumerate(["red", "green"]):
        Path("photos", colour).mkdir(parents=True)
        for number in range(15):
            pixels = random.integers(0, 100, (40, 30 + number, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(f"photos/{colour}/{number}.png")

    def run(name, *arguments):
        common = ["--model", "narrow.onnx", "--size", "40"]
        monkeypatch.setattr(sys, "argv", [name, *common, *arguments])
        importlib.import_module(name).main()

    return run


def test_fine_tuning_exports_a_model_that_tells_the_classes_apart(script, resnet18, capsys):
    script("finetune_resnet", "photos", "--epochs", "20", "--batch-size", "12", "--lr", "0.01")
    assert "right on 6 of 6" in capsys.readouterr().out
    tuned = onnx.load("tuned.onnx")
    classes = json.loads({entry.key: entry.value for entry in tuned.metadata_props}["classes"])
    images = np.stack([resnet18.read_image(f"photos/{name}/0.png", 40) for name in classes])
    assert graphs.run(tuned, {"image": images})["logits"].argmax(1).tolist() == [0, 1]


def test_fine_tuning_needs_a_subfolder_for_each_class(script):
    with pytest.raises(SystemExit, match="two subfolders"):
        script("finetune_resnet", "photos/red")


def test_the_saliency_map_is_pytorchs_gradient(script, resnet18):
    script("input_gradient", "photos/red/3.png", "--label", "2")
    x = torch.tensor(resnet18.read_image("photos/red/3.png", 40)[None], requires_grad=True)
    seeded(ResNet18)(x)[0, 2].backward()
    expected = x.grad[0].abs().amax(0).numpy()
    expected = 255 * np.minimum(expected / np.percentile(expected, 99), 1)
    with Image.open("saliency.png") as drawn:
        assert np.abs(np.asarray(drawn) - expected).max() < 0.51
