"""An optimizer's rule, and the graph that states it for the stock runtime."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.choices import OptimizerKind
from onnxtrain.compat.graphs import require_readable, stamp
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import storage
from onnxtrain.graph.body import Body, control
from onnxtrain.graph.expression import INT64, Builder, Tensor
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.walk import nodes_for
from onnxtrain.ops import adamw
from onnxtrain.ops.registry import FLOAT

_FLOATS = ir.TensorType(FLOAT)
_OLD_KINDS: dict[str, OptimizerKind] = {
    "AdamWOptimizer": "adamw",
    "SGDOptimizerV2": "sgd",
}
_OLD_CLIP = "InplaceClipGradNorm"


@dataclass(frozen=True)
class Rule:
    kind: OptimizerKind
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

    def factors(self, lr: Any, count: Any) -> adamw.Factors:
        """The old rule adds epsilon before the bias correction, and decays after the step."""
        numbers = np.array([self.beta1, self.beta2, self.epsilon, self.weight_decay], "f").tolist()
        beta1, beta2, epsilon, decay = (lr * 0 + each for each in numbers)  # Of `lr`'s kind.
        usual = adamw.factors(lr, beta1, beta2, epsilon, decay, count)
        step = usual.step if self.corrects_bias else lr
        return usual._replace(step=step * usual.kept, epsilon=epsilon)

    def model(self) -> onnx.ModelProto:
        """Takes the old graph's inputs, and returns new sequences instead of changing them."""
        builder, is_adam = Builder(OPSET), self.kind == "adamw"
        lr, step = builder.input("learning_rate", FLOAT, 1), builder.input("step", INT64, 1)
        names = ["params", "gradients", *["first_order_moments", "second_order_moments"] * is_adam]
        lists = [Tensor(builder, ir.val(name, type=ir.SequenceType(_FLOATS))) for name in names]
        clipping = lr.like(1)
        if self.max_norm:
            (squares,) = _mapped(lambda _, g: [g.op("ReduceSumSquare").reshape(1)], lists[1])
            norm = squares.op("ConcatFromSequence", axis=0).total() ** 0.5
            clipping = (self.max_norm / (norm + 1e-6)).op("Min", 1)

        def update(body: Body, parameter: Tensor, gradient: Tensor, *state: Tensor) -> list[Tensor]:
            rate, gradient = body.read(lr).reshape(), gradient * body.read(clipping)
            if not is_adam:
                return [parameter - gradient * rate]
            count = body.read(step).reshape().cast(FLOAT)
            return adamw.formula(self.factors(rate, count), parameter, gradient, *state)

        outputs = [each.value for each in _mapped(update, *lists)]
        for output, name in zip(outputs, ["params", *names[2:]], strict=True):
            output.name = f"next_{name}"
        inputs = [each.value for each in [lr, *[step] * is_adam, *lists]]
        model = to_proto(nodes_for(outputs), inputs, outputs, {"": OPSET}, name=self.kind)
        onnx.helper.set_model_props(model, stamp(rule=dataclasses.asdict(self)))
        return model


def _mapped(function: Callable[..., list[Tensor]], *lists: Tensor) -> list[Tensor]:
    """`function` takes the body that it builds on, and a tensor from each sequence."""
    body = Body(OPSET)
    items = [body.parameter(_FLOATS) for _ in lists]
    graph = body.finish(items, function(body, *items))
    results = control(lists[0].builder, "SequenceMap", lists, body=graph)
    for result in results:
        result.value.type = ir.SequenceType(_FLOATS)
    return results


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
