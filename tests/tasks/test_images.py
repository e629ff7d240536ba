"""Folders of images, against Transformers' processors and heads."""

import csv
import json
import shutil

import graphs
import numpy as np
import pytest
import torch
import torch_exports
import transformers
from encoders import opened, require_like_pytorch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.data import image_processing
from onnxtrain.data.image_processing import Processing

COLOURS = {"blue": (20, 20, 200), "green": (20, 200, 20), "train": (200, 20, 20)}
PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 24}, "crop_pct": 0.875},
    "ViT": {"size": {"height": 20, "width": 28}},
    "Siglip": {"size": {"height": 24, "width": 24}},
    **{
        name: {"size": size, "crop_size": {"height": 24, "width": 24}}
        for size, names in (
            ({"shortest_edge": 31}, "Bit CLIP Levit MobileNetV1 MobileNetV2 MobileViT PoolFormer"),
            ({"height": 32, "width": 32}, "Beit DeiT EfficientNet"),
        )
        for name in names.split()
    },
}
pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter's.


def processor(name):
    return getattr(transformers, f"{name}ImageProcessorPil")(**PROCESSORS[name])


def noise(seed, colour=(128, 128, 128), size=(37, 52)):
    pixels = np.random.default_rng(seed).normal(colour, 40, (*size, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number, (name, colour) in enumerate([*COLOURS.items()] * 4):
        (folder / name).mkdir(exist_ok=True)
        noise(number, colour, (30 + number, 40)).save(folder / name / f"{number:02}.png")
    return folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    folder, sizes = tmp_path_factory.mktemp("resnet"), {"hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(embedding_size=8, id2label=dict(enumerate(COLOURS)), **sizes)
    model = torch_exports.perturbed(transformers.ResNetForImageClassification(config))
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer += 0.2 * torch.rand_like(buffer)
    config.save_pretrained(folder)
    processor("ConvNext").save_pretrained(folder)
    torch.onnx.export(
        torch_exports.Positional(model, lambda model, pixels: model(pixels).logits),
        (torch.zeros(2, 3, 24, 24),),
        folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch", 2: "height", 3: "width"}},
        dynamo=False,
        do_constant_folding=False,
    )
    return folder, model


@pytest.mark.parametrize("name", PROCESSORS)
def test_pixels_are_the_models_own_processors(name, tmp_path):
    processor(name).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    noise(0).save(tmp_path / "a.png")
    expected = processor(name)(noise(0), return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    processing = Processing.stated(config, path)
    for each in (processing, Processing.stated(processing.as_config(), path)):
        assert each.pixels(tmp_path / "a.png") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("form", ["turned", "grey", "16 bits", "CMYK", "alpha", "palette"])
def test_an_image_reads_as_a_viewer_shows_it(form, tmp_path):
    seen = np.full((6, 8, 3), 255, np.uint8)
    seen[:2, :5] = 100 if form in ("grey", "16 bits") else (200, 100, 0)
    image, path, options = Image.fromarray(seen), tmp_path / "a.png", {}
    if form == "turned":
        (exif := Image.Exif())[0x0112] = 6
        image, options = image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}
    elif form in ("grey", "CMYK"):
        image, path = image.convert("L" if form == "grey" else form), tmp_path / "a.tif"
    elif form == "16 bits":
        image = Image.fromarray(seen[..., 0].astype(np.uint16) * 257)
    elif form == "alpha":
        is_drawn = (seen < 255).any(-1, keepdims=True)
        image = Image.fromarray(
            np.concatenate([seen, np.full((6, 8, 1), 255, np.uint8)], -1) * is_drawn
        )
    else:
        image, options = Image.fromarray((seen[..., 0] < 255).astype(np.uint8)), {"transparency": 0}
        image.putpalette([0, 0, 0, 200, 100, 0])
    image.save(path, **options)
    assert np.array_equal(Processing(size=(6, 8), resized=None, scale=1).pixels(path), seen)


@pytest.mark.parametrize("most_tokens", [2048, 128])
def test_the_loss_and_its_gradient_match_transformers(most_tokens, resnet, photos):
    model, (strategy, rows) = resnet[1], opened(resnet[0], photos, most_tokens)
    batch = processor("ConvNext")([Image.open(row.path) for row in rows], return_tensors="pt")
    labels = torch.tensor([list(COLOURS).index(row.label) for row in rows])
    assert len(list(strategy.learner.micro_batches(rows, True))) == (1 if most_tokens > 128 else 6)
    require_like_pytorch(strategy, rows, model(**batch, labels=labels).loss, model)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["own processor", "flags", "int8"])
def test_a_run_ships_a_classifier_with_its_processor(form, resnet, photos, cli, tmp_path):
    folder, data = shutil.copytree(resnet[0], tmp_path / "model"), tmp_path / "data"
    for split in ("train", "val"):
        shutil.copytree(photos, data / split)
        (data / split / "train").rename(data / split / "red")
    options = (
        {"image_size": 16, "image_mean": 0.5, "image_std": [0.2] * 3} if form == "flags" else {}
    )
    if form == "flags":
        (folder / "preprocessor_config.json").unlink()
    elif form == "int8":
        quantize_dynamic(resnet[0] / "model.onnx", folder / "model.onnx")
    run = onnxtrain.finetune(
        folder, data, tmp_path / "run", steps=40, lr=3e-3, eval_every=40, **options
    )
    assert run.summary["valid_accuracy"] == run.evaluate()["accuracy"] == 1
    files = sorted((data / "val").rglob("*.png"))
    kind = transformers.CLIPImageProcessorPil if options else transformers.ConvNextImageProcessorPil
    layout = run.export("source")
    batch = kind.from_pretrained(layout)(list(map(Image.open, files)), return_tensors="np")
    logits = graphs.run(graphs.session(layout / "model.onnx"), dict(batch))["logits"]
    cli("predict", run.path, "--data", data / "val", "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        answers = list(csv.DictReader(file))
    assert [each["label"] for each in answers] == [file.parent.name for file in files]
    best = torch.tensor(logits).softmax(1).max(1).values.numpy()
    assert [float(each["score"]) for each in answers] == pytest.approx(
        best, abs=0.01 if form == "int8" else 1e-4
    )


@pytest.mark.parametrize("fault", ["cut short", "no image", "huge", "in no class"])
def test_a_bad_image_is_a_bad_row(fault, resnet, photos, tmp_path, monkeypatch):
    data = shutil.copytree(photos, tmp_path / "data")
    monkeypatch.setattr(image_processing, "MOST_PIXELS", 5000)
    path = data / ("bad.jpg" if fault == "in no class" else "blue/bad.jpg")
    noise(0, size=(80, 80) if fault == "huge" else (60, 60)).save(path)
    if fault in ("cut short", "no image"):
        path.write_bytes(path.read_bytes()[:1000] if fault == "cut short" else b"<html>")
    for other in ("blue/notes.txt", "blue/.DS_Store", "blue/._00.png", "Thumbs.db"):
        (data / other).touch()
    with pytest.raises(OnnxTrainError, match=r"file (blue/)?bad\.jpg: it .* --skip-bad-rows"):
        opened(resnet[0], data)
    strategy, rows = opened(resnet[0], data, skip_bad_rows=True)
    notices = " ".join(strategy.learner.corpus.train.dataset.notices)
    assert len(rows) == 12 and "1 row skipped as bad" in notices and "1 row left out" in notices
