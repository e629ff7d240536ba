"""An optimizer's rule, and the graph that states it for the stock runtime."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx

from onnxtrain.compat.graphs import require_readable, stamp
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import storage

_OPSET = 21
_OLD_KINDS: dict[str, Literal["adamw", "sgd"]] = {
    "AdamWOptimizer": "adamw",
    "SGDOptimizerV2": "sgd",
}
_OLD_CLIP = "InplaceClipGradNorm"

_CLIP = """
    squares = SequenceMap(gradients) <body = each (float[] g) => (float[1] s) {{
        total = ReduceSumSquare<keepdims = 0>(g)
        s = Mul(total, one)
    }}>
    joined = ConcatFromSequence<axis = 0>(squares)
    sum = ReduceSum(joined)
    norm = Sqrt(sum)
    guard = Constant<value_float = 1e-6>()
    guarded = Add(norm, guard)
    max_norm = Constant<value_float = {max_norm:e}>()
    ratio = Div(max_norm, guarded)
    least = Min(ratio, one)
    factor = Squeeze(least)
"""
_SGD = """
    next_params = SequenceMap(params, gradients)
    <body = each (float[] p, float[] g) => (float[] q) {{
        clipped = Mul(g, factor)
        change = Mul(clipped, rate)
        q = Sub(p, change)
    }}>
"""
_ADAMW = """
    beta1 = Constant<value_float = {beta1:.9e}>()
    beta2 = Constant<value_float = {beta2:.9e}>()
    epsilon = Constant<value_float = {epsilon:.9e}>()
    weight_decay = Constant<value_float = {weight_decay:.9e}>()
    corrects = Constant<value_float = {corrects_bias:e}>()
    unit = Squeeze(one)
    number = Squeeze(step)
    count = Cast<to = 1>(number)
    power1 = Pow(beta1, count)
    power2 = Pow(beta2, count)
    bias1 = Mul(power1, corrects)
    bias2 = Mul(power2, corrects)
    left1 = Sub(unit, bias1)
    left2 = Sub(unit, bias2)
    root2 = Sqrt(left2)
    correction = Div(root2, left1)
    corrected = Mul(rate, correction)
    decay = Mul(rate, weight_decay)
    kept = Sub(unit, decay)
    rest1 = Sub(unit, beta1)
    rest2 = Sub(unit, beta2)
    next_params, next_first_order_moments, next_second_order_moments = SequenceMap(
        params, gradients, first_order_moments, second_order_moments
    ) <body = each (float[] p, float[] g, float[] m, float[] v)
        => (float[] q, float[] mean, float[] square) {{
        clipped = Mul(g, factor)
        old1 = Mul(m, beta1)
        new1 = Mul(clipped, rest1)
        mean = Add(old1, new1)
        squared = Mul(clipped, clipped)
        old2 = Mul(v, beta2)
        new2 = Mul(squared, rest2)
        square = Add(old2, new2)
        root = Sqrt(square)
        floored = Add(root, epsilon)
        direction = Div(mean, floored)
        change = Mul(direction, corrected)
        moved = Sub(p, change)
        q = Mul(moved, kept)
    }}>
"""


@dataclass(frozen=True)
class Rule:
    kind: Literal["adamw", "sgd"]
    max_norm: float | None = None
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.0
    corrects_bias: bool = True

    def __post_init__(self) -> None:
        fits = (
            0 <= self.beta1 < 1 and 0 <= self.beta2 < 1 and self.epsilon >= 0 <= self.weight_decay
        )
        if not fits or not (self.max_norm is None or self.max_norm > 0):
            raise OnnxTrainError(
                "An optimizer needs betas from 0 to below 1, a positive `max_norm`, and neither "
                f"`eps` nor `weight_decay` below 0. It has {self}."
            )

    def model(self) -> onnx.ModelProto:
        """Takes the old graph's inputs, and returns new sequences instead of changing them."""
        moments = ["first_order_moments", "second_order_moments"] if self.kind == "adamw" else []
        inputs = ", ".join(f"seq(float[]) {name}" for name in ("params", "gradients", *moments))
        outputs = ", ".join(f"seq(float[]) next_{name}" for name in ("params", *moments))
        nodes = (_CLIP if self.max_norm else "factor = Squeeze(one)") + (
            _ADAMW if moments else _SGD
        )
        step = "int64[1] step, " if moments else ""
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {_OPSET}]> {self.kind} '
            f"(float[1] learning_rate, {step}{inputs}) => ({outputs})"
            " {one = Constant<value_floats = [1.0]>() rate = Squeeze(learning_rate) "
            + nodes.format(**dataclasses.asdict(self))
            + "}"
        )
        onnx.helper.set_model_props(model, stamp(rule=dataclasses.asdict(self)))
        return model


def read_rule(path: Path) -> Rule:
    model = storage.load(path.with_suffix(".onnx") if path.suffix == ".ort" else path)
    if rule := require_readable(model, path).get("rule"):
        return Rule(**rule)
    nodes = {node.op_type: node.attributes for node in model.graph}
    kinds = nodes.keys() - {_OLD_CLIP}
    if len(kinds) != 1 or not kinds <= _OLD_KINDS.keys():
        raise OnnxTrainError(
            f"{path} is not a graph of AdamW or SGD, with or without clipping. "
            "Give the optimizer_model.onnx that generate_artifacts wrote."
        )
    max_norm = nodes[_OLD_CLIP].get_float("max_norm", 1.0) if _OLD_CLIP in nodes else None
    (kind,) = kinds
    if _OLD_KINDS[kind] == "sgd":
        return Rule("sgd", max_norm)
    settings = nodes[kind]
    if settings.get_int("adam_mode", 0) != 1:
        raise OnnxTrainError(f"{path} has PyTorch's rule for AdamW. Use onnxtrain.AdamW for that.")
    defaults = {"alpha": 0.9, "beta": 0.999, "epsilon": 1e-8, "weight_decay": 1e-2}
    beta1, beta2, epsilon, decay = (settings.get_float(*pair) for pair in defaults.items())
    corrects = bool(settings.get_int("correct_bias", 1))
    return Rule("adamw", max_norm, beta1, beta2, epsilon, decay, corrects)
