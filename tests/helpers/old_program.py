"""A program for onnxruntime-training 1.19.2: run|resume FOLDER CASE...

`test_compat_live` runs it as it stands, and again with only the import changed.
"""

import json
import os
import sys

import numpy as np
import onnx
from onnxruntime.training import api, artifacts, onnxblock

Loss, Optim = artifacts.LossType, artifacts.OptimType
blocks, losses, optim = onnxblock.blocks, onnxblock.loss, onnxblock.optim
_STEPS = 6


def parsed(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for name, shape in shapes.items():
        values = np.random.default_rng(len(name) + sum(shape)).normal(0, 0.5, shape)
        values = 1 + abs(values) if name in ("variance", "scale") else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    return model


def mlp():
    nodes = "a = Gemm(x, w1, b1) hidden = Tanh(a) y = Gemm(hidden, w2, b2)"
    text = f"mlp (float[n, 5] x) => (float[n, 3] y) {{{nodes}}}"
    return parsed(text, w1=(5, 7), b1=(7,), w2=(7, 3), b2=(3,))


def convolutional():
    text = """net (float[n, 2, 8, 8] x) => (float[n, 3] y) {
        c = Conv<pads = [1, 1, 1, 1], kernel_shape = [3, 3]>(x, kernel)
        normed = BatchNormalization(c, scale, shift, mean, variance)
        r = Relu(normed)
        pooled, places = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        flat = Flatten(pooled)
        y = Gemm(flat, w, b)
    }"""
    norm = dict.fromkeys(["scale", "shift", "mean", "variance"], (4,))
    return parsed(text, kernel=(4, 2, 3, 3), **norm, w=(64, 3), b=(3,))


class Blend(onnxblock.Block):
    def __init__(self):
        super().__init__()
        self._squared, self._absolute = losses.MSELoss(), losses.L1Loss("sum")

    def build(self, name):
        squashed = blocks.Clip(0.2, 0.9)(blocks.Sigmoid()(name))
        penalty = blocks.ReduceMean(False)(blocks.Pow(2.0)(blocks.Log()(squashed)))
        self.base.graph.node.append(onnx.helper.make_node("Tanh", [penalty], ["own"]))
        second = blocks.Div()(self._absolute(name, "other"), blocks.Constant(9.0)())
        total = blocks.Add()(blocks.Sub()(self._squared(name), blocks.Neg()("own")), second)
        return blocks.ReduceSum(False)(total)


class Whole(onnxblock.TrainingBlock):
    def build(self, name):
        return losses.BCEWithLogitsLoss(pos_weight=np.float32([1, 2, 3]))(name), name


def by_blocks(model, trained, frozen, **_):
    block, update = Whole(), optim.AdamW(betas=(0.8, 0.9), weight_decay=0.1)
    for name in trained:
        block.requires_grad(name)
    with onnxblock.base(model):
        block("y")
        for graph, name in zip(block.to_model_proto(), ("training", "eval"), strict=True):
            onnx.save(graph, f"{name}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), "checkpoint")
    with onnxblock.empty_base(17):
        update(block.parameters())
        onnx.save(update.to_model_proto(), "optimizer_model.onnx")


def encoder():
    model = onnx.load("../encoder.onnx")
    # The old runtime's gradient for these is wrong where it takes two symbolic sizes for equal.
    frozen = [each.name for each in model.graph.initializer if "position_embeddings" in each.name]
    return {"model": model, "frozen": frozen, "rate": 1e-4}


CASES = {
    "mse": lambda: {},
    "l1": lambda: {"loss": Loss.L1Loss},
    "bce": lambda: {"loss": Loss.BCEWithLogitsLoss},
    "cross entropy": lambda: {"loss": Loss.CrossEntropyLoss, "additional_output_names": ["y"]},
    "sgd": lambda: {"optimizer": Optim.SGD},
    "scheduler": lambda: {"scheduled": (2, 5)},
    "scheduler, swapped": lambda: {"scheduled": (5, 2)},
    "clipping": lambda: {"optimizer": optim.SGD(clip_grad=optim.ClipGradNorm(0.3))},
    "adamw options": lambda: {
        "optimizer": optim.AdamW(False, (0.7, 0.95), 1e-3, 0.2, optim.ClipGradNorm(0.5))
    },
    "a custom block": lambda: {"loss": Blend()},
    "a training block": lambda: {"write": by_blocks},
    "frozen": lambda: {"frozen": ["w1", "b2"]},
    "convolutions": lambda: {
        "model": convolutional(),
        "frozen": ["mean", "variance"],
        "loss": Loss.CrossEntropyLoss,
    },
    "encoder": encoder,
}


def batch_for(module, model, random):
    values = {value.name: value for value in [*model.graph.input, *model.graph.output]}
    for name in module.input_names():
        dims = values.get(name, model.graph.output[0]).type.tensor_type.shape.dim
        shape = [dim.dim_value or (4, 12, 16)[axis] for axis, dim in enumerate(dims)]
        if name in ("labels", "input_ids"):
            yield random.integers(0, 3, 4) if name == "labels" else random.integers(5, 300, shape)
        elif name in ("attention_mask", "token_type_ids"):
            yield (np.arange(12) < random.integers(2, 13, (4, 1))).astype(np.int64)
        else:
            yield random.random(shape, np.float32)


def opened(checkpoint, rate):
    state = api.CheckpointState.load_checkpoint(checkpoint)
    module = api.Module("training_model.onnx", state, "eval_model.onnx")
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(rate)
    return state, module, optimizer


def first(result):
    return float(np.ravel(result[0] if isinstance(result, tuple) else result)[0])


def train(module, optimizer, model, steps, scheduler=None):
    """Two batches make an update."""
    for step in steps:
        for part in range(2):
            yield first(module(*batch_for(module, model, np.random.default_rng([step, part]))))
        optimizer.step()
        module.lazy_reset_grad()
        if scheduler:
            scheduler.step()
            yield optimizer.get_learning_rate()


def run(model=None, frozen=(), write=None, scheduled=(), rate=0.02, **options):
    model = model or mlp()
    floats = [each.name for each in model.graph.initializer if each.data_type == 1]
    trained = [name for name in floats if name not in frozen]
    options = {"loss": Loss.MSELoss, "optimizer": Optim.AdamW, **options}
    (write or artifacts.generate_artifacts)(model, trained, list(frozen), **options)
    state, module, optimizer = opened("checkpoint", rate)
    scheduler = api.LinearLRScheduler(optimizer, *scheduled, rate) if scheduled else None
    found = list(train(module, optimizer, model, range(_STEPS), scheduler))
    found.append(first(module.eval()(*batch_for(module, model, np.random.default_rng(0)))))
    state.properties["step"], state.properties["note"], state.properties["best"] = 6, "é", 0.1
    api.CheckpointState.save_checkpoint(state, "trained", include_optimizer_state=True)
    return {"numbers": found, "flat": module.get_contiguous_parameters().numpy()[:400].tolist()}


def resume(model=None, rate=0.02, **_):
    """From whichever checkpoint and artifacts lie in the folder."""
    state, module, optimizer = opened("trained", rate)
    numbers = list(train(module, optimizer, model or mlp(), range(_STEPS, _STEPS + 3)))
    return {"numbers": numbers, "properties": dict(iter(state.properties))}


if __name__ == "__main__":
    action, folder, *names = sys.argv[1:]
    results = {}
    for name in names:
        os.makedirs(place := os.path.join(folder, name), exist_ok=True)  # noqa: PTH103, PTH118
        os.chdir(place)
        results[name] = {"run": run, "resume": resume}[action](**CASES[name]())
    print(json.dumps(results))
