"""Stage folders, trained from C++ and by two peers, against the whole model in Python."""

import itertools
import json
import subprocess
import sys

import graphs
import numpy as np
import onnx
import pytest
import ranks
import safetensors.numpy
import tools
import vision_models
from graphs import node, relative_error

import onnxtrain
from examples import spirals
from onnxtrain import LoRA, Module
from tests.partition.test_split import decoder_inputs

EXAMPLES = tools.ROOT / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter's.


@pytest.fixture(scope="module")
def cpp(tmp_path_factory):
    prefix, _ = tools.installed("lib/libonnxruntime.*")
    build = tmp_path_factory.mktemp("cpp")
    configure = ["cmake", "-S", EXAMPLES / "cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"]
    for command in (configure, ["cmake", "--build", build]):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return lambda *arguments: subprocess.run(
        [build / "train", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.fixture
def job(request, built, tmp_path):
    """A model, its batches, the options of `split`, and the same choices for a `Module`."""
    random, path = np.random.default_rng(0), tmp_path / "model.onnx"
    options, choices = [], {"loss": onnxtrain.CrossEntropy()}
    if request.param == "spirals":
        onnx.save(spirals.model(random), path)
        batches = spirals.batches(random, count=21)
    elif request.param == "convolutions":
        path, _ = vision_models.export(
            vision_models.seeded(vision_models.MobileNetBlock), tmp_path, dynamo=False
        )
        x = random.normal(size=(6, 4, 3, 16, 16)).astype(np.float32)
        shape = graphs.run(path, {"x": x[0]})["y"].shape
        batches = {"x": x, "target": random.normal(size=(6, *shape)).astype(np.float32)}
        options, choices = ["--optimizer", "sgd"], {"loss": onnxtrain.MSE()}
    else:
        path = built("llama", "fp32" if request.param == "tied" else "int4") / "model.onnx"
        batches = {name: np.stack([array] * 8) for name, array in decoder_inputs(path).items()}
        # What attention gives for padding differs between versions of the runtime.
        labels = random.integers(0, 300, batches["input_ids"].shape)
        batches["labels"] = np.where(batches["attention_mask"], labels, -100)
        options, chosen = {
            "int4": (["--rank", 4], {"lora": LoRA(rank=4)}),
            "tied": (["--train", "all"], {}),
            "last layer": (
                ["--train", "layers.1.mlp.down_proj"],
                {"trainable": "layers.1.mlp.down_proj"},
            ),
        }[request.param]
        choices |= chosen
    safetensors.numpy.save_file(batches, tmp_path / "batches.safetensors")
    return path, batches, options, choices


def whole_model(path, batches, choices, kind, lr):
    """Two batches make an update, as in both examples."""
    module, losses = Module(path, **choices), []
    optimizer = kind(module, lr)
    each = [dict(zip(batches, rows, strict=True)) for rows in zip(*batches.values(), strict=True)]
    for start in range(0, len(each), 2):
        passes = [module.forward(batch) for batch in each[start : start + 2]]
        for _, saved in passes:
            module.backward(saved, {"loss": 1 / len(passes)})
        losses.append(np.mean([outputs["loss"] for outputs, _ in passes]))
        optimizer.step()
        module.zero_grad()
    return module, losses


def assert_same_model(joined, module, batches):
    ours = Module(joined, trainable=[]).eval()
    expected, _ = module.eval().forward({name: batches[name][0] for name in module.input_names})
    found, _ = ours.forward({name: batches[name][0] for name in ours.input_names})
    assert max(relative_error(found[name], expected[name]) for name in found) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["spirals", "convolutions", "int4", "tied", "last layer"], indirect=True
)
def test_cpp_gives_the_losses_of_python(job, cpp, cli, tmp_path):
    path, batches, options, choices = job
    cli("split", path, "--stages", 2, "--output", tmp_path / "stages", *options)
    done = cpp(tmp_path / "stages", tmp_path / "batches.safetensors", 2e-3)
    assert done.returncode == 0, done.stderr
    kind = onnxtrain.SGD if "sgd" in options else onnxtrain.AdamW
    module, losses = whole_model(path, batches, choices, kind, 2e-3)
    assert list(map(float, done.stdout.split())) == pytest.approx(losses, rel=1e-5)
    cli("join", tmp_path / "stages", "--output", tmp_path / "joined.onnx")
    assert_same_model(tmp_path / "joined.onnx", module, batches)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["spirals"], indirect=True)
def test_two_peers_give_the_losses_of_one_process(job, cli, tmp_path):
    path, batches, _, choices = job
    cli("split", path, "--stages", 2, "--output", tmp_path / "stages")
    port, exports = str(ranks.free_port()), [tmp_path / f"{index}.onnx" for index in range(2)]
    peers = [
        subprocess.Popen(
            [
                *(sys.executable, EXAMPLES / "two_peers.py", role, "--port", port),
                *(tmp_path / f"stages/stage-{index}/model.onnx", tmp_path / "batches.safetensors"),
                exports[index],
            ],
            stdout=subprocess.PIPE,
        )
        for index, role in enumerate(["first", "second"])
    ]
    try:
        printed = [peer.communicate(timeout=90)[0] for peer in peers]
    finally:
        for peer in peers:
            peer.kill()
    module, losses = whole_model(path, batches, choices, onnxtrain.AdamW, 1e-2)
    assert list(map(float, printed[1].split())) == pytest.approx(losses, rel=1e-5)
    cli("join", *exports, "--output", tmp_path / "joined.onnx")
    assert_same_model(tmp_path / "joined.onnx", module, batches)


def test_the_manifests_name_every_tensor_and_fit_together(cli, built, tmp_path):
    shown = cli("split", built(), "--stages", 3, "--output", tmp_path / "stages").out
    assert shown.count("sends") == 2 and "cross-entropy" in shown

    def names(stage, graph, side, role):
        return {each["name"] for each in stage["graphs"][graph][side] if each["role"] == role}

    folders = sorted((tmp_path / "stages").iterdir())
    stages = [json.loads((folder / "manifest.json").read_text()) for folder in folders]
    documented = (tools.ROOT / "docs/splitting.md").read_text()
    for folder, stage in zip(folders, stages, strict=True):
        assert stage["format_version"] == 1
        for graph in stage["graphs"].values():
            stored = onnx.load(folder / graph["file"], load_external_data=False).graph
            for side, values in (("inputs", stored.input), ("outputs", stored.output)):
                assert [each["name"] for each in graph[side]] == [value.name for value in values]
                assert all(f"`{each['role']}`" in documented for each in graph[side])
            graphs.session(folder / graph["file"])
        weights = onnx.load(folder / "model.onnx").graph.initializer
        assert (folder / "weights.data").stat().st_size < sum(
            len(w.raw_data) + 4096 for w in weights
        )
    for before, after in itertools.pairwise(stages):
        sent = names(before, "forward", "outputs", "sent")
        assert sent == names(after, "forward", "inputs", "received")
        back = names(after, "backward", "outputs", "input_gradient")
        assert back and back == names(before, "backward", "inputs", "output_gradient")


def test_a_loss_may_be_a_graph(cli, tmp_path):
    onnx.save(graphs.mlp()[0], tmp_path / "model.onnx")
    feeds = {"y": np.float32([[1, 2, 3]]), "prices": np.float32([[4, 5, 6]])}
    onnx.save(
        graphs.model([node("Mul", "y,prices", "cost")], feeds, "cost"), tmp_path / "cost.onnx"
    )
    options = ["--at", "fc1", "--loss", tmp_path / "cost.onnx", "--output", tmp_path / "stages"]
    cli("split", tmp_path / "model.onnx", *options)
    results = graphs.run(tmp_path / "stages/stage-1/loss.onnx", feeds)
    assert results["loss"] == pytest.approx(32 / 3)
    np.testing.assert_allclose(results["y.grad"], feeds["prices"] / 3, rtol=1e-6)


def test_mistakes_are_named(cli, tmp_path):
    model, stages = tmp_path / "model.onnx", tmp_path / "stages"
    onnx.save(graphs.mlp()[0], model)
    for options, message in [
        ((), "either --stages"),
        (("--stages", 2, "--loss", "hinge"), "neither a file nor one of"),
        (("--stages", 2, "--train", "fc9"), '"fc9" matches no weight'),
    ]:
        assert message in cli("split", model, "--output", stages, *options, fails=True).err
        assert not stages.exists()
    cli("split", model, "--stages", 2, "--output", stages)
    assert "is not empty" in cli("split", model, "--stages", 2, "--output", stages, fails=True).err
    assert "exists" in cli("join", stages, "--output", model, fails=True).err
    for name, contents, message in [
        ("parameters.safetensors", safetensors.numpy.save({}), "lacks fc2.weight"),
        ("parameters.safetensors", b"torn", "cannot be read"),
        ("manifest.json", b'{"format_version": 1}', "is not a stage's"),
        ("manifest.json", b'{"format_version": 3}', "Upgrade onnxtrain"),
    ]:
        (stages / "stage-1" / name).write_bytes(contents)
        assert message in cli("join", stages, "--output", tmp_path / "new.onnx", fails=True).err
