"""Checking a model's gradients against differences of its forward pass."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.autodiff.rules.integers import DYNAMIC_MATMUL, FAKE_QUANTIZE, dynamic_quantize_matmul
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.files import StrPath
from onnxtrain.graph import editing, storage
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.walk import operator_of
from onnxtrain.jobs.inspection import trace
from onnxtrain.jobs.progress import Progress
from onnxtrain.lora.adapters import LoRA
from onnxtrain.lora.linears import linears_of
from onnxtrain.models.decoder import state_shape
from onnxtrain.models.folder import GENAI_CONFIG, ModelFolder
from onnxtrain.models.hub import located
from onnxtrain.models.sample_inputs import random_inputs, read_inputs
from onnxtrain.observer import Observer
from onnxtrain.passes import modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.runtime.checks import checked_inputs
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.program import Keep, Program
from onnxtrain.runtime.session import stock_session
from onnxtrain.weights.selection import expose_weights

TOLERANCE = 5e-4
"""Of the gradient's norm, beyond what the differences disagree among themselves."""

_MOST_DOUBT = 2e-2
_NEARBY_POINTS, _NUDGE = 3, 5e-2

_STEPS = 4.0 ** -np.arange(1, 7)
"""Relative to the weight's norm. Large ones meet curvature and kinks, and small ones rounding."""


@explained
def check(
    model: StrPath,
    *,
    subfolder: str | None = None,
    inputs: StrPath | None = None,
    weights: int = 16,
    seed: int = 0,
) -> dict[str, Any]:
    """Check that many of a model's weights. `inputs` is an .npz; the default is random ones."""
    with Progress() as observer, located(model, subfolder, observer) as folder:
        return _check(folder.graph, Path(inputs) if inputs else None, weights, seed, observer)


def _check(
    path: Path, inputs: Path | None, count: int, seed: int, observer: Observer
) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    network, feeds = _network(path, inputs, random, observer)
    try:
        stock = stock_session(path).run(feeds)
        if inputs is None:  # Training takes an empty cache where the file wants a window's size.
            pasts = (v for v in network.inputs if name_of(v)[:4] == "past" and not state_shape(v))
            feeds |= {n: feeds[n][:, :, :0] for n in map(name_of, pasts) if feeds[n].ndim == 4}
        feeds = checked_inputs(feeds, network.inputs)
        outputs = network.forward(feeds, training=False)[0]
    except OnnxTrainError as cause:
        hint = "" if inputs else "\nThe inputs were made up. Pass real ones with --inputs FILE.npz."
        raise OnnxTrainError(f"{cause}{hint}") from cause
    floats = [
        name for name, y in outputs.items() if isinstance(y, np.ndarray) and y.dtype.kind == "f"
    ]
    floats = [name for name in floats if not name.startswith("present")] or floats
    forward_error = max(_distance(outputs[name], stock[name]) for name in floats)
    # A zero B would hide a wrong gradient for A.
    for adapter in network.tuning.adapters.values():
        network.parameters[adapter.b] += random.normal(0, 0.02, network.parameters[adapter.b].shape)
    dys = {name: random.normal(size=outputs[name].shape) for name in floats}

    def gradients_here() -> dict[str, Array]:
        sums = {name: np.zeros_like(array) for name, array in network.parameters.items()}
        saved = network.forward(feeds, training=False)[1]
        return sums | saved.backward(dys, network.parameters, sums)

    gradients = gradients_here()

    model, program = network.mode(training=False).model, network.program(training=False)
    oracle = Program(model, program.inputs, list(model.graph.outputs), [], Compute(stock=True))

    def objective() -> float:
        given = network.feeds(feeds, training=False)
        results, _ = oracle.forward(given, network.parameters, Keep.NOTHING)
        if any(results[name].shape != dy.shape for name, dy in dys.items()):
            return np.nan  # The step has changed a length or a count that the model chooses.
        return float(sum(np.vdot(results[name].astype(np.float64), dy) for name, dy in dys.items()))

    names = list(gradients)
    chosen = dict.fromkeys(
        names[i] for i in np.linspace(0, len(names) - 1, count).round().astype(int)
    )
    # Some true gradients are zero, such as a key's bias. Those are judged beside the others.
    floor = 1e-3 * float(np.median([np.linalg.norm(gradient) for gradient in gradients.values()]))
    observer.begin("Checking", len(chosen))
    results = []
    for name in chosen:
        array = (feeds | network.parameters)[name]
        error, verdict = _judge(objective, array, gradients[name], floor, random)
        # A kink just beside the point misleads differences. A wrong rule is wrong nearby too.
        for _ in range(_NEARBY_POINTS if verdict != "right" and error is not None else 0):
            with _nudged(array, random):
                again = _judge(objective, array, gradients_here()[name], floor, random)
            if again[1] == "right":
                error, verdict = again
                break
        results.append(
            {"name": network.tuning.weights.get(name, name), "error": error, "verdict": verdict}
        )
        observer.advance(1)
    verdicts = [result["verdict"] for result in results]
    right, wrong = verdicts.count("right"), verdicts.count("WRONG")
    unsure = len(verdicts) - right - wrong
    return {
        "forward_error": forward_error,
        "gradients": results,
        "conclusion": f"{right} right, {wrong} wrong, {unsure} that differences cannot judge.",
        "passed": right > 0 and not wrong,
    }


def _network(
    path: Path, inputs: Path | None, random: np.random.Generator, observer: Observer
) -> tuple[Network, dict[str, Array]]:
    """Float weights are checked as they are, quantized ones through LoRA, and else the inputs."""
    model = storage.load(path)
    graph = model.graph
    expose_weights(model)
    modes.for_inference(graph)
    declared = [value for value in graph.inputs if not value.is_initializer()]
    genai = ModelFolder(path).config(GENAI_CONFIG)
    head_size = genai.get("model", {}).get("decoder", {}).get("head_size")
    feeds = read_inputs(inputs) if inputs else random_inputs(declared, head_size, random)
    blockers, stopped = trace(model)
    weights = layer_weights(graph)
    # A missing rule is an error below. A weight that truly has no gradient is only left out.
    if not blockers and (dead := [each.name for each in weights if each.value.name in stopped]):
        observer.notify(f"No gradient reaches these, so they are left out: {listing(dead, 3)}.")
        weights = [each for each in weights if each.value.name not in stopped]
    smooth = _without_rounding(model)
    if smooth or any(node.attributes.get_int("accuracy_level") == 4 for node in graph):
        observer.notify(
            "The model rounds its activations. It is checked without that rounding, so its "
            "outputs differ from the stock runtime's."
        )
    quantized = {weight.value for weight in weights if weight.is_quantized}
    layers = [linear.name for linear in linears_of(graph) if linear.weight in quantized]
    adapted = any(".lora_A" in weight.name for weight in weights)
    lora = LoRA(rank=2, alpha=2, targets=layers) if layers and not (adapted or smooth) else None
    floats = [name_of(weight.value) for weight in weights if not weight.is_quantized]
    upstream = [] if floats or lora else [name for name, a in feeds.items() if a.dtype.kind == "f"]
    if not (floats or lora or upstream):
        raise OnnxTrainError(
            f"{path} has no float weight or input, so there is no gradient to check."
        )
    network = Network(smooth or model, floats, lora, input_gradients=upstream)
    network.hold()
    return network, feeds


def _without_rounding(model: ir.Model) -> ir.Model | None:
    """The function whose gradient a straight-through gradient is, if the model has need of one."""
    prepared = prepare(model)
    smooth: dict[str, editing.Rewrite] = {
        FAKE_QUANTIZE: lambda node: [node.input(0)],
        DYNAMIC_MATMUL: dynamic_quantize_matmul,
    }
    rounding = [node for node in prepared.graph if operator_of(node) in smooth]
    for node in rounding:
        editing.rewrite(node, smooth[operator_of(node)], editing.opset_of(prepared))
    return prepared if rounding else None


def _judge(
    objective: Callable[[], float],
    array: Array,
    gradient: Array,
    floor: float,
    random: np.random.Generator,
) -> tuple[float | None, str]:
    """Compare slopes along the gradient, which shows a wrong scale, and at random."""
    size = max(float(np.linalg.norm(gradient)), floor, 1e-30)
    reach = _usual_size(array)
    errors, doubts = [], []
    for direction in ([gradient] if gradient.any() else []) + [random.normal(size=array.shape)]:
        direction = direction / np.linalg.norm(direction)
        slopes = np.array(
            [_slope(objective, array, direction, step) for step in 4 * reach * _STEPS]
        )
        # The step at which three estimates in a row agree best is the one to trust.
        spreads = np.ptp(np.lib.stride_tricks.sliding_window_view(slopes, 3), axis=1)
        best = int(np.argmin(np.nan_to_num(spreads, nan=np.inf)))
        scale = max(size, abs(slopes[best + 1]))
        errors.append(abs(slopes[best + 1] - np.vdot(gradient, direction)) / scale)
        doubts.append(spreads[best] / scale)
    judged = [pair for pair in zip(errors, doubts, strict=True) if pair[1] < _MOST_DOUBT]
    worst = float(np.max(errors)) if np.isfinite(errors).all() else None
    if not np.isfinite(size) or any(error > TOLERANCE + 4 * doubt for error, doubt in judged):
        return worst, "WRONG"
    return worst, "right" if len(judged) == len(errors) else "cannot be judged"


def _usual_size(array: Array) -> float:
    return float(np.linalg.norm(array) / np.sqrt(array.size)) or 1.0


@contextlib.contextmanager
def _nudged(array: Array, random: np.random.Generator) -> Iterator[None]:
    original = array.copy()
    array += random.normal(0, _NUDGE * _usual_size(array), array.shape)
    yield
    array[...] = original


def _slope(objective: Callable[[], float], array: Array, direction: Array, step: float) -> float:
    original, values = array.copy(), []
    for sign in (1, -1):
        array[...] = original + sign * step * direction
        values.append(objective())
    array[...] = original
    return (values[0] - values[1]) / (2 * step)


def _distance(ours: Array, theirs: Array) -> float:
    difference = np.linalg.norm(ours.astype(np.float64) - theirs)
    return float(difference / (np.linalg.norm(theirs.astype(np.float64)) or 1))
