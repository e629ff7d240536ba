"""The same "random" numbers in PyTorch and in a graph, so that the two can be compared."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Node, Tensor

_UNIFORM, _NORMAL = 0.4, 0.25
"""Every draw. With the first, the usual dropouts drop nothing."""
_RANDOM = ("Dropout", "Bernoulli", "RandomUniform", "RandomNormal")
_RANDOM += tuple(f"{name}Like" for name in _RANDOM[2:])  # type: ignore[assignment]


def steady_graph(model: ir.Model) -> ir.Model | None:
    """A copy without draws, if the model has any."""
    if not any(node.op_type in _RANDOM for node in model.graph):
        return None
    model, opset = model.clone(), editing.opset_of(model)
    for node in [node for node in model.graph if node.op_type in _RANDOM]:
        editing.rewrite(node, _steady_node, opset)
    return model


def _steady_node(node: Node) -> list[Tensor]:
    operator, option = node.source.op_type, node.attribute
    if operator == "Dropout":
        x = node.input(0)
        kept = 1 - (node.optional(1) or x.like(0.5)).cast(x.dtype)
        return [x * (kept > _UNIFORM).cast(x.dtype) / kept, (kept > _UNIFORM).expand(x.shape)]
    if operator == "Bernoulli":
        return [(node.input(0) > _UNIFORM).cast(node.output.dtype)]
    draw = option("mean", 0.0) + option("scale", 1.0) * _NORMAL
    if "Uniform" in operator:
        draw = option("low", 0.0) * (1 - _UNIFORM) + option("high", 1.0) * _UNIFORM
    shape = node.input(0).shape if node.source.inputs else node.builder.sizes(*option("shape"))
    return [node.builder.full(shape, draw, node.output.dtype)]


class Steady(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in name:
            return result
        names = (each.name for each in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        match name:
            case "native_dropout":
                kept = 1 - given["p"] * (given["train"] is not False)
                return args[0] * ((kept > _UNIFORM) / kept), result[1].fill_(kept > _UNIFORM)
            case "bernoulli":
                is_own = func is torch.ops.aten.bernoulli.default
                draw = (args[0] if is_own else given.get("p", 0.5)) > _UNIFORM
            case "rand" | "uniform":
                draw = given.get("from", 0) * (1 - _UNIFORM) + given.get("to", 1) * _UNIFORM
            case "randint":
                draw = (given.get("low", 0) * (1 - _UNIFORM) + given["high"] * _UNIFORM) // 1
            case "randn" | "normal":
                draw = given.get("mean", 0) + given.get("std", 1) * _NORMAL
            case _ if not given.get("training", True) or "rnn" in name:
                return result
            case _:
                raise OnnxTrainError(f"`{name}` draws numbers that cannot be checked")
        return result.copy_(torch.as_tensor(draw))
