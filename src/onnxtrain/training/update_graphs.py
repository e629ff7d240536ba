"""The optimizers' rules as ONNX graphs, for programs that have nothing but the runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.derivative import Pass
from onnxtrain.choices import OptimizerKind
from onnxtrain.graph.expression import INT64, Builder, Tensor
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import nodes_for
from onnxtrain.ops import adamw
from onnxtrain.runtime.standalone import standalone, unused

_OPSET = 21
_SETTINGS: dict[OptimizerKind, dict[str, float]] = {
    "adamw": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.01},
    "sgd": {"momentum": 0.0, "weight_decay": 0.0},
}
"""The defaults are those of `AdamW` and `SGD`."""
_SLOTS: dict[OptimizerKind, tuple[str, ...]] = {"adamw": ("mean", "square"), "sgd": ("velocity",)}


@dataclass
class UpdateGraph:
    model: ir.Model = field(init=False)
    roles: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    """For each input and output: what it is, and which other tensor it belongs to."""


def update_graph(
    rule: OptimizerKind, gradients: Mapping[ir.Value, str], *, doubles: bool = True
) -> UpdateGraph:
    """One update of these parameters, from the gradients with these names.

    The settings are `doubles` if the runtime has any, since 1 - 0.999 has few digits in single.
    """
    builder, graph = Builder(_OPSET), UpdateGraph()
    taken = {*map(name_of, gradients), *gradients.values()}
    inputs: list[ir.Value] = []
    outputs: list[ir.Value] = []

    def given(name: str, role: str, like: ir.Value | ir.DataType, of: str | None = None) -> Tensor:
        dtype, shape = (like, ()) if isinstance(like, ir.DataType) else (like.dtype, like.shape)
        inputs.append(ir.val(name, dtype, shape))
        graph.roles[name] = role, of
        return Tensor(builder, inputs[-1])

    single = ir.DataType.FLOAT
    double = ir.DataType.DOUBLE if doubles else single
    numbers = {"learning_rate": given(unused("learning_rate", taken), "learning_rate", single)}
    step = given(unused("step", taken), "step", INT64).cast(double)
    defaults = {}
    for name, default in {**_SETTINGS[rule], "gradient_scale": 1.0}.items():
        numbers[name] = given(key := unused(name, taken), "setting", double)
        defaults[key] = ir.Tensor(np.array(default, double.numpy()), name=key)
    k = {name: each.cast(double) for name, each in numbers.items()}
    lr, decay = k["learning_rate"], k["weight_decay"]
    for like, gradient_name in gradients.items():
        name = name_of(like)
        parameter = given(name, "parameter", like)
        gradient = given(gradient_name, "gradient", like, name)
        state = [given(unused(f"{name}.{s}", taken), "state", like, name) for s in _SLOTS[rule]]
        gradient *= k["gradient_scale"].cast(dtype := parameter.dtype)
        if rule == "adamw":
            factors = adamw.factors(lr, k["beta1"], k["beta2"], k["epsilon"], decay, step)
            results = adamw.formula(factors, parameter, gradient, *state)
        else:
            gradient += parameter * decay.cast(dtype)
            velocity = state[0] * k["momentum"].cast(dtype) + gradient
            results = [parameter - velocity * lr.cast(dtype), velocity]
        for old, new in zip([parameter, *state], results, strict=True):
            new.value.name = unused(f"{old.value.name}.next", taken)
            graph.roles[name_of(new.value)] = "next", old.value.name
            outputs.append(new.value)
    graph.model = standalone(
        rule, Pass(nodes_for(outputs), outputs), inputs, defaults, {"": _OPSET}
    )
    return graph
