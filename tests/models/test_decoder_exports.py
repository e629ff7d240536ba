"""Decoders from `torch.onnx.export`, with Optimum's interfaces, against Transformers."""

import copy
import functools
import json
import shutil

import graphs
import numpy as np
import onnx
import peft
import pytest
import reference
import torch
import transformers
from language import (
    genai_logits,
    make_rows,
    open_model,
    randomise,
    read_log,
    require_foreseen_sizes,
    worst_error,
)
from onnxruntime.quantization import QuantType, quantize_dynamic
from tiny_models import VOCABULARY, make_tokenizer
from torch_exports import export_decoder, perturbed

import onnxtrain
from onnxtrain import LoRA, OnnxTrainError, jobs
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.partition import stages

TOLERANCE = 1e-4
LORA = LoRA(rank=4, alpha=8)
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "gpt2": transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=96, **_COMMON),
    "llama": transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=96,
        tie_word_embeddings=True,
        **_COMMON,
    ),
}
CACHED = [(family, form) for family in CONFIGS for form in ("dynamo", "torchscript")]
OTHERS = [("llama", "merged"), ("llama", "no positions"), ("gpt2", "no cache")]
OTHERS += [("gpt2", "gemm head"), ("gpt2", "one row")]


@functools.cache
def source(family):
    torch.manual_seed(0)
    return perturbed(transformers.AutoModelForCausalLM.from_config(CONFIGS[family]))


class FlatHead(torch.nn.Linear):
    """Exports as a Gemm between two reshapes."""

    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:2], -1)


def merge_branches(first, later, apart):
    """One graph that runs either under an `If`. Equal weights lie once outside it, or `apart`."""
    shared = {}
    for model in () if apart else (first, later):
        names = {}
        for tensor in model.graph.initializer:
            names[tensor.name] = shared.setdefault(tensor.raw_data, copy.copy(tensor)).name
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
    then, otherwise = (
        onnx.helper.make_graph(
            model.graph.node, name, [], model.graph.output, model.graph.initializer if apart else ()
        )
        for model, name in ((later, "with_past"), (first, "no_past"))
    )
    outputs = ",".join(output.name for output in first.graph.output)
    switch = graphs.node("If", "use_cache_branch", outputs, then_branch=then, else_branch=otherwise)
    flag = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    inputs = [*later.graph.input, flag]
    graph = onnx.helper.make_graph([switch], "merged", inputs, first.graph.output, shared.values())
    return onnx.helper.make_model(graph, opset_imports=first.opset_import, ir_version=8)


def write_form(model, form, path):
    if form in ("dynamo", "torchscript"):
        export_decoder(model, path, form)
    elif form.startswith("merged"):
        first = onnx.load(export_decoder(model, path, "torchscript", past=False))
        onnx.save(
            merge_branches(
                first, onnx.load(export_decoder(model, path, "torchscript")), form != "merged"
            ),
            path,
        )
    elif form == "no positions":
        export_decoder(model, path, "torchscript", positions=False)
    elif form == "gemm head":
        model = copy.deepcopy(model)
        model.lm_head.__class__ = FlatHead
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(VOCABULARY))
        export_decoder(model, path, "torchscript")
    else:
        rows = 1 if form == "one row" else None
        export_decoder(model, path, "torchscript", past=False, present=False, rows=rows)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def folder(family, form):
        target = tmp_path_factory.mktemp(family)
        write_form(source(family), form, target / "model.onnx")
        CONFIGS[family].save_pretrained(target)
        make_tokenizer().save_pretrained(target)
        return target

    return folder


def with_lora(family, parameters):
    oracle = copy.deepcopy(source(family))
    return oracle, reference.add_lora(oracle, parameters, LORA.alpha / LORA.rank)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), CACHED + OTHERS)
def test_lora_matches_transformers(family, form, exported):
    model, rows = randomise(open_model(exported(family, form), (), LORA)), make_rows()
    assert len(model.tuning.adapters) == 2 * (4 if family == "gpt2" else 7)
    assert "may look across tokens" in model.padded_because
    loss = model.accumulate(rows)
    oracle, tensors = with_lora(family, model.parameters)
    expected = reference.mean_loss(oracle, rows)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=TOLERANCE)
    assert worst_error(model.gradients, {n: t.grad for n, t in tensors.items()}) < TOLERANCE


def test_lora_on_a_gemm_head_matches_transformers(exported):
    lora = LoRA(rank=4, alpha=8, targets=["lm_head", "c_fc"])
    model, rows = randomise(open_model(exported("gpt2", "gemm head"), (), lora)), make_rows()
    model.accumulate(rows)
    oracle, tensors = with_lora("gpt2", model.parameters)
    reference.mean_loss(oracle, rows).backward()
    assert worst_error(model.gradients, {n: t.grad for n, t in tensors.items()}) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), [("gpt2", "dynamo"), ("llama", "merged")])
def test_the_last_layer_matches_transformers(family, form, exported):
    model, rows = open_model(exported(family, form), ["last:1"]), make_rows()
    model.accumulate(rows)
    oracle = copy.deepcopy(source(family))
    reference.mean_loss(oracle, rows).backward()
    own = dict(oracle.named_parameters())
    last = [name for name in own if ".1." in name or ".ln_f." in name or ".norm." in name]
    assert sorted(model.tuning.weights.values()) == sorted(last)
    for key, name in model.tuning.weights.items():
        expected = own[name].grad.numpy()
        expected = expected.T if family == "llama" else expected
        assert graphs.relative_error(model.gradients[key], expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), CACHED + OTHERS[:3])
def test_a_run_deploys_and_generates(family, form, exported, finetune, cli, tmp_path):
    """The shipped model must follow Transformers with the run's adapter, token after token."""
    finetune("--steps", 3, "--lr", 2e-2, "--valid", "none", model=exported(family, form))
    run = tmp_path / "run"
    assert len(read_log(run)) == 3
    cli("export", run, "--format", "peft")
    oracle = peft.PeftModel.from_pretrained(copy.deepcopy(source(family)), run / "peft").eval()
    tokenizer = make_tokenizer()
    turn = [{"role": "user", "content": "what is red"}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    ids, options = ids["input_ids"], {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    new = oracle.generate(input_ids=ids, **options)[0, ids.shape[1] :]
    assert not torch.equal(new, source(family).generate(ids, **options)[0, ids.shape[1] :])
    printed = cli("generate", run / "model", "--prompt", "what is red", "--max-tokens", 6, "--json")
    (answer,) = json.loads(printed.out)["answers"]
    assert answer["model"] == tokenizer.decode(new, skip_special_tokens=True)

    for_genai = form not in ("merged", "no cache")
    assert (run / "model/genai_config.json").exists() == for_genai
    if for_genai:
        expected = oracle(input_ids=ids).logits[0, -1].detach()
        assert graphs.relative_error(genai_logits(run / "model", ids[0]), expected) < TOLERANCE


def test_branches_with_different_weights_are_refused(exported, finetune, tmp_path):
    folder = shutil.copytree(exported("llama", "merged apart"), tmp_path / "base")
    model = onnx.load(folder / "model.onnx")
    later = next(each.g for each in model.graph.node[0].attribute if each.name == "then_branch")
    later.initializer[-1].raw_data = bytes(len(later.initializer[-1].raw_data))
    onnx.save(model, folder / "model.onnx")
    assert "Training would not reach them" in finetune(model=folder, fails=True).err


@pytest.mark.parametrize("as_module", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["merged", "merged apart"])
def test_a_merged_decoder_ships_with_adapters_in_both_branches(form, as_module, exported, tmp_path):
    folder = exported("llama", form)
    model, decoder = randomise(open_model(folder, (), LORA)), Decoder(ModelFolder.at(folder))
    if as_module:
        module = onnxtrain.Module(folder / "model.onnx", lora=LORA)
        assert module.parameters.keys() == model.parameters.keys()
        for name, parameter in module.parameters.items():
            parameter[...] = model.parameters[name]
        module.export(tmp_path / "model.onnx")
    else:
        decoder.write(model.tuning.deployed(model.parameters), tmp_path, model.task.vocabulary)
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["If"]
    ids, session = make_rows([8])[0].ids[None], graphs.session(tmp_path / "model.onnx")
    expected = with_lora("llama", model.parameters)[0](torch.tensor(ids)).logits.detach()
    caches = decoder.empty_caches(1, decoder.caches)
    first = graphs.run(session, decoder.feeds(ids[:, :7], np.array([7])) | caches)
    caches = {past: first[present] for past, present in decoder.caches.items()}
    later = graphs.run(session, decoder.feeds(ids[:, 7:], np.array([8]), 7) | caches)
    logits = np.concatenate([first["logits"], later["logits"]], 1)
    assert graphs.relative_error(logits, expected) < TOLERANCE


@pytest.mark.slow
def test_a_merged_decoder_has_gradients_as_a_module(exported):
    folder = exported("llama", "merged apart")
    module = randomise(onnxtrain.Module(folder / "model.onnx", lora=LORA))
    decoder, ids = Decoder(ModelFolder.at(folder)), make_rows([8])[0].ids[None]
    feeds = decoder.feeds(ids, np.array([8])) | decoder.empty_caches(1, decoder.caches)
    outputs, saved = module.forward(feeds)
    dy = np.random.default_rng(0).normal(size=outputs["logits"].shape)
    module.backward(saved, {"logits": dy})
    oracle, tensors = with_lora("llama", module.parameters)
    oracle(torch.tensor(ids)).logits.backward(torch.tensor(dy))
    assert worst_error(module.gradients, {n: t.grad for n, t in tensors.items()}) < TOLERANCE


@pytest.mark.slow
def test_optimums_folder_ships_in_its_own_layout(exported, chat_file, tmp_path, capfd):
    folder = shutil.copytree(exported("llama", "merged"), tmp_path / "base")
    (folder / "model.onnx").rename(folder / "decoder_model_merged.onnx")
    shutil.copy(exported("llama", "no cache") / "model.onnx", folder / "decoder_model.onnx")
    run = onnxtrain.finetune(folder, chat_file, tmp_path / "run", steps=2, report_to="none")
    shipped = run.export("source")
    assert "Left out: decoder_model.onnx" in capfd.readouterr().err
    before, after = ({file.name for file in each.iterdir()} for each in (folder, shipped))
    assert before - after == {"decoder_model.onnx"}
    graph = onnx.load(shipped / "decoder_model_merged.onnx", load_external_data=False).graph
    assert [node.op_type for node in graph.node] == ["If"]
    assert not any(tensor.external_data for tensor in graph.initializer)
    assert jobs.evaluate(shipped, chat_file)["loss"] == run.evaluate(chat_file)["tuned_loss"]
    small = jobs.export(run.path, "source", tmp_path / "small", adapter_bits=8)
    assert small["8_bit_adapters_loss"] == pytest.approx(small["float_adapters_loss"], rel=1e-3)


def with_weights_of(quantized, model):
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in quantized.graph.initializer}
    for tensor in model.graph.initializer:
        parts = [stored.get(f"{tensor.name}_{p}") for p in ("quantized", "zero_point", "scale")]
        if parts[0] is not None:
            weight = (parts[0].astype(np.float32) - parts[1]) * parts[2]
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight, tensor.name))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), [("gpt2", "torchscript"), ("llama", "merged")])
def test_an_int8_decoder_has_nearly_the_float_gradients(family, form, exported, cli, tmp_path):
    folder, rows = exported(family, form), make_rows()
    path = shutil.copytree(folder, tmp_path / "int8") / "model.onnx"
    options = {"weight_type": QuantType.QInt8, "extra_options": {"EnableSubgraph": True}}
    # Without VNNI, the runtime's kernel saturates on weights that use all eight bits.
    quantize_dynamic(folder / "model.onnx", path, per_channel=True, reduce_range=True, **options)
    # With the same rounded weights, only the rounding of activations tells the two apart.
    floats = shutil.copytree(folder, tmp_path / "float") / "model.onnx"
    onnx.save(with_weights_of(onnx.load(path), onnx.load(floats)), floats)
    exact, rounded = (randomise(open_model(each, (), LORA)) for each in (floats, path))
    assert rounded.accumulate(rows) == pytest.approx(exact.accumulate(rows), rel=1e-2)
    assert worst_error(rounded.gradients, exact.gradients) < 0.1
    (tuned := tmp_path / "tuned").mkdir()
    deployed = rounded.tuning.deployed(rounded.parameters)
    Decoder(ModelFolder.at(path)).write(deployed, tuned, rounded.task.vocabulary)
    cli("generate", tuned, "--prompt", "what is red", "--max-tokens", 3)


def test_a_decoder_without_a_causal_mask_is_refused(exported, tmp_path):
    shutil.copytree(exported("gpt2", "no cache"), tmp_path, dirs_exist_ok=True)
    model = onnx.load(tmp_path / "model.onnx")
    (compare,) = (node for node in model.graph.node if node.op_type == "LessOrEqual")
    compare.op_type = "GreaterOrEqual"
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(OnnxTrainError, match="is not causal"):
        open_model(tmp_path, (), LORA)


def test_a_fixed_length_is_refused(exported, tmp_path):
    shutil.copytree(exported("gpt2", "no cache"), tmp_path, dirs_exist_ok=True)
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(OnnxTrainError, match="dynamic axes"):
        open_model(tmp_path, (), LORA)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "form"), CACHED + OTHERS)
def test_sizes_are_foreseen(family, form, exported, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 5000)
    require_foreseen_sizes(open_model(exported(family, form), (), LORA))
