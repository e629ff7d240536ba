"""Training in int8: when it is chosen, what stays exact, and what happens without kernels."""

import json
import os
import shutil
import subprocess
import sys

import graphs
import numpy as np
import onnx
import pytest
from language import make_rows, open_model, randomise, read_log, require_foreseen_sizes

import onnxtrain
from onnxtrain import LoRA
from onnxtrain.ops import library, selection
from onnxtrain.partition import stages
from onnxtrain.passes import saved_forms
from onnxtrain.runtime.compute import Compute

ROWS = make_rows([40, 4, 21, 33, 7])


def in_int8(folder, *arguments):
    return randomise(open_model(folder, *arguments, compute=Compute.named("cpu", "int8")))


def flat(gradients):
    return np.concatenate([gradient.ravel() for gradient in gradients.values()])


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def result_of(run):
    return json.loads(run.out)


def stored_precision(run):
    return json.loads((run / "run.json").read_text())["settings"]["precision"]


@pytest.fixture
def all_saved_values_narrow(monkeypatch):
    monkeypatch.setattr(saved_forms, "_NARROWEST", 32)


@pytest.mark.usefixtures("all_saved_values_narrow")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "phi2", "phi3", "granite"])
def test_int8_gradients_are_near_the_exact_ones_and_validation_is_exact(family, built):
    exact = randomise(open_model(built(family), ["norm"], LoRA(rank=4)))
    rounded = in_int8(built(family), ["norm"], LoRA(rank=4))
    assert rounded.accumulate(ROWS, 0.1) == pytest.approx(exact.accumulate(ROWS, 0.1), rel=5e-3)
    assert 1e-3 < distance(flat(rounded.gradients), flat(exact.gradients)) < 0.1
    assert rounded.total_loss(ROWS) == exact.total_loss(ROWS)


@pytest.mark.usefixtures("all_saved_values_narrow")
def test_saved_values_are_narrow_foreseen_and_the_same_when_recomputed(built, monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 20_000)
    kept, recomputed = (in_int8(built(), [], LoRA(rank=4)) for _ in range(2))
    recomputed.program.recomputed = lambda inputs: recomputed.program.stages[1:-1]
    assert kept.accumulate(ROWS) == recomputed.accumulate(ROWS)
    assert np.array_equal(flat(kept.gradients), flat(recomputed.gradients))
    tape = kept.tape(ROWS)
    assert {"int8", "int16"} <= {a.dtype.name for stage in tape.stages for a in stage.values()}
    require_foreseen_sizes(kept)


def two_layers(between):
    random = np.random.default_rng(0)
    x = random.normal(size=(70, 96)).astype(np.float32)
    stored = {"a": random.normal(0, 0.1, (96, 128)), "b": random.normal(0, 0.1, (128, 80))}
    stored = {name: array.astype(np.float32) for name, array in stored.items()}
    nodes = [graphs.node("MatMul", "x,a", "h"), *between, graphs.node("MatMul", "g,b", "y")]
    return graphs.model(nodes, {"x": x}, "y", stored), x, random.normal(size=(70, 80))


def test_all_three_matmuls_of_a_float_layer_are_rounded_only_on_request():
    model, x, dy = two_layers([graphs.node("Identity", "h", "g")])
    for precision, (least, most) in {"fp32": (0, 1e-6), "int8": (3e-3, 3e-2)}.items():
        options = {"precision": precision} if precision == "int8" else {}
        module = onnxtrain.Module(model, input_gradients="x", **options)
        a, b = module.parameters.values()
        outputs, saved = module.forward({"x": x})
        found = module.backward(saved, {"y": dy})
        assert least <= distance(outputs["y"], x @ a @ b) < most
        assert least <= distance(found["x"], dy @ b.T @ a.T) < most
        assert least <= distance(module.gradients["a"], x.T @ dy @ b.T) < most
        assert a.dtype == module.gradients["a"].dtype == np.float32


def test_a_value_that_the_gradient_divides_by_is_saved_whole():
    between = [graphs.node("Mul", "h,h", "square"), graphs.node("Log", "square", "g")]
    model, x, dy = two_layers(between)
    module = onnxtrain.Module(model, precision="int8")
    module.parameters["a"][:, 0] *= 1e-8  # Beside its neighbours, this column rounds to zero.
    module.backward(module.forward({"x": x})[1], {"y": dy})
    assert np.isfinite(module.gradients["a"]).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_number_that_is_not_finite_reaches_the_loss(fault, built):
    model = in_int8(built(), [], LoRA(rank=4))
    next(p for name, p in model.parameters.items() if "up_proj.lora_B" in name)[0, 0] = fault
    assert not np.isfinite(model.accumulate(ROWS))


def test_a_quantized_matmul_that_stays_in_fp32_is_reported(built, tmp_path):
    folder = shutil.copytree(built(), tmp_path / "reordered")
    model = onnx.load(folder / "model.onnx")
    node = next(node for node in model.graph.node if node.op_type == "MatMulNBits")
    sizes = {attribute.name: attribute.i for attribute in node.attribute}
    groups = np.arange(sizes["K"], dtype=np.int32) // sizes["block_size"]
    model.graph.initializer.append(onnx.numpy_helper.from_array(groups, "groups"))
    node.input.extend(["", "groups"])
    onnx.save(model, folder / "model.onnx")
    (notice,) = in_int8(folder, [], LoRA(rank=4)).program.notices
    assert "1 of the quantized matmuls" in notice and "g_idx" in notice


def test_int8_is_the_default_for_a_quantized_model_only(finetune, built):
    kernels = library.runnable()[0]
    for model, options, precision in [
        (built(), [], "int8"),
        (built(), ["--precision", "fp32"], "fp32"),
        (built("llama", "fp32"), [], "fp32"),
        (built("llama", "fp32"), ["--precision", "int8"], "int8"),
    ]:
        result = result_of(finetune("--steps", 1, "--overwrite", "--json", *options, model=model))
        assert (result["precision"], result["kernels"]) == (precision, kernels)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_resumes_in_the_precision_that_it_began_in(precision, finetune):
    finetune("--steps", 1, "--precision", precision)
    assert result_of(finetune("--steps", 2, "--resume", "--json"))["precision"] == precision
    refusal = finetune("--steps", 3, "--resume", "--precision", "int8", fails=True)
    assert f"precision was {precision}, and is now int8" in refusal.err


def test_without_kernels_an_int8_run_goes_on_in_fp32_and_says_so(finetune, tmp_path, monkeypatch):
    finetune("--steps", 1)
    with monkeypatch.context() as patch:
        patch.setenv(library.VARIABLE, "off")
        refusal = finetune("--steps", 2, "--resume", "--precision", "int8", fails=True)
        assert "int8 cannot be used: ONNXTRAIN_KERNELS is off" in refusal.err
        resumed = finetune("--steps", 2, "--resume", "--json")
    assert "began in int8, and goes on in fp32" in resumed.err
    assert (result_of(resumed)["precision"], result_of(resumed)["kernels"]) == ("fp32", None)
    assert stored_precision(tmp_path / "run") == "int8"
    assert result_of(finetune("--steps", 3, "--resume", "--json"))["precision"] == "int8"


@pytest.mark.parametrize(
    ("file", "cause"),
    [("failure.txt", "did not compile"), ("portable.so", "did not load"), ("", "has no library")],
)
def test_a_missing_library_costs_one_notice(file, cause, finetune, cli, tmp_path, monkeypatch):
    (folder := tmp_path / "lib").mkdir()
    if file:
        (folder / file).write_text("not a library")
    monkeypatch.setattr(library, "FOLDER", folder)
    run = finetune("--steps", 1, "--json")
    assert run.err.count("stock operators") == 1 and cause in " ".join(run.err.split())
    assert (result_of(run)["precision"], result_of(run)["kernels"]) == ("fp32", None)
    assert cause in result_of(cli("doctor", "--json"))["no_kernels_because"]


def test_the_variable_picks_an_instruction_set(cli, monkeypatch):
    for name in library.runnable():
        monkeypatch.setenv(library.VARIABLE, name)
        assert result_of(cli("doctor", "--json"))["kernels"] == name
    absent = next(name for name in library.INSTRUCTION_SETS if name not in library.runnable())
    for name, cause in {absent: "does not run", "fastest": "set it to one of"}.items():
        monkeypatch.setenv(library.VARIABLE, name)
        assert cause in cli("doctor", fails=True).err


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit(built, chat_file, tmp_path):
    for threads in ("1", "3"):
        command = [sys.executable, "-m", "onnxtrain", "finetune", built(), "--data", chat_file]
        command += ["--output", tmp_path / threads, "--steps", "3", "--report-to", "none"]
        environment = os.environ | {"OMP_NUM_THREADS": threads}
        subprocess.run(command, env=environment, check=True, capture_output=True)
    assert read_log(tmp_path / "1") == read_log(tmp_path / "3")
    one, three = (next((tmp_path / n).rglob("parameters.safetensors")) for n in ("1", "3"))
    assert one.read_bytes() == three.read_bytes()


@pytest.mark.slow
def test_checks_differences_come_from_stock_operators(cli, built, monkeypatch):
    """A kernel that is wrong in both passes alike would agree with its own differences."""
    right = result_of(cli("check", built(), "--json"))
    monkeypatch.setattr(selection, "_kernel", steeper(selection._kernel))
    wrong = result_of(cli("check", built(), "--json", fails=True))
    assert right["passed"] and not wrong["passed"]


def steeper(make_kernel):
    def make(operator, inputs, outputs, attributes):
        changed = {"alpha": 1.5} if "curve" in attributes else {}
        return make_kernel(operator, inputs, outputs, attributes | changed)

    return make
