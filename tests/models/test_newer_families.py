"""Experts, hybrids, three-axis positions and builds for GPUs, from the real builder."""

import json
import shutil

import graphs
import numpy as np
import onnx
import onnxruntime_genai
import pytest
import reference
import tiny_models
import torch
from language import (
    EXACT,
    LORA,
    TOLERANCE,
    check_lora,
    genai_generator,
    genai_logits,
    make_rows,
    open_model,
    open_task,
    randomise,
    require_foreseen_sizes,
    stock_loss,
    worst_error,
)
from tiny_models import GPU_BUILDS, WHOLLY_CHECKED

import onnxtrain
from onnxtrain import jobs
from onnxtrain.data.tokenizer import Row
from onnxtrain.models.decoder import Decoder
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.generation import Generator
from onnxtrain.partition import stages
from onnxtrain.runtime.compute import Compute
from onnxtrain.tasks.causal_lm import CausalLM

WITH_EXPERTS = ["lfm2-moe", "qwen3.5-moe", "gpt-oss"]


def slow_but(quick, names):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in names]


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)


def long_rows():
    """They span chunks of the recurrence, and one shares more than a chunk with another."""
    rows = make_rows([75, 5, 41, 32])
    ids = np.concatenate([rows[0].ids[:37], rows[2].ids[-9:]])
    return [*rows, Row(ids, np.arange(len(ids)) > 30)]


def norm(gradients):
    return np.sqrt(sum(np.square(each).sum() for each in gradients.values()))


@pytest.mark.parametrize("precision", slow_but(["int4"], ["int4", "fp32"]))
@pytest.mark.parametrize("family", slow_but(WITH_EXPERTS, WHOLLY_CHECKED))
def test_lora_matches_transformers_and_the_stock_runtime(family, precision, original, built):
    folder, rows = built(family, precision, EXACT), long_rows()
    first = open_model(folder, (), LORA).accumulate(rows)
    assert first == pytest.approx(stock_loss(folder / "model.onnx", rows), rel=1e-5)
    model = check_lora(original(family), folder, rows)
    assert model.padded_because is None
    assert not any("router" in name for name in model.parameters)
    if precision == "int4":
        rounded = randomise(open_model(folder, (), LORA, compute=Compute.named("cpu", "int8")))
        rounded.accumulate(rows)
        assert not rounded.program.notices
        assert norm(rounded.gradients) == pytest.approx(norm(model.gradients), rel=0.05)


@pytest.mark.parametrize("family", slow_but([], WITH_EXPERTS))
def test_stock_operators_give_the_same(family, original, built, without_kernels):
    assert (
        check_lora(original(family), built(family, "int4", EXACT), long_rows()).padded_because
        is None
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [("qmoe_block_size=0",), ("qmoe_block_size=64",), ("use_8bits_moe=true",)]
)
def test_other_forms_of_experts(options, original, built):
    check_lora(original("lfm2-moe"), built("lfm2-moe", "int4", *options), make_rows())


@pytest.mark.parametrize("family", slow_but([], WITH_EXPERTS))
def test_a_router_takes_lora_when_it_is_named(family, original, built):
    """A router is no module of its own in Transformers, so its update goes into its weight."""
    folder, rows = built(family, "int4", EXACT), make_rows()
    model = randomise(open_model(folder, (), onnxtrain.LoRA(rank=2, alpha=2, targets="router")))
    model.accumulate(rows)
    oracle = reference.transformers_model(original(family), folder)
    routers = {
        reference.our_name(n.removesuffix(".weight")): p for n, p in oracle.named_parameters()
    }
    pairs = {n: [model.parameters[x] for x in (a.a, a.b)] for n, a in model.tuning.adapters.items()}
    for name, (a, b) in pairs.items():
        routers[name].data += torch.tensor(b @ a)
    reference.mean_loss(oracle, rows).backward()
    expected = {}
    for name, (a, b) in pairs.items():
        whole = routers[name].grad.numpy()
        expected |= {f"{name}.lora_A.weight": b.T @ whole, f"{name}.lora_B.weight": whole @ a.T}
    assert worst_error(model.gradients, expected) < TOLERANCE


@pytest.mark.parametrize("precision", slow_but([], ["int4", "fp32"]))
@pytest.mark.parametrize("family", WHOLLY_CHECKED)
def test_a_run_ships_a_better_model(family, precision, built, chat_file, tmp_path, capfd):
    folder = built(family, precision)
    options = {"rank": 4, "lr": 5e-3, "steps": 6, "valid": chat_file}
    run = onnxtrain.finetune(folder, chat_file, tmp_path / "run", **options)
    assert ("LoRA leaves out the experts" in capfd.readouterr().err) == (family in WITH_EXPERTS)
    assert run.summary["precision"] == ("int8" if precision == "int4" else "fp32")
    task = open_task(CausalLM, folder, data=str(chat_file))
    rows = list(task.corpus.read(chat_file))
    before, after = (stock_loss(each / "model.onnx", rows) for each in (folder, run.model))
    assert after < before - 0.3
    assert np.isfinite(genai_logits(run.model, rows[0].ids)).all()
    tokenizer = onnxruntime_genai.Tokenizer(onnxruntime_genai.Model(str(run.model)))
    assert tokenizer.decode(tokenizer.encode("red green")) == "red green"


@pytest.mark.parametrize(
    "family", slow_but(["qwen3.5-moe"], ["lfm2-moe", "qwen3.5-moe", "qwen3-vl"])
)
def test_generation_carries_the_states(family, built):
    folder, prompt = built(family, "int4", EXACT), [1, 7, 9, 200, 31]
    generator = genai_generator(folder, prompt)
    for _ in range(8):
        generator.generate_next_token()
    ours = Generator(Decoder(ModelFolder.at(folder)))
    assert list(ours.tokens(prompt, 8)) == generator.get_sequence(0)[5:].tolist()


@pytest.mark.parametrize("family", slow_but([], WITH_EXPERTS))
def test_whole_experts_train_and_deploy(family, built, tmp_path):
    folder, rows = built(family, "int4", EXACT), make_rows()
    model = open_model(folder, ["all"])
    before = model.accumulate(rows)
    assert "experts.gate_up_proj.weight" in " ".join(model.tuning.dequantized)
    assert before == pytest.approx(stock_loss(folder / "model.onnx", rows), rel=1e-5)
    for name, parameter in model.parameters.items():  # So short a step that no route changes.
        parameter -= 1e-3 * model.gradients[name] / norm(model.gradients) ** 2
    model.task.model.write(model.deployed(model.parameters), tmp_path, model.task.vocabulary)
    fall = before - stock_loss(tmp_path / "model.onnx", rows)
    assert fall == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("family", slow_but([], ["lfm2-moe", "qwen3.5-moe", "gpt-oss", "qwen3-vl"]))
def test_inspect_and_check_pass(family, built):
    folder = built(family, "int4", EXACT)
    found = jobs.inspect(folder)
    assert not found["blockers"] and all(weight["trainable"] for weight in found["weights"])
    assert ("QMoE" in {weight["operator"] for weight in found["weights"]}) == (
        family in WITH_EXPERTS
    )
    checked = jobs.check(folder, weights=6)
    assert checked["passed"] and checked["forward_error"] < 1e-5


@pytest.mark.parametrize("family", slow_but([], WITH_EXPERTS))
def test_the_plan_foresees_what_is_saved(family, built):
    require_foreseen_sizes(open_model(built(family, "int4", EXACT), (), LORA))


@pytest.mark.slow
def test_experts_that_are_prepacked_for_cuda_are_refused(chat_file, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64}
    source = tiny_models.save_original("lfm2-moe", tmp_path / "original", **sizes)
    folder = tiny_models.build(source, tmp_path / "packed", "int4", provider="cuda")
    (blocker,) = jobs.inspect(folder)["blockers"]
    assert blocker["operator"] == "com.microsoft.QMoE" and "prepacked" in blocker["reason"]
    assert not any(
        w["trainable"] for w in jobs.inspect(folder)["weights"] if w["operator"] == "QMoE"
    )
    with pytest.raises(onnxtrain.GradientError, match=r"QMoE .* qmoe_weights_prepacked=0"):
        onnxtrain.finetune(folder, chat_file, tmp_path / "run")
    plain = tiny_models.build(
        source, tmp_path / "plain", "int4", ["qmoe_weights_prepacked=0"], "cuda"
    )
    assert not jobs.inspect(plain)["blockers"]


def test_a_row_with_an_image_is_refused(built, tmp_path):
    content = [{"type": "image", "image": "cat.png"}, {"type": "text", "text": "what is it"}]
    turns = [{"role": "user", "content": content}, {"role": "assistant", "content": "red"}]
    beside = {"prompt": "what is <image>", "completion": "red", "images": ["cat.png"]}
    for row, name in (({"messages": turns}, "image"), (beside, "images")):
        with pytest.raises(onnxtrain.OnnxTrainError, match=f'"{name}", and only text trains'):
            onnxtrain.finetune(built("qwen3.5-moe", "int4", EXACT), [row], tmp_path / "run")


@pytest.mark.slow
def test_experts_stream_a_layer_at_a_time(built):
    folder = built("gpt-oss", "int4", EXACT)
    stored = onnx.load(folder / "model.onnx").graph.initializer
    experts = sum(len(each.raw_data) for each in stored if ".experts." in each.name)
    footprint = open_model(folder, (), LORA).task.footprint(training=True)
    assert experts / 2 < footprint.mapped - footprint.largest_stage


def for_the_cpu(folder, target):
    """A GPU's build in float32, with the norms before attention. It uses none of the product."""
    model = onnx.load(folder / "model.onnx")
    graph, half, nodes = model.graph, onnx.TensorProto.FLOAT16, []
    for tensor in graph.initializer:
        if tensor.data_type == half:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    del graph.value_info[:]
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    widths = {tensor.name: tensor.dims[-1] for tensor in graph.initializer if tensor.dims}
    for node in graph.node:
        for attribute in list(node.attribute):
            if attribute.name == "to" and attribute.i == half:
                attribute.i = onnx.TensorProto.FLOAT
            elif attribute.name == "value" and attribute.t.data_type == half:
                wide = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
                attribute.t.CopyFrom(onnx.numpy_helper.from_array(wide))
            elif attribute.name in ("qk_norm_epsilon", "accuracy_level"):
                epsilon = attribute.f
                node.attribute.remove(attribute)
        for index, weight in enumerate(node.input[14:16]):
            x, made = node.input[index], f"{node.name}/{index}"
            nodes += [
                graphs.node("Constant", "", f"{made}s", value_ints=[-1, widths[weight]]),
                graphs.node("Reshape", f"{x},{made}s", f"{made}h"),
                graphs.node(
                    "SimplifiedLayerNormalization", f"{made}h,{weight}", f"{made}n", epsilon=epsilon
                ),
                graphs.node("Shape", x, f"{made}l"),
                graphs.node("Reshape", f"{made}n,{made}l", made),
            ]
            node.input[index] = made
        if node.op_type == "GroupQueryAttention":
            del node.input[9:]
        nodes.append(node)
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "wide", graph.input, graph.output, graph.initializer)
    )
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.onnx*"))
    onnx.save(model, target / "model.onnx")
    return target / "model.onnx"


def with_the_files_vectors(oracle, folder):
    """A half-precision build has rounded the norms, the embedding and the rotary tables too."""
    stored = {
        each.name.replace(".layernorm.", ".").replace(".attn.", ".self_attn."): torch.tensor(
            onnx.numpy_helper.to_array(each).astype(np.float32)
        )
        for each in onnx.load(folder / "model.onnx").graph.initializer
    }
    layers = oracle.config.num_hidden_layers
    stored["model.norm.weight"] = stored[f"model.layers.{layers}.final_norm_layernorm.weight"]
    adds_one = oracle.config.model_type == "gemma3_text"
    for name, parameter in oracle.named_parameters():
        if name in stored:
            parameter.data = stored[name] - float(adds_one and "norm" in name)
    oracle.model.rotary_emb.register_forward_hook(
        lambda module, given, tables: tuple(each.half().float() for each in tables)
    )
    return oracle


@pytest.mark.parametrize("build", slow_but([("qwen3", "int4", "cuda")], GPU_BUILDS), ids=str)
def test_a_gpu_build_matches_transformers_and_the_stock_runtime(build, original, built, tmp_path):
    family, precision, provider = build
    folder, rows = built(family, precision, provider=provider), long_rows()
    first = open_model(folder, (), LORA).accumulate(rows)
    assert first == pytest.approx(stock_loss(for_the_cpu(folder, tmp_path / "cpu"), rows), rel=1e-5)
    adjust = with_the_files_vectors if precision == "int4" else None
    model = check_lora(original(family), folder, rows, adjust=adjust)
    assert model.padded_because is None
    if precision == "int4":
        rounded = randomise(open_model(folder, (), LORA, compute=Compute.named("cpu", "int8")))
        rounded.accumulate(rows)
        assert norm(rounded.gradients) == pytest.approx(norm(model.gradients), rel=0.05)


@pytest.mark.parametrize("build", slow_but([], GPU_BUILDS), ids=str)
def test_a_gpu_build_works_on_a_cpu_and_ships_in_its_own_form(build, built, chat_file, tmp_path):
    family, precision, provider = build
    folder = built(family, precision, provider=provider)
    options = {"rank": 4, "lr": 5e-3, "steps": 6, "valid": chat_file}
    run = onnxtrain.finetune(folder, chat_file, tmp_path / "run", **options)
    assert "what is the colour" in (run.path / "report.html").read_text()
    scores, rows = run.evaluate(), list(open_task(CausalLM, folder).corpus.read(chat_file))
    after = stock_loss(for_the_cpu(run.model, tmp_path / "cpu"), rows)
    assert (
        after == pytest.approx(scores["tuned_loss"], rel=1e-4) and after < scores["base_loss"] - 0.3
    )
    shipped, source = (onnx.load(each / "model.onnx").graph for each in (run.model, folder))
    attention = [
        [n for n in g.node if n.op_type == "GroupQueryAttention"] for g in (shipped, source)
    ]
    assert attention[0] == attention[1] and all(node.input[14] for node in attention[0])
    configs = [json.loads((each / "genai_config.json").read_text()) for each in (run.model, folder)]
    assert configs[0] == configs[1]
    assert jobs.check(folder, weights=4)["passed"]


@pytest.mark.slow
def test_a_gpu_build_in_module_and_vjp(built, tmp_path):
    folder = built("qwen3", "fp32", provider="webgpu")
    plain, name = (
        for_the_cpu(folder, tmp_path / "cpu"),
        "model.layers.0.attn.q_norm.layernorm.weight",
    )
    decoder, ids = Decoder(ModelFolder.at(folder)), np.arange(12).reshape(2, 6)
    feeds = decoder.feeds(ids, np.array([6, 6])) | decoder.empty_caches(2, decoder.caches)
    outputs, pullback = onnxtrain.vjp(plain, feeds, name)
    dys = {"logits": np.random.default_rng(0).normal(size=outputs["logits"].shape)}
    module = onnxtrain.Module(folder / "model.onnx", trainable=name)
    module.backward(module.forward(feeds)[1], dys)
    for found in (module.gradients, onnxtrain.vjp(folder / "model.onnx", feeds, name)[1](dys)):
        assert worst_error(found, pullback(dys)) < TOLERANCE
