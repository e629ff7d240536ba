"""An encoder runs on its real tokens alone, but only where padding cannot matter."""

import functools
import shutil

import graphs
import numpy as np
import onnx
import pytest
import torch
import transformers
from graphs import node
from language import Trained, open_task
from onnxruntime.quantization import quantize_dynamic
from tiny_models import VOCABULARY, make_tokenizer
from torch_exports import Positional, export, perturbed

from onnxtrain import LoRA
from onnxtrain.data.labelled import Example
from onnxtrain.models import encoder_unpadding
from onnxtrain.models.encoder import MASK, Encoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.passes import unpadding
from onnxtrain.tasks.classify import Classify

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporters'.
LABELS = ["blue", "green", "red"]
WIDTH = 16


def hidden(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask)[0]


def masked_mean(model, ids, mask):
    return (hidden(model, ids, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def save(folder, family="Bert", exporter="torchscript", attention="eager", call=hidden, head=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"hidden_dim": 32, "num_hidden_layers": 2, "max_position_embeddings": 40}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY,
        attn_implementation=attention,
        id2label=dict(enumerate(LABELS)),
        **sizes,
    )
    kind = "ForSequenceClassification" if head else "Model"
    model = perturbed(getattr(transformers, family + kind)(config))
    make_tokenizer(None).save_pretrained(folder)
    config.save_pretrained(folder)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    inputs = {"input_ids": 5 * mask, MASK: mask}
    axes = {name: {0: "rows", 1: "length"} for name in inputs}
    outputs = ["logits" if head else "features"]
    export(Positional(model, call), inputs, axes, outputs, folder / "model.onnx", exporter)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def task(tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text("text,label\n" + "".join(f"what is {label},{label}\n" for label in LABELS))

    def make(folder, train="all", unpad=True):
        notices = []
        observer = Observer()
        observer.notify = notices.append
        trained = ((), LoRA()) if train == "lora" else ([train], None)
        with pytest.MonkeyPatch.context() as patch:
            if not unpad:
                patch.setattr(Encoder, "needs_padding", lambda _: "a test asks")
            made = Trained(open_task(Classify, folder, *trained, str(data), observer))
        made.notices = [notice for notice in notices if "padding" in notice]
        return made

    return make


def uneven_rows():
    random = np.random.default_rng(0)
    return [
        Example(random.integers(3, VOCABULARY, length), LABELS[length % 3])
        for length in (31, 1, 2, 9, 2, 17)
    ]


def assert_packed_like_padded(make):
    packed, padded = make(), make(unpad=False)
    assert packed.padded_because is None and not packed.notices
    for each in (packed, padded):
        random = np.random.default_rng(1)
        for name, parameter in each.parameters.items():
            if "lora_B" in name:
                parameter[...] = random.normal(0, 0.1, parameter.shape)
    rows = uneven_rows()
    assert packed.accumulate(rows) == pytest.approx(padded.accumulate(rows), rel=1e-5)
    largest = max(map(np.linalg.norm, padded.gradients.values()))
    for name, expected in padded.gradients.items():
        # A key's bias has no gradient but for rounding.
        allowed = 1e-4 * np.linalg.norm(expected) + 1e-7 * largest
        assert np.linalg.norm(packed.gradients[name] - expected) <= allowed, name
    return packed, padded


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"attention": "sdpa", "head": True},
        {"exporter": "dynamo", "attention": "sdpa"},
        {"exporter": "dynamo", "family": "Roberta", "head": True},
        {"family": "DistilBert", "call": masked_mean},
        {"family": "MPNet"},
    ],
    ids=lambda options: "-".join(getattr(v, "__name__", str(v)) for v in options.values()),
)
def test_packed_and_padded_agree(options, task, tmp_path):
    assert_packed_like_padded(functools.partial(task, save(tmp_path / "model", **options)))


@pytest.mark.parametrize("train", ["all", "lora"])
def test_layers_see_real_tokens_only_and_the_export_is_the_same(
    train, bert, task, tmp_path, monkeypatch
):
    packed, pack = [], unpadding.drop_padding

    def record(model, *arguments):
        pack(model, *arguments)
        packed.append(model.graph)

    monkeypatch.setattr(unpadding, "drop_padding", record)
    tasks = assert_packed_like_padded(functools.partial(task, bert, train))
    products = [node for node in packed[-1] if node.op_type.endswith("MatMul")]
    layers = [node for node in products if len(node.inputs[1].shape) == 2]
    assert len(layers) >= 12 and all(node.outputs[0].shape[0] == 1 for node in layers)
    assert sum(node.op_type == "Spread" for node in packed[-1]) == 2 * 3 + 1
    written = []
    for index, each in enumerate(tasks):
        (target := tmp_path / str(index)).mkdir()
        each.task.write(each.parameters, target)
        written.append({path.name: path.read_bytes() for path in target.iterdir()})
    assert written[0] == written[1]


@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention"])
def test_fused_attention_is_packed(operator, bert, task, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "qkv_bias": (3 * WIDTH,)}
    shapes |= {"out": (WIDTH, WIDTH), "norm": (WIDTH,)}
    weights = {n: random.normal(0, 0.4, shape).astype(np.float32) for n, shape in shapes.items()}
    fused = f"{graphs.MICROSOFT}.{operator}"
    attention = [node(fused, "x,qkv,qkv_bias,mask", "mixed", num_heads=2)]
    if operator == "MultiHeadAttention":
        attention = [
            node("MatMul", "x,qkv", "all"),
            node("Split", "all", "q,k,v", axis=2, num_outputs=3),
            node(fused, "q,k,v,qkv_bias,mask", "mixed", num_heads=2),
        ]
    nodes = [
        node("Cast", MASK, "mask", to=onnx.TensorProto.INT32),
        node("Gather", "words,input_ids", "embedded"),
        node("LayerNormalization", "embedded,norm", "x"),
        *attention,
        node("MatMul", "mixed,out", "projected"),
        node("Add", "projected,x"),
    ]
    inputs = dict.fromkeys(["input_ids", MASK], np.ones((1, 1), np.int64))
    folder = shutil.copytree(bert, tmp_path / "model")
    onnx.save(graphs.model(nodes, inputs, weights=weights), folder / "model.onnx")
    assert_packed_like_padded(functools.partial(task, folder))


def faintly_unmasked(model, ids, mask):
    """Padding matters too little for a trial to show, until training changes the weights."""
    features = hidden(model, ids, mask)
    return features[:, 0] + 1e-9 * features.mean(1)


LEAKS = {
    "attention without the mask": lambda m, ids, mask: m(input_ids=ids)[0] * mask[..., None],
    "a plain mean": lambda *inputs: hidden(*inputs).mean(1),
    "the last position": lambda *inputs: hidden(*inputs)[:, -1],
    "neighbours": lambda *inputs: hidden(*inputs).flip(1).cumsum(1),
    "faint": faintly_unmasked,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", [*LEAKS, "int8"])
def test_a_model_whose_padding_matters_runs_padded(form, bert, task, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    if form == "int8":
        quantize_dynamic(bert / "model.onnx", folder / "model.onnx")
    else:
        save(folder, call=LEAKS[form])
    made, rows = task(folder, "lora"), uneven_rows()
    assert "padding" in made.padded_because and len(made.notices) == 1
    assert made.accumulate(rows) == task(folder, "lora", unpad=False).accumulate(rows)


def test_the_trial_catches_what_the_proof_would_miss(task, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder_unpadding, "leak", lambda *_: None)
    folder = save(tmp_path / "model", call=LEAKS["a plain mean"])
    assert "other logits" in task(folder).padded_because


def test_dropout_runs_packed_and_only_in_training(bert, task, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "model")
    model = onnx.load(folder / "model.onnx")
    for index, each in reversed(list(enumerate(model.graph.node))):
        if each.op_type in ("Softmax", "MatMul"):
            name, each.output[0] = each.output[0], f"kept{index}"
            model.graph.node.insert(index + 1, node("Dropout", each.output[0], name))
    onnx.save(model, folder / "model.onnx")
    dropping, plain, rows = task(folder), task(bert), uneven_rows()
    assert dropping.padded_because is None
    assert dropping.accumulate(rows) == dropping.accumulate(rows) != plain.accumulate(rows)
    scores = [each.strategy.score(rows) for each in (dropping, plain)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize(
    ("lengths", "budget", "sizes"),
    [
        (range(10, 42), 2048, [32]),
        ([10] * 31 + [400], 2048, [31, 1]),
        ([10] * 8, 40, [4, 4]),
        ([1] * 7 + [30], 40, [7, 1]),
        ([50, 60], 40, [1, 1]),
    ],
)
def test_slices_are_few_and_within_the_budget(lengths, budget, sizes, bert):
    encoder = Encoder(ModelFolder.at(bert))
    slices = encoder.micro_batches(
        [Example(np.ones(length, np.int64)) for length in lengths], budget, unpadded=True
    )
    assert [len(places) for places, _ in slices] == sizes
