"""The old training interface, judged by what onnxruntime-training 1.19.2 recorded."""

import json
import shutil

import graphs
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import node, relative_error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tools import ROOT

import onnxtrain
from onnxtrain import OnnxTrainError
from onnxtrain.compat import api, odtc, onnxblock
from onnxtrain.compat.artifacts import LossType, OptimType, generate_artifacts

OLD = ROOT / "tests/fixtures/ort-1.19-mlp"
DATA, RECORD = dict(np.load(OLD / "data.npz")), json.loads((OLD / "losses.json").read_text())
NAMES = [each.name for each in onnx.load(OLD / "model.onnx").graph.initializer]
RANDOM = np.random.default_rng(0)


def opened(folder, checkpoint="checkpoint", with_eval=True, **options):
    state = api.CheckpointState.load_checkpoint(folder / checkpoint)
    eval_path = folder / "eval_model.onnx" if with_eval else None
    module = api.Module(folder / "training_model.onnx", state, eval_path, **options)
    has_optimizer = (folder / "optimizer_model.onnx").exists()
    return state, module, has_optimizer and api.Optimizer(folder / "optimizer_model.onnx", module)


def steps(module, optimizer, numbers):
    for index in numbers:
        module.lazy_reset_grad()
        yield module(DATA["x"][index], DATA["target"][index])
        optimizer.step()


def assert_holds(state, field, file):
    for name, expected in np.load(OLD / file).items():
        assert relative_error(getattr(state.parameters[name], field), expected) < 1e-5


@pytest.fixture
def fresh(tmp_path):
    generate_artifacts(
        OLD / "model.onnx", NAMES, [], LossType.MSELoss, OptimType.AdamW, tmp_path, "", True,
        nominal_checkpoint=True,
    )  # fmt: skip
    return tmp_path


@pytest.mark.parametrize("with_eval", [True, False], ids=["both graphs", "training graph"])
@pytest.mark.parametrize("age", ["new", "old"])
def test_it_repeats_the_recorded_run(age, with_eval, fresh):
    folder = fresh if age == "new" else shutil.copytree(OLD, fresh / "old")
    if not with_eval:
        (folder / "eval_model.onnx").unlink()
    state, module, optimizer = opened(folder, with_eval=with_eval)
    assert optimizer.get_learning_rate() == pytest.approx(1e-3)
    assert module.input_names() == ["x", "target"]
    optimizer.set_learning_rate(RECORD["lr"])
    losses = list(steps(module, optimizer, [0]))
    assert_holds(state, "grad", "grads_step1.npz")
    losses += steps(module, optimizer, range(1, 10))
    assert losses == pytest.approx(RECORD["losses"], rel=1e-5)
    assert_holds(state, "data", "params_step10.npz")
    last = module.eval()(DATA["x"][0], DATA["target"][0])
    assert last == pytest.approx(RECORD["eval_loss_batch0_after_10"], rel=1e-5)
    (output,) = onnx.load(OLD / "model.onnx").graph.output
    module.export_model_for_inferencing(fresh / "out.onnx", [output.name])
    onnx.checker.check_model(fresh / "out.onnx", full_check=True)
    (y,) = graphs.run(fresh / "out.onnx", {"x": DATA["x"][0]}).values()
    assert np.mean((y - DATA["target"][0]) ** 2) == pytest.approx(last, rel=1e-5)


def test_it_goes_on_from_the_old_checkpoint():
    state, module, optimizer = opened(OLD, "checkpoint_step5_with_optimizer")
    assert list(state.properties) == [("step", 5)]
    optimizer.set_learning_rate(RECORD["lr"])
    losses = list(steps(module, optimizer, range(5, 10)))
    assert losses == pytest.approx(RECORD["losses_resumed_from_step5"], rel=1e-5)
    assert_holds(state, "data", "params_step10.npz")


@pytest.mark.parametrize("in_two_files", [False, True])
@pytest.mark.parametrize("scheduled", [False, True])
def test_resuming_keeps_the_learning_rate(scheduled, in_two_files, fresh, monkeypatch):
    monkeypatch.setattr(odtc, "INLINE_BYTES", 0 if in_two_files else odtc.INLINE_BYTES)

    def train(checkpoint, numbers):
        state, module, optimizer = opened(fresh, checkpoint)
        if checkpoint == "checkpoint":
            optimizer.set_learning_rate(0.05)
        scheduler = scheduled and api.LinearLRScheduler(optimizer, 10, 3, 0.05)
        for index in numbers:
            yield from steps(module, optimizer, [index])
            if scheduler:
                scheduler.step()
        api.CheckpointState.save_checkpoint(state, fresh / "saved", True)

    whole = list(train("checkpoint", range(10)))
    assert [*train("checkpoint", range(6)), *train("saved", range(6, 10))] == whole
    assert (fresh / "saved.data").exists() == in_two_files


def test_the_scheduler_points_out_its_swapped_counts():
    with pytest.warns(UserWarning, match="rise for 10 steps and then be zero"):
        api.LinearLRScheduler(opened(OLD)[2], 3, 10, 0.05)


@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_the_artifacts_train_on_the_stock_runtime(kind, suffix, tmp_path):
    options = {"weight_decay": 0.1} if kind == "AdamW" else {}
    update = getattr(onnxblock.optim, kind)(clip_grad=onnxblock.optim.ClipGradNorm(0.5), **options)
    generate_artifacts(
        OLD / "model.onnx", NAMES, None, LossType.MSELoss, update, tmp_path, ort_format=True
    )
    state, module, optimizer = opened(tmp_path)
    training, evaluation, rule = (
        graphs.session(tmp_path / f"{name}_model{suffix}")
        for name in ("training", "eval", "optimizer")
    )
    held = {"params": [state.parameters[name].data.copy() for name in NAMES]}
    for moment in ("first", "second") if kind == "AdamW" else ():
        held[f"{moment}_order_moments"] = [0 * each for each in held["params"]]
    for step, expected in enumerate(steps(module, optimizer, range(4))):
        feeds = {"x": DATA["x"][step], "target": DATA["target"][step]}
        feeds |= zip(NAMES, held["params"], strict=True)
        found = graphs.run(training, feeds)
        for loss in (found, graphs.run(evaluation, feeds)):
            assert loss[module.output_names()[0]] == pytest.approx(expected, rel=1e-6)
        given = held | {"gradients": [found[f"{name}_grad"] for name in NAMES]}
        given |= {"learning_rate": np.float32([1e-3])}
        given |= {"step": np.int64([step + 1])} if kind == "AdamW" else {}
        held = {name.removeprefix("next_"): v for name, v in graphs.run(rule, given).items()}


def test_flat_buffers_fill_a_nominal_checkpoint(fresh):
    _, full, _ = opened(fresh)
    state, empty, optimizer = opened(fresh, "nominal_checkpoint")
    with pytest.raises(OnnxTrainError, match="nominal"):
        empty(DATA["x"][0], DATA["target"][0])
    buffer = full.get_contiguous_parameters()
    with pytest.raises(OnnxTrainError, match="The buffer has 3 numbers"):
        empty.copy_buffer_to_parameters(buffer.numpy()[:3])
    empty.copy_buffer_to_parameters(buffer._ortvalue, trainable_only=False)
    optimizer.set_learning_rate(RECORD["lr"])
    assert list(steps(empty, optimizer, range(3))) == pytest.approx(RECORD["losses"][:3], 1e-5)
    assert empty.get_parameters_size() == sum(p.data.size for _, p in state.parameters)
    values = map(onnxruntime.OrtValue.ortvalue_from_numpy, (DATA["x"][0], DATA["target"][0]))
    assert full(*values).numpy() == pytest.approx(RECORD["losses"][0], 1e-5)


@pytest.mark.parametrize("age", ["new", "old"])
def test_outputs_an_upstream_gradient_and_an_inputs_gradient(age, fresh):
    state, module, _ = opened(fresh if age == "new" else OLD, input_gradients=["x"])
    x, name = DATA["x"][0], onnx.load(OLD / "model.onnx").graph.output[0].name
    expected, pullback = onnxtrain.vjp(OLD / "model.onnx", {"x": x}, ["x", *NAMES])
    outputs, saved = module.forward(x, outputs=[name])
    dy = {name: RANDOM.normal(size=outputs[name].shape)}
    found = module.backward(saved, dy) | {n: p.grad for n, p in state.parameters}
    assert relative_error(outputs[name], expected[name]) < 1e-6
    assert max(relative_error(found[n], gradient) for n, gradient in pullback(dy).items()) < 1e-6
    module(x, DATA["target"][0])
    dy = {name: 2 * (expected[name] - DATA["target"][0]) / expected[name].size}
    assert relative_error(module.input_gradients["x"], pullback(dy)["x"]) < 1e-6


def test_frozen_parameters_can_be_set_and_an_input_may_require_a_gradient(tmp_path):
    weights = {"w": np.float32([2, 3]), "f": np.float32([1, 1]), "order": np.int64([0, 1])}
    nodes = [node("Gather", "f,order", "g"), node("Mul", "x,w", "a"), node("Mul", "a,g")]
    model = graphs.model(nodes, {"x": weights["w"]}, weights=weights)
    generate_artifacts(model, ["w", "x"], ["f", "order"], artifact_directory=tmp_path)
    state, module, _ = opened(tmp_path)
    state.parameters["f"], state.parameters["order"] = np.float32([5, 7]), np.int64([1, 0])
    assert module(np.float32([1, 1])).tolist() == module.input_gradients["x"].tolist() == [14, 15]
    assert state.parameters["f"].grad is None and not state.parameters["f"].requires_grad
    onnxblock.load_checkpoint_to_model(tmp_path / "checkpoint", model)
    with pytest.raises(OnnxTrainError, match="shape"):
        state.parameters["f"] = np.float32([5])


def judged(block, prediction, truth, tmp_path):
    model = graphs.model([node("Mul", "x,w")], {"x": prediction}, weights={"w": np.float32(1)})
    generate_artifacts(model, ["w", "x"], loss=block, artifact_directory=tmp_path)
    module = opened(tmp_path)[1]
    return module(prediction, truth), module.input_gradients["x"]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_over_a_sequence(reduction, tmp_path):
    logits, weight = RANDOM.normal(size=(2, 3, 5)).astype("f"), np.arange(1.0, 6)
    labels = np.array([[0, 4, -100], [2, 2, 1]])
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    hot = labels[..., None] == np.arange(5)
    each, weights = -(hot * weight * np.log(p)).sum(-1), (hot * weight).sum(-1, keepdims=True)
    divisor = weights.sum() if reduction == "mean" else 1
    block = onnxblock.loss.CrossEntropyLoss(weight, reduction)
    loss, gradient = judged(block, logits, labels, tmp_path)
    assert relative_error(loss, each if reduction == "none" else each.sum() / divisor) < 1e-6
    assert relative_error(gradient, (p - hot) * weights / divisor) < 1e-6


def test_large_logits_stay_finite(tmp_path):
    block = onnxblock.loss.BCEWithLogitsLoss(reduction="none")
    loss, gradient = judged(block, np.float32([200, -200, 200]), np.float32([0, 1, 1]), tmp_path)
    np.testing.assert_allclose([loss, gradient], [[200, 200, 0], [1, -1, 0]], atol=1e-6)


def test_blocks_that_skip_their_initialiser_and_add_layers(tmp_path, monkeypatch):
    class Head(onnxblock.ForwardBlock):
        def __init__(self):
            self.layer = onnxblock.blocks.Linear(3, 2)

        def build(self, name):
            return self.layer(name)

    class Trained(onnxblock.TrainingBlock):
        def __init__(self):
            self.encode = onnxblock.blocks.LabelEncoder(keys_int64s=[7, 9], values_int64s=[0, 1])

        def build(self, name):
            self.base.graph.input.append(onnx.helper.make_tensor_value_info("ids", 6, ["n"]))
            labels = self.encode(onnxblock.blocks.Cast(onnx.TensorProto.INT64)("ids"))
            return onnxblock.loss.CrossEntropyLoss()(name, labels)

    monkeypatch.chdir(tmp_path)
    head, trained, source = Head(), Trained(), graphs.mlp()[0]
    with onnxblock.base(source):
        name = head("y")
    model = head.to_model_proto()
    trained.requires_grad(model.graph.initializer[-1].name)
    with onnxblock.base(model):
        trained(name)
    feeds = {"x": np.ones((2, 5), "f")}
    logits, (bias,) = graphs.run(model, feeds)[name], trained.parameters()[0]
    feeds |= {"ids": np.int32([9, 9]), bias.name: onnx.numpy_helper.to_array(bias)}
    gradient = graphs.run(trained.to_model_proto()[0], feeds)[f"{bias.name}_grad"]
    assert relative_error(gradient, np.exp(logits[0]) / np.exp(logits[0]).sum() - [0, 1]) < 1e-5
    assert len(source.graph.node) == 3 and not list(tmp_path.iterdir())


def test_dropout_is_on_only_where_the_model_has_it_on(tmp_path):
    weights = {"w": np.ones(400, "f"), "r": np.float32(0.5), "on": np.array(True)}
    nodes = [node("Mul", "x,w", "a"), node("Dropout", "a,r,on", "y"), node("Dropout", "a,r", "z")]
    model = graphs.model(nodes, {"x": weights["w"]}, "y,z", weights)
    generate_artifacts(model, "w", artifact_directory=tmp_path)
    state, module, _ = opened(tmp_path)
    y, z = module(weights["w"])
    assert set(y) == {0, 2} and set(z) == {1} and (state.parameters["w"].grad == y).all()
    assert set(module.eval()(weights["w"])[0]) == {1}


def normed(operator, **weights):
    x = RANDOM.normal(size=(6, 3)).astype("f")
    weights = {name: np.float32(values) for name, values in weights.items()}
    nodes = [node(operator, ",".join(["x", *weights]))]
    return graphs.model(nodes, {"x": x}, weights=weights, opset=17), x


def test_a_layer_norm_with_one_output_in_a_separate_file(tmp_path):
    model, x = normed("LayerNormalization", scale=[1, 2, 3])
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    generate_artifacts(
        str(tmp_path / "m.onnx"), ["scale"], loss=LossType.L1Loss, artifact_directory=tmp_path
    )
    state, module, _ = opened(tmp_path)
    module(x, 0 * x)
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert relative_error(state.parameters["scale"].grad, abs(standard).sum(0) / x.size) < 1e-5


def test_mistakes_are_named(fresh):
    model, _ = normed("BatchNormalization", s=[1] * 3, b=[0] * 3, m=[0] * 3, v=[1] * 3)
    for arguments, message in [
        ((["s", "m"],), "m: a running statistic .* Move it"),
        ((["ss"],), 'no weight or input "ss". Did you mean s'),
        ((["s"], ["c"]), 'no weight or input "c"'),
        ((["s"], ["s"]), "cannot be in both"),
        (([],), "Nothing is to be trained"),
        ((["s"], [], "mse"), "must be a LossType or a Block"),
    ]:
        with pytest.raises(OnnxTrainError, match=message):
            generate_artifacts(model, *arguments, artifact_directory=fresh / "no")
    assert not (fresh / "no").exists()
    with pytest.raises(OnnxTrainError, match="lacks the tag ODTC"):
        api.CheckpointState.load_checkpoint(OLD / "model.onnx")
    generate_artifacts(model, ["s"], optimizer=OptimType.SGD, artifact_directory=fresh, prefix="b_")
    state, module, _ = opened(OLD, "checkpoint_step5_with_optimizer")
    for call, message in [
        (lambda: api.Module(fresh / "b_training_model.onnx", state), "Use the checkpoint"),
        (lambda: api.Module(fresh / "eval_model.onnx", state), "no gradients among"),
        (lambda: api.Optimizer(fresh / "b_optimizer_model.onnx", module), "another optimizer"),
        (lambda: api.Optimizer(fresh / "eval_model.onnx", module), "not a graph of AdamW"),
        (lambda: module(DATA["x"][0]), r"takes 2 inputs \(x, target\)"),
        (lambda: onnxblock.blocks.Add()("a", "b"), "inside `with"),
    ]:
        with pytest.raises(OnnxTrainError, match=message):
            call()


def test_every_truncation_of_a_checkpoint_is_noticed(tmp_path):
    whole = (OLD / "checkpoint_step5_with_optimizer").read_bytes()
    for size in [*range(0, len(whole), 29), len(whole.rstrip(b"\0")) - 1]:
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(OnnxTrainError, match="cut is truncated"):
            api.CheckpointState.load_checkpoint(tmp_path / "cut")


@given(st.lists(st.tuples(st.integers(0, 3679), st.integers(0, 255)), min_size=1, max_size=6))
@settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
def test_a_damaged_checkpoint_opens_or_is_named(tmp_path, changes):
    damaged = bytearray((OLD / "checkpoint_step5_with_optimizer").read_bytes())
    for place, byte in changes:
        damaged[place] = byte
    (tmp_path / "damaged").write_bytes(damaged)
    try:
        assert len(api.CheckpointState.load_checkpoint(tmp_path / "damaged").parameters) < 999
    except OnnxTrainError as error:
        assert "damaged" in str(error)
