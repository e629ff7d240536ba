"""Helpers for tests of language models."""

import dataclasses
import json
from types import SimpleNamespace

import graphs
import numpy as np
import onnx
import onnxruntime_genai
import pytest
import reference
import torch
from rows import reading
from tiny_models import VOCABULARY

from onnxtrain import LoRA
from onnxtrain.data.tokenizer import Row
from onnxtrain.models import decoder_graph
from onnxtrain.models.folder import ModelFolder
from onnxtrain.observer import Observer
from onnxtrain.passes import unpadding
from onnxtrain.runtime.program import Keep
from onnxtrain.tasks.causal_lm import CausalLM
from onnxtrain.tasks.task import Recipe
from onnxtrain.training.step import Strategy

TOLERANCE = 1e-4
LORA = LoRA(rank=4, alpha=8)
EXACT = "accuracy_level=0"  # The builder's default rounds activations, in deployment only.


def make_rows(lengths=(14, 5, 9, 11), seed=0):
    """Rows with a common start, repeated ids, and targets both inside that start and after it."""
    random = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        ids = np.concatenate([[1, 7, 7], random.integers(0, VOCABULARY, length - 3)])
        supervised = random.random(length) < 0.6
        supervised[:4] = [False, False, True, True]
        rows.append(Row(ids, supervised))
    return rows


def open_task(kind, folder, trainable=(), lora=None, data="", observer=None, **recipe):
    recipe = Recipe(trainable=trainable, lora=lora, **recipe)
    return kind(
        kind.opens(ModelFolder.at(folder)),
        reading(data=data, max_length=40),
        recipe,
        observer or Observer(),
    )


class Trained:
    """A task in one process, with the names of its network."""

    def __init__(self, task):
        self.task, self.strategy = task, Strategy()
        self.strategy.adopt(task)
        self.program, self.padded_because = task.network.program(True), task.padded_because

    def __getattr__(self, name):
        return getattr(self.task.network, name)

    def accumulate(self, rows, smoothing=0.0):
        self.task.recipe = dataclasses.replace(self.task.recipe, label_smoothing=smoothing)
        return self.strategy.accumulate(rows, 0)["loss"]

    def total_loss(self, rows):
        return self.strategy.score(rows)[0]

    def tape(self, rows):
        """Of the rows' first micro-batch."""
        feeds = next(self.task.micro_batches(rows, True))
        return self.program.forward(feeds, self.parameters, Keep.ACTIVATIONS)[1]

    def limit_tokens(self, most):
        self.task.micro_batch_tokens = most
        for stage in self.program.stages:
            stage.most_tokens = most

    def demand(self, rows, longest):
        self.task.recipe = dataclasses.replace(self.task.recipe, batch_size=rows)
        self.task.corpus = SimpleNamespace(longest=longest)
        return self.task.demand()


def open_model(folder, *arguments, unpad=True, **recipe):
    with pytest.MonkeyPatch.context() as patch:
        if not unpad:
            because = SimpleNamespace(obstacle=lambda *_: "a test asks", unpad=unpadding.unpad)
            patch.setattr(decoder_graph, "unpadding", because)
        return Trained(open_task(CausalLM, folder, *arguments, **recipe))


def randomise(model, seed=1):
    """A zero B would hide a wrong gradient for A."""
    random = np.random.default_rng(seed)
    for name, parameter in model.parameters.items():
        if "lora_B" in name:
            parameter[...] = random.normal(0, 0.05, parameter.shape)
    return model


def worst_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(graphs.relative_error(actual[name], expected[name]) for name in expected)


def check_lora(original, folder, rows, lora=LORA, smoothing=0.0, adjust=None):
    model = randomise(open_model(folder, (), lora))
    loss = model.accumulate(rows, smoothing)
    oracle = reference.transformers_model(original, folder)
    oracle = adjust(oracle, folder) if adjust else oracle
    tensors = reference.add_lora(oracle, model.parameters, lora.alpha / lora.rank)
    expected = reference.mean_loss(oracle, rows, smoothing)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE)
    assert worst_error(model.gradients, {n: t.grad for n, t in tensors.items()}) < TOLERANCE
    return model


def stock_loss(graph, rows):
    """The mean loss of a model file on the stock runtime, a row at a time."""
    session, total = graphs.session(graph), 0
    windows = {
        name: attribute.i
        for node in onnx.load(graph, load_external_data=False).graph.node
        if any(each.name == "sliding_window_cache" for each in node.attribute)
        for attribute in node.attribute
        if attribute.name == "local_window_size"
        for name in node.input[3:5]
    }
    width = json.loads((graph.parent / "genai_config.json").read_text())["model"]["decoder"]
    for row in rows:
        ids, feeds = np.asarray(row.ids, np.int64)[None], {}
        for each in session.get_inputs():
            if each.name.startswith("past"):
                sizes = [1, 0, windows.get(each.name, 0), width["head_size"]]
                shape = [
                    a if isinstance(a, int) else b for a, b in zip(each.shape, sizes, strict=False)
                ]
                feeds[each.name] = np.zeros(shape, "f2" if "16" in each.type else "f4")
            elif each.name == "position_ids":
                feeds[each.name] = np.tile(np.arange(ids.size), [3, 1, 1][-len(each.shape) :])
        feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        logits = torch.tensor(session.run(["logits"], feeds)[0][0, :-1]).double()
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(ids[0, 1:]), reduction="none"
        )
        total += losses[row.supervised[1:]].sum().item()
    return total / sum(row.supervised.sum() for row in rows)


def genai_generator(folder, ids, adapter=None):
    model = onnxruntime_genai.Model(str(folder))
    parameters = onnxruntime_genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=64)
    generator = onnxruntime_genai.Generator(model, parameters)
    if adapter:
        adapters = onnxruntime_genai.Adapters(model)
        adapters.load(str(adapter), "tuned")
        generator.set_active_adapter(adapters, "tuned")
    generator.append_tokens(np.asarray(ids, np.int32))
    return generator


def genai_logits(folder, ids, adapter=None):
    """The logits for the token after `ids`, from onnxruntime-genai."""
    return np.array(genai_generator(folder, ids, adapter).get_logits()).ravel()


def genai_prompt(folder, turns):
    tokenizer = onnxruntime_genai.Tokenizer(onnxruntime_genai.Model(str(folder)))
    return tokenizer.apply_chat_template(json.dumps(turns), add_generation_prompt=True)


def read_log(run):
    """The run's metrics, without the timings."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in each.items() if key != "seconds"} for each in records]


def stored_bytes(folder):
    return {
        each.name: onnx.numpy_helper.to_array(each).tobytes()
        for each in onnx.load(folder / "model.onnx").graph.initializer
    }


def require_foreseen_sizes(model):
    """What a micro-batch really saves is what its footprint foresees, or a little less."""
    rows = make_rows([90, 85, 88])
    footprint = model.demand(3, 90).footprint
    feeds, tape = next(model.task.micro_batches(rows, True)), model.tape(rows)
    saved = {id(array): array.nbytes for stage in tape.stages for array in stage.values()}
    extent = footprint.ruler.extent_of(feeds)
    assert 0.95 < footprint.kept(extent) / sum(saved.values()) < 1.4
    assert footprint.peaks(extent)[0] > footprint.kept(extent)
