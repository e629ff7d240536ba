"""Helpers for tests of language models."""

import json

import graphs
import numpy as np
import onnx
import onnxruntime_genai
from tiny_models import VOCABULARY

from onnxtrain.data.tokenizer import Row
from onnxtrain.runtime.program import Keep
from onnxtrain.tasks.language.causal_lm import CausalLM
from onnxtrain.tasks.language.decoder import Decoder
from onnxtrain.tasks.model_folder import ModelFolder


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


def open_model(folder, *arguments, **options):
    return CausalLM(Decoder(ModelFolder.at(folder)), *arguments, **options)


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
    """What a slice really saves is what its footprint foresees, or a little less."""
    rows = make_rows([90, 85, 88])
    footprint = model.demand(3, 90).footprint
    feeds, _, _ = model._batch(next(model._slices(rows)))
    _, tape = model.program.forward(feeds, model.parameters, Keep.ACTIVATIONS)
    saved = {id(array): array.nbytes for stage in tape.stages for array in stage.values()}
    extent = footprint.extent_of(feeds)
    assert 0.95 < footprint.kept(extent) / sum(saved.values()) < 1.4
    assert footprint.peaks(extent)[0] > footprint.kept(extent)
